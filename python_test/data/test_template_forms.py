"""Templates that want their input in another form, or that end a turn in another way."""

import pytest

from data.data_helpers import (
    TEMPLATE,
    dialogue,
    learnt,
    make_tokenizer,
    run,
    template_with,
    tool_chat,
    trained_parts,
)
from easydel_like.data import encode_prompt

PARTS = "{% for part in turn.content %}{{ part.text }}{% endfor %}"
BY_ROLE = (
    "{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}"
    "{% for call in turn.tool_calls %}@{{ call.function.name }}"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ROLE_TOKENS = ["<user>", "<assistant>", "<tool>"]


def parts_for(role):
    return f"{{% if turn.role == '{role}' %}}{PARTS}{{% else %}}{{{{ turn.content }}}}{{% endif %}}"


@pytest.mark.parametrize(
    "body",
    [
        PARTS,
        "{{ turn.content[0].text + '' }}",
        parts_for("system"),
        parts_for("user"),
        parts_for("assistant"),
    ],
)
def test_a_template_that_wants_parts_takes_plain_text(body):
    tokenizer = make_tokenizer(template_with(body))
    plain = make_tokenizer(TEMPLATE)
    chats = [dialogue("a", "b", "c", "d") | {"system": "s"}]
    assert learnt(chats, tokenizer) == learnt(chats, plain)
    assert encode_prompt(tokenizer, "a", chat=True) == encode_prompt(plain, "a", chat=True)


def test_calls_reach_a_template_that_knows_them_by_null_content():
    body = (
        "{% if turn.content is none %}{% for call in turn.tool_calls %}"
        "{{ call.function.name + call.function.arguments }}{% endfor %}"
        "{% else %}{{ turn.content }}{% endif %}"
    )
    tokenizer = make_tokenizer("\n" + template_with(body))
    chats = [tool_chat({"n": "x"})]
    assert trained_parts(chats, tokenizer) == [['add{"n": "x"}<close>', "four<close>"]]
    assert learnt(chats, tokenizer)[0].startswith("\n<bos><open>user:sum")


def test_the_next_roles_token_ends_an_answer_that_has_no_other():
    tokenizer = make_tokenizer(BY_ROLE, markers=ROLE_TOKENS)
    chat = tool_chat({"n": "x"})
    ends_with_call = {"messages": chat["messages"][:2]}
    assert learnt([dialogue("a", "b", "c", "d"), chat, ends_with_call], tokenizer) == [
        "<user>a<assistant>⟦b<user>⟧c<assistant>⟦d<user>⟧",
        '<user>sum<assistant>⟦@add{"n": "x"}<tool>⟧4<assistant>⟦four<user>⟧',
        '<user>sum<assistant>⟦@add{"n": "x"}<tool>⟧',
    ]
    stops = run([chat], tokenizer)[0].end_of_turn_ids
    assert tokenizer.convert_ids_to_tokens(stops) == ["<user>", "<tool>"]
    assert tokenizer.decode(encode_prompt(tokenizer, "a", chat=True)) == "<user>a<assistant>"


def test_no_role_token_is_added_against_eot_tokens():
    tokenizer = make_tokenizer(BY_ROLE, markers=ROLE_TOKENS)
    assert learnt([dialogue("a", "b")], tokenizer, eot_tokens=["<stop>"]) == [
        "<user>a<assistant>⟦b⟧"
    ]

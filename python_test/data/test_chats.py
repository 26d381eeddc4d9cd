import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.data_helpers import (
    BOT,
    TEMPLATE,
    USER,
    calling,
    dialogue,
    learnt,
    make_tokenizer,
    run,
    template_with,
    tool_chat,
    trained_parts,
)
from easydel_core.errors import UserError

# Keeps reasoning in the last answer only, and writes an empty block there if there is none.
REASONING = template_with(
    "{% if turn.role == 'assistant' %}{% set parts = turn.content.split('</r>') %}"
    "{% if loop.last %}<r>{{ turn.reasoning_content or (parts[0][3:] if parts[1:] else '') }}"
    "</r>{% endif %}"
    "{{ parts[-1] }}{% else %}{{ turn.content }}{% endif %}"
)


def test_a_template_without_markers_trains_answers_and_their_terminators():
    data, tokenizer = run([dialogue("red?", "yes")])
    assert learnt([dialogue("red?", "yes")]) == [f"<bos>{USER}red?<close>\n{BOT}⟦yes<close>⟧\n"]
    assert data.end_of_turn_ids == [tokenizer.convert_tokens_to_ids("<close>")]


def test_bos_is_never_doubled_in_a_chat_or_its_rendering():
    tokenizer, chat = make_tokenizer(), dialogue("one", "two")
    expected = tokenizer.apply_chat_template(chat["messages"], return_dict=True)["input_ids"]
    rendered = {"text": tokenizer.apply_chat_template(chat["messages"], tokenize=False)}
    assert [run([row])[0].train[0].input_ids.tolist() for row in (chat, rendered)] == [
        expected,
        expected,
    ]
    assert learnt([{"text": "plain"}]) == ["<bos>⟦plain<eos>⟧"]


awkward = st.lists(
    st.sampled_from(["<close>", "<open>", "assistant:", "<eos>", " ", "\n", "é", "😀", "x"]),
    max_size=4,
)


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("last_differs", [False, True])
@given(contents=st.lists(awkward.map("".join), min_size=2, max_size=5))
def test_any_content_is_found(trims, last_differs, contents):
    body = (
        "{{ '~' if loop.last and turn.role == 'assistant' }}" * last_differs
        + "{{ turn.content"
        + "|trim" * trims
        + "}}"
    )
    expected = "<bos>"
    for index, content in enumerate(text.strip() if trims else text for text in contents):
        lead = "~" * (last_differs and index == len(contents) - 1)
        expected += f"{BOT}⟦{lead}{content}<close>⟧\n" if index % 2 else f"{USER}{content}<close>\n"
    assert learnt([dialogue(*contents)], make_tokenizer(template_with(body))) == [expected]


def test_a_last_turn_rendered_differently_shifts_nothing():
    plain, inline = dialogue("a", "b", "c", "d"), dialogue("a", "<r>old</r>b", "c", "<r>why</r>d")
    apart = dialogue("a", "b", "c", "d")
    apart["messages"][3]["reasoning_content"] = "why"
    start = f"<bos>{USER}a<close>\n{BOT}⟦b<close>⟧\n{USER}c<close>\n{BOT}"
    assert learnt([plain, inline, apart], make_tokenizer(REASONING)) == [
        start + "⟦<r></r>d<close>⟧\n",
        f"<bos>{USER}a<close>\n{BOT}⟦<r>old</r>b<close>⟧\n",
        f"<bos>{USER}a<close>\n{BOT}b<close>\n{USER}c<close>\n{BOT}⟦<r>why</r>d<close>⟧\n",
        start + "⟦<r>why</r>d<close>⟧\n",
    ]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (
            "{{ '<stop>' if loop.last and turn.role == 'assistant' else '<close>' }}",
            ["b<close>", "d<stop>"],
        ),
        ("<close>{{ eos_token if loop.last }}", ["b<close>", "d<close>"]),
        (" {{ eos_token }}", ["b <eos>", "d <eos>"]),
        ("<stop>{{ eos_token }}", ["b<stop><eos>", "d<stop><eos>"]),
        ("{{ eos_token if loop.last }}", ["b", "d<eos>"]),
    ],
)
def test_one_ending_is_trained_and_never_the_next_header(ending, expected):
    tokenizer = make_tokenizer(TEMPLATE.replace("<close>{{ '\\n' }}", ending))
    assert trained_parts([dialogue("a", "b", "c", "d")], tokenizer) == [expected]


def test_an_ending_that_is_no_token_is_refused_with_the_key_that_makes_it_one():
    tokenizer = make_tokenizer(TEMPLATE.replace("<close>", "<done>"))
    with pytest.raises(UserError, match="eos_token: '<done>'"):
        trained_parts([dialogue("a", "b")], tokenizer)
    keys = {"special_tokens": {"eos_token": "<done>"}}
    assert trained_parts([dialogue("a", "b")], tokenizer, **keys) == [["b<done>"]]


def test_eot_tokens_name_the_terminator_of_a_template_that_has_none():
    tokenizer, chats = (
        make_tokenizer(TEMPLATE.replace("<close>{{ '\\n' }}", "")),
        [dialogue("a", "b", "c")],
    )
    with pytest.raises(UserError, match="could not learn to stop"):
        trained_parts(chats, tokenizer)
    assert trained_parts(chats, tokenizer, eot_tokens=["<open>"]) == [["b<open>"]]


@pytest.mark.parametrize(
    "body", ["{{ turn.content | length }}", "{{ turn.content }}={{ turn.content }}"]
)
def test_spans_that_cannot_be_found_stop_the_run(body):
    with pytest.raises(UserError, match=r"row 1: .*cannot be found"):
        run([dialogue("a", "b")], make_tokenizer(template_with(body)))


def test_a_template_that_refuses_a_chat_names_the_row():
    tokenizer = make_tokenizer("{{ raise_exception('too many') if messages[4:] }}" + TEMPLATE)
    with pytest.raises(UserError, match=r"row 2: .*too many"):
        run([dialogue("a", "b"), dialogue(*"abcdef")], tokenizer)


@pytest.mark.parametrize(
    "written",
    ["call.function.arguments | tojson", "'' + call.function.arguments", "call.function.arguments"],
)
def test_call_arguments_as_dict_or_text_give_the_same_ids(written):
    expected = f'<bos>{USER}sum<close>\n{BOT}⟦@add{{"n": 3}}<close>⟧\n'
    expected += f"<open>tool:4<close>\n{BOT}⟦four<close>⟧\n"
    assert (
        learnt([tool_chat({"n": 3}), tool_chat('{"n":3}')], make_tokenizer(calling(written)))
        == [expected] * 2
    )


def test_schemas_are_kept_and_arrow_adds_no_null_arguments(tmp_path):
    import pyarrow as pa
    from pyarrow import parquet

    rows = [
        tool_chat({"n": 3}, tools=[{"name": "add"}]),
        tool_chat({"to": "<close>"}, tools=[{"about": "sums"}]),
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "calls.parquet")
    first, second = learnt(
        tmp_path / "calls.parquet", make_tokenizer(calling("call.function.arguments | tojson"))
    )
    assert first.startswith(
        f'<bos>{USER}[{{"name": "add"}}]sum<close>\n{BOT}⟦@add{{"n": 3}}<close>⟧\n<open>tool:4<'
    )
    assert '[{"about": "sums"}]sum' in second
    assert '⟦@add{"to": "<close>"}<close>⟧' in second


def test_a_call_may_end_with_a_token_of_its_own():
    template = calling("call.function.arguments | tojson")
    tokenizer = make_tokenizer(
        template.replace("<close>", "{{ '<stop>' if turn.tool_calls else '<close>' }}")
    )
    assert trained_parts([tool_chat({})], tokenizer) == [["@add{}<stop>", "four<close>"]]
    assert run([tool_chat({})], tokenizer)[0].end_of_turn_ids == tokenizer.convert_tokens_to_ids(
        ["<close>", "<stop>"]
    )


def test_what_a_template_leaves_out_is_reported(messages):
    with pytest.raises(UserError, match="leaves out the call of add"):
        run([tool_chat({"n": 3})])
    chat = dialogue("a", "b") | {"system": "Careful now", "tools": json.dumps([{"name": "add"}])}
    run(
        [chat],
        make_tokenizer(TEMPLATE.replace("in messages", "in messages if turn.role != 'system'")),
    )
    assert "does not write tools" in messages.text
    assert "a system turn" in messages.text


def test_sharegpt_speakers_are_mapped_and_unknown_ones_refused():
    def row(*speakers):
        return {
            "conversations": [
                {"from": speaker, "value": str(n)} for n, speaker in enumerate(speakers)
            ]
        }

    expected = f"<bos><open>system:0<close>\n{USER}1<close>\n{BOT}⟦2<close>⟧\n"
    rows = [
        row("system", "human", "gpt"),
        row("system", "User", "assistant"),
        row("system", "narrator", "gpt"),
    ]
    with pytest.raises(UserError, match=r"row 3, message 2: the role 'narrator'"):
        run(rows)
    assert learnt(rows, entry={"roles": {"user": ["narrator"]}}) == [expected] * 3


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"roles_to_train": ["human"]}, ["a<close>", "c<close>"]),
        ({"train_on_eos": "none"}, ["b", "d"]),
        ({"train_on_eos": "last"}, ["b", "d<close>"]),
        (
            {"train_on_eos": "none", "train_on_eot": "all"},
            ["<close>", "b<close>", "<close>", "d<close>"],
        ),
        (
            {"train_on_inputs": True},
            [f"{USER}a<close>\n{BOT}b<close>\n{USER}c<close>\n{BOT}d<close>\n"],
        ),
    ],
)
def test_options_choose_what_is_supervised(entry, expected):
    assert trained_parts([dialogue("a", "b", "c", "d")], entry=entry) == [expected]


def test_renamed_keys_flags_parts_and_the_system_column():
    parts = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]
    turns = [
        {"who": "user", "says": parts},
        {"who": "bot", "says": "no", "use": False},
        {"who": "bot", "says": 7},
    ]
    entry = {
        "field_messages": "log",
        "message_property_mappings": {"role": "who"},
        "message_field_content": "says",
        "message_field_training": "use",
    }
    body = f"{USER}xy<close>\n{BOT}no<close>\n{BOT}⟦7<close>⟧\n"
    rows = [{"log": turns, "system": "s"}]
    assert learnt(rows, entry=entry) == [f"<bos><open>system:s<close>\n{body}"]
    assert learnt(rows, entry=entry | {"drop_system_message": True}) == [f"<bos>{body}"]


def test_template_variables_come_from_the_entry_and_the_row():
    tokenizer = make_tokenizer("{{ mood }}" + TEMPLATE)
    rows = [dialogue("a", "b"), dialogue("a", "b") | {"chat_template_kwargs": {"mood": "grim"}}]
    found = learnt(rows, tokenizer, {"chat_template_kwargs": {"mood": "glad"}})
    assert found == [f"{mood}<bos>{USER}a<close>\n{BOT}⟦b<close>⟧\n" for mood in ("glad", "grim")]


def test_a_chat_prompt_is_never_supervised_and_a_merge_at_its_end_is():
    turns = dialogue("a", "b", "c", "d")["messages"]
    tokenizer = make_tokenizer(merges=[(":", "d")])
    data, _ = run([{"prompt": turns[:3], "completion": turns[3:]}], tokenizer)
    ids, supervised, *_ = data.train[0]
    assert ids.tolist() == tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]
    assert tokenizer.convert_ids_to_tokens(ids[supervised].tolist()) == [":d", "<close>"]


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"role": "user", "content": [{"type": "image", "url": "x"}]}, "only text"),
        ({"role": "user", "text": "x"}, "message_property_mappings"),
        ("hello", "Expected"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{oops"}]}, "not JSON"),
    ],
)
def test_a_broken_message_is_named(turn, cause):
    with pytest.raises(UserError, match=f"row 1, message 1: .*{cause}"):
        run([{"messages": [turn]}])


def test_chatml_tools_trains_calls_and_is_chatml_without_them():
    tokenizer = make_tokenizer(markers=["<|im_start|>", "<|im_end|>"])
    row = tool_chat('{"n": 2}', tools=[{"name": "add"}], system="Be brief.")
    [text] = learnt([row], tokenizer, chat_template="chatml_tools")
    system, _, turns = text.partition("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert '<tools>\n{"name": "add"}\n</tools>' in system
    assert turns == (
        "<|im_start|>user\nsum<|im_end|>\n<|im_start|>assistant\n"
        '⟦<tool_call>\n{"name": "add", "arguments": {"n": 2}}\n</tool_call><|im_end|>⟧\n'
        "<|im_start|>tool\n<tool_response>\n4\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n⟦four<|im_end|>⟧\n"
    )
    plain = [dialogue("a", "b") | {"system": "c"}]
    with_tools, without = (
        learnt(plain, tokenizer, chat_template=x) for x in ("chatml_tools", "chatml")
    )
    assert with_tools == without

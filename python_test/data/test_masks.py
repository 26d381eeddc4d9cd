import json

import pytest

from data.data_helpers import (
    INVITATION,
    TEMPLATE,
    calling,
    changed,
    dialogue,
    learnt,
    make_tokenizer,
    run,
    template_with,
    tool_chat,
    trained_parts,
)

CALLING = calling("call.function.arguments | tojson")
UNENDED = TEMPLATE.replace("<close>{{ '\\n' }}", "{{ '<close>' if turn.role == 'assistant' }}")
FOUR_TURNS = dialogue("a", "b", "c", "d")
MARKED = template_with(
    "{% if turn.role == 'assistant' %}> {%- generation -%} {{ turn.content }}{% endgeneration %}"
    "{% else %}{{ turn.content }}{% endif %}"
)


def test_generation_markers_decide():
    assert trained_parts([FOUR_TURNS], make_tokenizer(MARKED)) == [["b", "d"]]


def test_markers_around_a_prompt_or_an_unwanted_answer_give_way():
    turns = FOUR_TURNS["messages"]
    tokenizer = make_tokenizer(MARKED)
    assert trained_parts([{"prompt": turns[:3], "completion": turns[3:]}], tokenizer) == [["d"]]
    assert trained_parts([changed(FOUR_TURNS, 3, weight=0)], tokenizer) == [["b"]]


@pytest.mark.parametrize("flag", ["weight", "loss", "train", "training", "loss_mask"])
def test_a_message_may_opt_out(flag):
    assert trained_parts([changed(FOUR_TURNS, 1, **{flag: False})]) == [["d<close>"]]


def test_a_flag_never_trains_a_tools_result():
    row = changed(tool_chat({}), 2, loss=True)
    assert trained_parts([row], make_tokenizer(CALLING)) == [["@add{}<close>", "four<close>"]]


def test_a_result_written_inside_an_answer_is_not_trained():
    template = (
        "{% for turn in messages if turn.role != 'tool' %}<open>{{ turn.role }}:"
        "{% for call in turn.tool_calls %}{{ call.function | tojson }}"
        "{% for result in messages if result.role == 'tool' %}[{{ result.content }}]{% endfor %}"
        "{% endfor %}{{ turn.content }}<close>{% endfor %}"
    ) + INVITATION
    row = changed(tool_chat({"n": {"m": 3}}), 1, content="so")
    call = json.dumps({"name": "add", "arguments": {"n": {"m": 3}}})
    assert trained_parts([row], make_tokenizer(template)) == [[call, "so<close>", "four<close>"]]


def test_a_template_with_no_generation_prompt_keeps_its_header_untrained():
    tokenizer = make_tokenizer(TEMPLATE.removesuffix(INVITATION))
    assert trained_parts([FOUR_TURNS], tokenizer) == [["b<close>", "d<close>"]]


def test_a_template_that_inspects_a_question_is_followed():
    template = template_with("{{ '!' if turn.content.endswith('?') }}{{ turn.content }}")
    row = dialogue("<open>assistant:?", "b", "c", "d")
    assert trained_parts([row], make_tokenizer(template)) == [["b<close>", "d<close>"]]


def test_a_template_that_refuses_parts_of_a_valid_chat():
    strict = (
        "{% for turn in messages if turn.role == 'tool' %}"
        "{% set calls = messages[1].tool_calls %}"
        "{{ raise_exception('no call') if not calls or calls[0].id != turn.tool_call_id }}"
        "{% endfor %}{% for turn in messages %}{% for call in turn.tool_calls %}"
        "{{ raise_exception('bad id') if call.id | length != 9 }}{% endfor %}{% endfor %}"
    )
    row = tool_chat({})
    row["messages"] += dialogue("thanks", "sure")["messages"]
    expected = [["@add{}<close>", "four<close>", "sure<close>"]]
    assert trained_parts([row], make_tokenizer(strict + CALLING)) == expected


def test_other_spellings_of_a_chat_give_the_same_tokens():
    listing = "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}"
    tokenizer = make_tokenizer(listing + CALLING.replace("loop.first and tools", "false"))
    usual = tool_chat({"n": 3}, tools=[{"type": "function", "function": {"name": "add"}}])
    rows = [
        usual,
        tool_chat({"n": 3}, functions=[{"name": "add"}]),
        tool_chat(json.dumps('{"n": 3}'), tools=[{"name": "add"}]),
        changed(usual, 0, content=[{"type": "text", "value": "sum"}]),
    ]
    first, *others = learnt(rows, tokenizer)
    assert first.startswith("(add)<bos>")
    assert others == [first] * 3


def test_renderings_do_not_grow_in_number_with_the_turns(monkeypatch):
    tokenizer = make_tokenizer(CALLING)
    render = type(tokenizer).apply_chat_template
    calls = []

    def counting(self, messages, **options):
        calls.append(len(messages))
        return render(self, messages, **options)

    monkeypatch.setattr(type(tokenizer), "apply_chat_template", counting)
    row = {"messages": tool_chat({"n": "x"})["messages"] * 100}
    data, _ = run([row], tokenizer, sequence_len=20_000)
    assert data.counts.kept == 1
    assert sum(calls) < 3 * len(row["messages"])


def test_a_turn_with_no_terminator_keeps_its_last_space():
    entry = {"roles_to_train": ["user"]}
    assert trained_parts([dialogue("a\n", "b")], make_tokenizer(UNENDED), entry) == [["a\n"]]

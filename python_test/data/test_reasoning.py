import pytest

from data.data_helpers import (
    BOT,
    USER,
    changed,
    dialogue,
    learnt,
    make_tokenizer,
    run,
    template_with,
    trained_parts,
)

ANSWER_ALONE = "turn.content.split('</think>') | last"
CUTS_ALL = template_with(f"{{{{ {ANSWER_ALONE} }}}}")
CUTS_EARLIER = template_with(f"{{{{ turn.content if loop.last else {ANSWER_ALONE} }}}}")
THOUGHTFUL = dialogue("a", "<think>one</think>b", "c", "d", "e", "<think>two</think>f")


@pytest.mark.parametrize("template", [CUTS_EARLIER, CUTS_ALL])
def test_each_answer_is_trained_once_as_the_model_saw_it(template, messages):
    tokenizer = make_tokenizer(template)
    start = f"<bos>{USER}a<close>\n{BOT}"
    middle = f"{USER}c<close>\n{BOT}⟦d<close>⟧\n{USER}e<close>\n{BOT}"
    assert learnt([THOUGHTFUL], tokenizer) == [
        f"{start}⟦<think>one</think>b<close>⟧\n",
        f"{start}b<close>\n{middle}⟦<think>two</think>f<close>⟧\n",
    ]
    assert not messages.text
    summary = run([THOUGHTFUL], tokenizer)[0].counts.summary()
    assert summary.startswith("1 rows read, 2 examples kept, 1 added")


@pytest.mark.parametrize("template", [CUTS_EARLIER, CUTS_ALL])
def test_reasoning_is_trained_with_the_inputs_too(template):
    row = dialogue("a", "<think>one</think>b", "c", "<think>two</think>d")
    assert trained_parts([row], make_tokenizer(template), train_on_inputs=True) == [
        ["<think>one</think>b<close>"],
        [f"{USER}a<close>\n{BOT}", f"\n{USER}c<close>\n{BOT}<think>two</think>d<close>\n"],
    ]


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "<think>\nwhy\n</think>\n\nb"},
        {"content": "why\n</think>\n\nb"},
        {"reasoning_content": "why"},
        {"thinking": "why"},
    ],
)
def test_a_prompt_that_opens_the_reasoning_is_not_repeated(answer):
    tokenizer = make_tokenizer(CUTS_ALL.replace("assistant:{%", "assistant:<think>{{ '\\n' }}{%"))
    [found] = learnt([changed(dialogue("a", "b"), 1, **answer)], tokenizer)
    assert found.endswith(f"{BOT}<think>\n⟦why\n</think>\n\nb<close>⟧\n")


def test_reasoning_that_the_prompt_switches_off_is_reported(messages):
    tokenizer = make_tokenizer(CUTS_ALL.replace("assistant:{%", "assistant:</think>{%"))
    assert trained_parts([THOUGHTFUL], tokenizer) == [["b<close>", "d<close>", "f<close>"]]
    assert "reasoning" in messages.text


def test_reasoning_moves_to_the_field_where_the_template_reads_only_that():
    block = "{% if turn.role == 'assistant' %}<think>{{ turn.reasoning }}</think>{% endif %}"
    tokenizer = make_tokenizer(template_with(block + "{{ turn.content }}"))
    rows = [dialogue("a", "<think>why</think>b"), changed(dialogue("a", "b"), 1, thinking="why")]
    assert trained_parts(rows, tokenizer) == [["<think>why</think>b<close>"]] * 2


def test_a_token_that_also_ends_reasoning_does_not_stop_generation():
    template = template_with(
        "{% if loop.last and turn.thinking %}{{ turn.thinking }}<close>{% endif %}"
        "{{ turn.content }}{{ '<stop>' if loop.last and turn.role == 'assistant' else '<close>' }}"
    ).replace("<close>{{ '\\n' }}", "")
    tokenizer = make_tokenizer(template)
    plain = dialogue("a", "b", "c", "d")
    thoughtful = changed(plain, 3, thinking="why")
    stop = tokenizer.convert_tokens_to_ids("<stop>")
    assert trained_parts([thoughtful], tokenizer) == [["b<close>", "why<close>d<stop>"]]
    assert run([plain], tokenizer)[0].end_of_turn_ids == [stop]
    assert run([thoughtful], tokenizer)[0].end_of_turn_ids == [stop]

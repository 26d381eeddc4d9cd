"""Reasoning is parted from content, whatever marks the template has."""

import pytest

from data.data_helpers import dialogue, make_tokenizer, run
from easydel_like.data import encode_prompt
from easydel_like.sampling.answers import AnswerDecoder
from easydel_like.sampling.sampler import Completion

# As in gpt-oss, the token that ends an earlier turn also closes the reasoning.
CHANNELS = (
    "{% for m in messages %}<open>{{ m.role }}"
    "{% if m.thinking %}<to>self:{{ m.thinking }}<close><open>assistant{% endif %}"
    "<to>all:{{ m.content }}{{ '<stop>' if loop.last and m.role == 'assistant' else '<close>' }}"
    "{% endfor %}{% if add_generation_prompt %}<open>assistant{% endif %}"
)
OPENED = (
    "{% for m in messages %}<open>{{ m.content.split('</think>')[-1] }}<stop>{% endfor %}"
    "{% if add_generation_prompt %}<open><think>\n{% endif %}"
)
QUESTION = dialogue("Q")["messages"]
ONLINE = {"rl": "grpo", "reward_funcs": ["any.function"], "max_completion_length": 4}


@pytest.mark.parametrize(
    ("template", "written", "reasoning", "content"),
    [
        (CHANNELS, "<to>self:maybe 5<close><open>assistant<to>all:4<stop>", "maybe 5", "4"),
        (CHANNELS, "<to>all:4<stop>", "", "4"),
        (CHANNELS, "<to>self:maybe 5", "maybe 5", ""),
        (OPENED, "maybe 5\n</think>\n\n4<stop>", "maybe 5", "4"),
        (OPENED, "maybe 5", "maybe 5", ""),
        (OPENED, "4<stop>", "", "4"),
    ],
)
def test_reasoning_and_content(template, written, reasoning, content):
    tokenizer = make_tokenizer(template, markers=["<to>"])
    decode = AnswerDecoder(tokenizer, [tokenizer.convert_tokens_to_ids("<stop>")])
    ids = tokenizer.encode(written, add_special_tokens=False)
    completion = Completion(ids, [0.0] * len(ids), written.endswith("<stop>"))
    answer = decode(encode_prompt(tokenizer, "Q", chat=True), completion)
    assert (answer.reasoning, answer.content) == (reasoning, content)
    assert answer.text == (written.removesuffix("<stop>") if reasoning else content)


def pair(**answer):
    return {
        "prompt": QUESTION,
        **{x: [{"role": "assistant", "content": x} | answer] for x in ("chosen", "rejected")},
    }


@pytest.mark.parametrize(
    ("row", "keys"),
    [(dialogue(*"QAQA"), {}), (pair(thinking="hm"), {"rl": "dpo"}), ({"prompt": QUESTION}, ONLINE)],
)
def test_the_token_that_closes_reasoning_never_stops_an_answer(row, keys):
    data, tokenizer = run([row], make_tokenizer(CHANNELS, markers=["<to>"]), **keys)
    assert set(tokenizer.convert_ids_to_tokens(data.end_of_turn_ids)) - {"<eos>"} == {"<stop>"}


def test_a_pair_keeps_the_reasoning_that_its_template_cuts():
    data, tokenizer = run([pair(reasoning_content="hm")], make_tokenizer(OPENED), rl="dpo")
    chosen = data.train.group(0).examples[0]
    assert tokenizer.decode(chosen.input_ids[chosen.supervised]) == "hm\n</think>\n\nchosen<stop>"

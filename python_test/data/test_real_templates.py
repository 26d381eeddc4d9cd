"""Published chat templates, read from the installed TRL."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import pytest

from data.data_helpers import changed, dialogue, make_tokenizer, marked
from easydel_like.config import UserError, load_config
from easydel_like.data import encode_prompt, prepare

pytestmark = pytest.mark.reference

TAGS = re.compile(r"""<[|｜][^<>\s'"{}]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</s>""")
WITH_TOOLS = ["qwen2_5", "qwen3", "qwen3_5_think", "gptoss", "gemma4", "glm4moe", "llama3_1"]
WITH_REASONING = ["qwen3", "qwen3_5_think", "gptoss", "gemma4", "glm4moe", "deepseek_r1_distill"]
CHAT = dialogue("QUESTION1", "ANSWER1", "QUESTION2", "ANSWER2")


def tokenizer_for(name):
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    source = (folder / f"{name}.jinja").read_text()
    return make_tokenizer(source, markers=sorted(set(TAGS.findall(source))))


def prepared(row, tokenizer):
    config = load_config(base_model="unused", datasets=[{"data": [row]}], sequence_len=20_000)
    return prepare(config, tokenizer, len(tokenizer))


def trained_words(data, tokenizer):
    text = "".join(marked(example, tokenizer) for example in data.train)
    trained = " ".join(re.findall("⟦(.*?)⟧", text, re.DOTALL))
    return re.findall(r"(?:QUESTION|ANSWER|REASON|VALUE|RESULT)\d", trained)


def chat_with_a_call():
    call = {"type": "function", "function": {"name": "look", "arguments": {"key": "VALUE1"}}}
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "."}}}
    schema = {"name": "look", "description": ".", "parameters": parameters}
    question, *rest = CHAT["messages"]
    request = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "name": "look", "content": "RESULT1"}
    tools = [{"type": "function", "function": schema}]
    return {"messages": [question, request, result, *rest], "tools": tools}


@pytest.mark.parametrize(
    "name", [*WITH_TOOLS, "deepseekv3", "deepseek_r1_distill", "mistral_large_4"]
)
def test_calls_and_answers_are_trained_and_nothing_else(name):
    tokenizer = tokenizer_for(name)
    row = chat_with_a_call()
    data = prepared(row, tokenizer)
    assert trained_words(data, tokenizer) == ["VALUE1", "ANSWER1", "ANSWER2"]
    if name in WITH_TOOLS and name != "glm4moe":
        expected = tokenizer.apply_chat_template(row["messages"], row["tools"], return_dict=True)
        assert data.train[0].input_ids.tolist() == expected["input_ids"]


def test_glm_learns_to_stop_as_with_its_training_template():
    row = chat_with_a_call()
    tokenizer = tokenizer_for("glm4moe")
    [(ids, supervised, *_)] = prepared(row, tokenizer).train
    expected = tokenizer.apply_chat_template(
        row["messages"],
        row["tools"],
        chat_template=tokenizer_for("glm4moe_training").chat_template,
        return_dict=True,
        return_assistant_tokens_mask=True,
    )
    assert ids.tolist() == expected["input_ids"]
    np.testing.assert_array_equal(supervised, expected["assistant_masks"])


@pytest.mark.parametrize(
    "name", ["gemma3", "gemma4", "qwen3_5_think", "mistral_medium_3_5", "idefics3", "llava_next"]
)
def test_multimodal_templates_take_plain_text(name):
    tokenizer = tokenizer_for(name)
    data = prepared(CHAT, tokenizer)
    assert trained_words(data, tokenizer) == ["ANSWER1", "ANSWER2"]
    as_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in CHAT["messages"]
    ]
    expected = tokenizer.apply_chat_template(as_parts, return_dict=True)
    assert data.train[0].input_ids.tolist() == expected["input_ids"]


@pytest.mark.parametrize("name", WITH_REASONING)
def test_reasoning_is_trained_right_after_the_generation_prompt(name):
    tokenizer = tokenizer_for(name)
    row = changed(changed(CHAT, 1, reasoning_content="REASON1"), 3, reasoning_content="REASON2")
    data = prepared(row, tokenizer)
    assert trained_words(data, tokenizer) == ["REASON1", "ANSWER1", "REASON2", "ANSWER2"]
    for (ids, supervised, *_), turn in zip(data.train, (1, 3), strict=True):
        prompt = encode_prompt(tokenizer, row["messages"][:turn], chat=True)
        assert ids[: supervised.argmax()].tolist() == prompt


@pytest.mark.parametrize("name", [*WITH_TOOLS, "deepseekv3"])
def test_generation_markers_give_the_mask_of_transformers(name):
    tokenizer = tokenizer_for(f"{name}_training")
    expected = tokenizer.apply_chat_template(
        CHAT["messages"], return_dict=True, return_assistant_tokens_mask=True
    )
    [(ids, supervised, *_)] = prepared(CHAT, tokenizer).train
    assert ids.tolist() == expected["input_ids"]
    np.testing.assert_array_equal(supervised, expected["assistant_masks"])


def test_gpt_oss_stops_after_a_call_and_an_answer_but_not_after_reasoning():
    tokenizer = tokenizer_for("gptoss")
    stops = prepared(chat_with_a_call(), tokenizer).end_of_turn_ids
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"<|call|>", "<|return|>"}


def test_calls_side_by_side_are_refused_where_generation_would_stop_at_the_first():
    row = chat_with_a_call()
    row["messages"][1]["tool_calls"] *= 2
    assert len(prepared(row, tokenizer_for("qwen3")).train) == 1
    with pytest.raises(UserError, match="Give each call a turn of its own"):
        prepared(row, tokenizer_for("deepseek_r1_distill"))

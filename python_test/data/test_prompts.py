import pytest

from data.data_helpers import VOCAB_SIZE, dialogue, make_tokenizer, run, template_with
from easydel_core.errors import UserError
from easydel_like.config import load_config
from easydel_like.data import encode_prompt, prepare

WITH_TOOLS = "{{ mood }}{{ tools | tojson }}" + template_with(
    "{{ turn.content }}{% for call in turn.tool_calls %}"
    "{{ call.function.name + call.function.arguments }}{% endfor %}"
)


@pytest.mark.parametrize("prompt", ["hi", "<bos>hi"])
def test_plain_text_gets_one_bos_and_no_eos(prompt):
    tokenizer = make_tokenizer(adds="<bos> $A <eos>")
    assert tokenizer.decode(encode_prompt(tokenizer, prompt, chat=False)) == "<bos>hi"


def test_a_text_is_a_users_turn_in_a_chat():
    tokenizer = make_tokenizer(adds="<bos> $A <eos>")
    ids = encode_prompt(tokenizer, "hi", chat=True)
    assert tokenizer.decode(ids) == "<bos><open>user:hi<close>\n<open>assistant:"


def test_a_prompt_is_the_start_of_its_training_example():
    messages = [
        {"from": "human", "value": "sum"},
        {"from": "function_call", "value": '{"name": "add", "arguments": {"n": 3}}'},
        {"from": "observation", "value": "4"},
    ]
    tools = '[{"name": "add"}]'
    variables = {"mood": "glad"}
    row = {"prompt": messages, "completion": "four", "tools": tools}
    data, tokenizer = run([row], make_tokenizer(WITH_TOOLS), {"chat_template_kwargs": variables})
    ids, supervised, *_ = data.train[0]
    prompt = encode_prompt(
        tokenizer, messages, chat=True, tools=tools, chat_template_kwargs=data.chat_template_kwargs
    )
    assert prompt == ids[: supervised.argmax()].tolist()
    assert tokenizer.decode(prompt).startswith('glad[{"name": "add"}]<bos>')


def test_only_undisputed_template_variables_are_remembered():
    entries = [
        {"data": [dialogue("a", "b")], "chat_template_kwargs": {"mood": mood, "day": 1}}
        for mood in ("glad", "grim")
    ]
    data = prepare(load_config(base_model="unused", datasets=entries), make_tokenizer(), VOCAB_SIZE)
    assert data.chat_template_kwargs == {"day": 1}


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "no messages"),
        ([{"role": "narrator", "content": "x"}], {}, "narrator"),
        ("hi", {"tools": [{"name": "add"}]}, "Turn chat on"),
    ],
)
def test_a_wrong_prompt_is_refused(prompt, options, cause):
    with pytest.raises(UserError, match=cause):
        encode_prompt(make_tokenizer(), prompt, chat=False, **options)

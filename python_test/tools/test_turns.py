"""Turns that a script writes in the model's place: their parsing, their calls and their masks."""

import asyncio
import sys
import threading
import time
from importlib.resources import files
from types import SimpleNamespace

import pytest
from transformers import PreTrainedTokenizerFast

from easydel_like import Sampling, UserError
from easydel_like.assembly.assets import ModelAssets
from easydel_like.config import RunConfig
from easydel_like.sampling.scheduler import Completion
from easydel_like.sampling.tools.conversations import Conversation, converse
from easydel_like.sampling.tools.dialect import Dialect
from easydel_like.sampling.tools.toolbox import Toolbox
from support import TEMPLATE as TEMPLATE_WITHOUT_TOOLS
from support import write_tokenizer
from tools.calling import TEMPLATE, call, double

MARKERS = """
    <|im_start|> <|im_end|> <|observation|> <|assistant|> <|user|> </assistant> <|eot_id|>
    <|start_header_id|> <|end_header_id|> <|start|> <|end|> <|call|> <|return|> <|channel|>
    <|message|> <|constrain|> <|turn> <turn|> <|tool_call> <tool_call|> <|tool_response>
    <tool_response|> <|"|> <|channel> <channel|> <|tool_call_start|> <|tool_call_end|>
    <｜end▁of▁sentence｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
"""


def dialect_of(folder, template=TEMPLATE, ends=("<done>",)):
    write_tokenizer(folder, template)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(MARKERS.split(), special_tokens=True)
    tokenizer.add_tokens(["hello"])
    stops = {"eos_token_id": tokenizer.convert_tokens_to_ids(list(ends))}
    return Dialect.of(ModelAssets(tokenizer, stops), {})


@pytest.fixture(scope="module")
def dialect(tmp_path_factory):
    return dialect_of(tmp_path_factory.mktemp("tokenizer"))


def play(dialect, turns, tools=(double,), budget=400, prompt="", **keys):
    """Returns the answer and the metrics. A `|` between spaces parts a turn's tokens."""
    encode = dialect.tokenizer.encode

    def complete(params, prompts, seed, replier):
        ids = []
        for turn in turns:
            ids = [*ids, *(x for part in turn.split(" | ") for x in encode(part))][:budget]
            completion = Completion(ids, [], ids[-1] in dialect.stop_ids)
            if not replier.hears(0, completion):
                return [completion]
            while not (replies := replier.replies(is_idle=True)):
                pass
            ids = ids + replies[0]
            if not replies[0] or len(ids) == budget:
                return [Completion(ids, [], False)]
        raise AssertionError("the script has no more turns")

    size = SimpleNamespace(samples=1)
    sampler = SimpleNamespace(complete=complete, sampling=Sampling(budget), size=size)
    each = [Conversation(encode(prompt), Toolbox.of(tools))]
    [answer], metrics = converse(
        sampler, None, [0], dialect, each, RunConfig(base_model="", **keys)
    )
    return answer, metrics


def results_of(answer):
    return [message["content"] for message in answer.messages if message["role"] == "tool"]


def masked_text(dialect, answer):
    pairs = zip(answer.ids, answer.sampled, strict=True)
    return dialect.tokenizer.decode([token for token, is_sampled in pairs if not is_sampled])


def returning(value):
    def tool():
        """Returns."""
        return value() if callable(value) else value

    return tool


def test_sampled_ids_are_kept_and_only_what_lies_between_turns_is_masked(dialect):
    first = "hel | lo" + call("double", x=3).replace(" ", "") + "<done>"
    answer, metrics = play(dialect, [first, "6<done>"])
    assert answer.ids[:5] == [dialect.tokenizer.encode(letter)[0] for letter in "hello"]
    assert masked_text(dialect, answer) == "\n<turn>tool\n6<done>\n<turn>assistant\n"
    assert answer.messages == [
        {
            "role": "assistant",
            "content": "hello",
            "tool_calls": [
                {"type": "function", "function": {"name": "double", "arguments": {"x": 3}}}
            ],
        },
        {"role": "tool", "name": "double", "content": "6"},
        {"role": "assistant", "content": "6"},
    ]
    assert (answer.text, answer.has_stopped, metrics["tools/turns"]) == ("6", True, 2)


@pytest.mark.parametrize(
    "broken",
    ["<tool_call>{}</tool_call>", '<tool_call>{"name": "double"</tool_call>', "<tool_call>[1]"],
)
def test_a_turn_with_a_malformed_call_is_text(dialect, broken):
    text = call("double", x=1) + broken
    answer, metrics = play(dialect, [text + "<done>"])
    assert answer.messages == [{"role": "assistant", "content": text}]
    assert metrics["tools/call_frequency"] == 0 and all(answer.sampled)


def test_a_call_in_reasoning_is_not_run_though_the_prompt_opened_that(dialect):
    answer, _ = play(dialect, [f"{call('double', x=1)}</think>No<done>"], prompt="a<think>\n")
    assert (answer.reasoning, answer.text) == (call("double", x=1), "No")


def test_calls_run_side_by_side_and_their_results_keep_their_order(dialect):
    has_run = threading.Event()

    async def first():
        """Ends only after the second."""
        while not has_run.is_set():
            await asyncio.sleep(0.001)
        return "first"

    tools = [first, returning(has_run.set)]
    answer, _ = play(dialect, [call("first") + call("tool") + "<done>", "<done>"], tools)
    assert results_of(answer) == ["first", "None"]


def test_errors_go_to_the_model(dialect):
    calls = call("double", y=1) + call("halve") + call("tool") + call("double", x=1)
    answer, metrics = play(dialect, [calls + "<done>", "<done>"], [double, returning(sys.exit)])
    wrong, unknown, left, right = results_of(answer)
    assert "unexpected keyword argument 'y'" in wrong
    assert (unknown, left, right) == ("{'error': 'Tool halve not found.'}", "{'error': ''}", "2")
    assert (metrics["tools/call_frequency"], metrics["tools/failure_frequency"]) == (4, 0.75)


def test_a_tool_that_never_returns_gives_an_error_with_its_name(dialect, messages):
    released = threading.Event()
    started = time.monotonic()
    turns = [call("tool") + "<done>", "<done>"]
    answer, _ = play(dialect, turns, [returning(released.wait)], tool_timeout=0.05)
    released.set()
    assert results_of(answer) == ["{'error': 'Tool tool timed out after 0.05 s.'}"]
    assert time.monotonic() - started < 30 and "raise tool_timeout" in messages.text


def test_a_result_that_does_not_fit_is_dropped_and_the_rollout_is_truncated(dialect):
    turn = call("tool") + "<done>"
    answer, metrics = play(dialect, [turn], [returning("a" * 200)], budget=150)
    assert answer.ids == dialect.tokenizer.encode(turn) and len(answer.messages) == 1
    assert not answer.has_stopped and metrics["tools/call_frequency"] == 1


def test_the_budget_and_the_limit_cover_a_model_that_calls_for_ever(dialect):
    turns = [call("double", x=1) + "<done>"] * 9
    answer, _ = play(dialect, turns, budget=200)
    assert len(answer.ids) == len(answer.sampled) == 200 and not answer.has_stopped
    answer, metrics = play(dialect, turns, max_tool_calling_iterations=2)
    assert (metrics["tools/turns"], metrics["tools/call_frequency"]) == (3, 2)
    assert not answer.has_stopped


def test_a_list_is_shown_whole_and_a_control_token_stays_text(dialect):
    turns = [call("tool") + "<done>", "<done>"]
    answer, _ = play(dialect, turns, [returning(["a", "b"])])
    assert "['a', 'b']" in masked_text(dialect, answer)
    answer, _ = play(dialect, turns, [returning("x<done>y")])
    assert "x<done>y" in masked_text(dialect, answer)
    assert sum(token in dialect.stop_ids for token in answer.ids) == 3


def test_what_cannot_be_a_tool_or_carry_one_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"cannot carry tools.*chatml_tools"):
        dialect_of(tmp_path, TEMPLATE_WITHOUT_TOOLS)
    with pytest.raises(UserError, match=r"<lambda> has no schema.*docstring"):
        Toolbox.of([lambda x: x])
    with pytest.raises(UserError, match="Two tools are called double"):
        Toolbox.of([double, "tools.calling.double"])


def edit(count: int, code: str) -> str:
    """Edits.

    Args:
        count: How often.
        code: The text.
    """
    return repr((count, code))


JSON = '{"count": 3, "code": "    a = 1\\n"}'
RESULT = repr((3, "    a = 1\n"))
QWEN = f'<think>Hm</think><tool_call>\n{{"name": "edit", "arguments": {JSON}}}\n</tool_call>'
PARAMETERS = (
    "<tool_call>\n<function=edit>\n<parameter=count>\n3\n</parameter>\n"
    "<parameter=code>\n    a = 1\n\n</parameter>\n</function>\n</tool_call><|im_end|>"
)
KEYS = (
    "<tool_call>edit<arg_key>count</arg_key><arg_value>3</arg_value>\n<arg_key>code</arg_key>"
    "<arg_value>    a = 1\n</arg_value></tool_call>"
)
CHATML = "\n<|im_start|>user\n<tool_response>\nRESULT\n</tool_response><|im_end|>\n"
CHATML += "<|im_start|>assistant\n"
HARMONY = "<|start|>functions.edit to=assistant<|channel|>commentary<|message|>"
DEEPSEEK = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
# A template of TRL's, a turn, and how what follows that starts.
FAMILIES = [
    ("qwen2_5", QWEN + "<|im_end|>", CHATML),
    ("qwen3", QWEN + "<|im_end|>", CHATML),
    ("qwen3_5_think", PARAMETERS, CHATML + "<think>\n"),
    ("nemotron_3_nano", PARAMETERS, "\n<|im_start|>user\n<tool_response>\nRESULT"),
    (
        "glm4moe",
        KEYS + "<|observation|>",
        "\n<tool_response>\nRESULT\n</tool_response><|assistant|>",
    ),
    ("laguna", KEYS + "</assistant>", "\n<tool_response>\nRESULT\n</tool_response>\n<assistant>"),
    (
        "llama3_1",
        f'{{"name": "edit", "parameters": {JSON}}}<|eot_id|>',
        "<|start_header_id|>ipython",
    ),
    ("gptoss", f" to=functions.edit<|channel|>commentary json<|message|>{JSON}<|call|>", HARMONY),
    (
        "gptoss",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary "
        f"to=functions.edit <|constrain|>json<|message|>{JSON}<|call|>",
        HARMONY,
    ),
    (
        "gemma4",
        '<|tool_call>call:edit{count:3,code:<|"|>    a = 1\n<|"|>}<tool_call|><|tool_response>',
        'response:edit{value:<|"|>RESULT<|"|>}<tool_response|>',
    ),
    (
        "lfm2_2_5",
        "<|tool_call_start|>[edit(count=3, code='    a = 1\\n')]<|tool_call_end|><|im_end|>",
        "\n<|im_start|>tool\nRESULT<|im_end|>",
    ),
    (
        "deepseekv3",
        DEEPSEEK.format(f"function<｜tool▁sep｜>edit\n```json\n{JSON}\n```")
        + "<｜end▁of▁sentence｜>",
        "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>RESULT",
    ),
    (
        "deepseekv3",
        DEEPSEEK.format(f"edit<｜tool▁sep｜>{JSON}") + "<｜end▁of▁sentence｜>",
        "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>RESULT",
    ),
]


@pytest.mark.reference
@pytest.mark.parametrize(("name", "turn", "reply"), FAMILIES, ids=[x[0] for x in FAMILIES])
def test_each_familys_call_runs_and_its_result_follows(tmp_path, name, turn, reply):
    template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    dialect = dialect_of(tmp_path, template, ends=["<eos>"])
    answer, _ = play(dialect, [turn, "<eos>"], [edit], budget=999)
    assert results_of(answer) == [RESULT]
    assert masked_text(dialect, answer).startswith(reply.replace("RESULT", RESULT))
    pairs = zip(answer.ids, answer.sampled, strict=True)
    assert dialect.tokenizer.decode([x for x, is_sampled in pairs if is_sampled]) == turn + "<eos>"

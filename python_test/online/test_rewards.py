import asyncio
import math

import numpy as np
import pytest

from easydel_like import Answer, UserError, load_config
from easydel_like.config import TaskSpec
from easydel_like.data import PromptRow
from easydel_like.evaluation.matching import is_right
from easydel_like.rl.reward_functions import RewardFunctions, Sample, TrainerState

CHAT = [{"role": "user", "content": "b?"}]
SAMPLES = [
    Sample(
        PromptRow("a?", {"prompt": "a?", "n": 1}, "line 1"),
        Answer("x", [5, 2], [], True, "x", ""),
    ),
    Sample(
        PromptRow(CHAT, {"prompt": CHAT, "m": 2}, "line 2"),
        Answer("yy", [6], [], False, "yy", ""),
    ),
]


def scores_of(**functions):
    return RewardFunctions(functions, "reward_funcs")(SAMPLES, TrainerState(7))


def test_a_function_gets_trls_keywords_and_may_log():
    given = {}

    def reward(*, log_metric, log_extra, trainer_state, **keywords):
        given.update(keywords, step=trainer_state.global_step)
        log_metric("format", 0.25)
        log_extra("parsed", ["p", "q"])
        return [True, None]

    scores = scores_of(reward=reward, other=lambda **_: np.array([0.5, 2]))
    assert given == {
        "prompts": ["a?", CHAT],
        "completions": ["x", [{"role": "assistant", "content": "yy"}]],
        "completion_ids": [[5, 2], [6]],
        "n": [1, None],
        "m": [None, 2],
        "step": 7,
    }
    np.testing.assert_equal(scores.values, [[1, 0.5], [math.nan, 2]])
    assert (scores.metrics, scores.extras) == ({"format": 0.25}, {"parsed": ["p", "q"]})


def test_async_functions_run_together_even_inside_an_event_loop():
    barrier = asyncio.Barrier(2)

    async def meets(**_):
        return [await asyncio.wait_for(barrier.wait(), 10)] * 2

    async def notebook_cell():
        return scores_of(first=meets, second=meets)

    assert sorted(asyncio.run(notebook_cell()).values[0]) == [0, 1]


async def fails_later(n, **_):
    return [1 / value for value in n]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda n, **_: [1 / value for value in n],
            "raised TypeError.*test_rewards.*'yy' of line 2",
        ),
        (fails_later, "raised TypeError.*'yy' of line 2"),
        (lambda **_: [1.0], r"returned \[1.0\] for 2 completions"),
        (lambda **_: [1.0, "good"], "returned 'good' for the completion 'yy' of line 2"),
        (lambda **_: [math.inf, 0], "returned inf for the completion 'x' of line 1"),
    ],
)
def test_a_failure_names_the_function_and_the_sample(function, message):
    with pytest.raises(UserError, match=f"The function mine {message}"):
        scores_of(mine=function)


def test_a_function_is_found_in_the_working_directory_and_its_signature_checked(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_judges.py").write_text("def right(completions, solution, **_): ...")
    functions = RewardFunctions({"right": "my_judges.right"}, "reward_funcs")
    with pytest.raises(
        UserError, match=r"right cannot be called.*solution.*keywords n, m, prompts"
    ):
        functions.check_columns(["prompt", "n", "m"])
    with pytest.raises(UserError, match=r"no function rigth\. Did you mean 'right'"):
        RewardFunctions({"right": "my_judges.rigth"}, "reward_funcs")


@pytest.mark.parametrize(
    ("keys", "answer", "right", "expected"),
    [
        ({"metric": "exact_match"}, " Paris\n", "Paris", True),
        ({"metric": "exact_match"}, "paris", "Paris", False),
        ({"metric": "last_match"}, "3 and 7 make 1,000.0.", "2+2=4\n#### 1000", True),
        ({"metric": "last_match"}, "18, or 19", "18", False),
        ({"metric": "last_match"}, "none", "", False),
        ({"pattern": r"\((\w)\)"}, "Not (A) but (C).", "C", True),
    ],
)
def test_written_answers_are_compared_with_the_right_ones(keys, answer, right, expected):
    assert is_right(TaskSpec(path="any", **keys), answer, right) is expected


def test_axolotls_block_is_honoured_noted_or_refused(messages):
    block = {"reward_funcs": ["a.b"], "epsilon": 0.1, "use_vllm": True, "num_generations": 4}
    keys = {"base_model": "any", "rl": "grpo", "sequence_len": 600, "vllm": {"port": 1}}
    keys["datasets"] = [{"path": "any", "type": "a.transform"}]
    config = load_config(keys | {"trl": block | {"beta": 0.3}}, num_generations=6)
    assert (config.clip_epsilon, config.num_generations, config.beta) == (0.1, 6, 0.3)
    assert config.datasets[0].transform == "a.transform"
    assert "trl.use_vllm, vllm" in messages.text
    with pytest.raises(UserError, match=r"trl\.sync_ref_model is not supported.*new run"):
        load_config(keys | {"trl": block | {"sync_ref_model": True}})


@pytest.mark.parametrize(
    "function",
    [
        lambda right_answer, **_: right_answer,
        lambda **keywords: keywords["right_answer"],
        lambda **keywords: keywords["Right Answer"],
    ],
)
def test_a_headers_spelling_keeps_no_column_from_a_function(function):
    row = SAMPLES[0].row._replace(columns={"Prompt": "a?", "Right Answer": 4})
    functions = RewardFunctions({"f": function}, "reward_funcs")
    functions.check_columns(list(row.columns))
    assert functions([SAMPLES[0]._replace(row=row)], TrainerState()).values.tolist() == [[4]]

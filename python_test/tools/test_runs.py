"""Whole runs with tools, environments and a `rollout_func`."""

import json
import os
import signal
import threading

import jax
import numpy as np
import pytest

import easydel_like
from easydel_like import Learner, Sampling, Trainer, TrainingInterrupted, UserError
from easydel_like.trl import GRPOConfig, GRPOTrainer
from support import LORA, figures, job_keys, run_command, tensors_in, write_rows
from tools.calling import DONE, WORDS, Counter, double, results, write_caller
from training.processes import on_two_hosts

ROWS = [{"prompt": f"Go {n}", "start": n} for n in range(4)]
BUDGET = 56
TURN, NEWLINE = 258, 198


@pytest.fixture(scope="module", autouse=True)
def one_device():
    devices = jax.devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: devices)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_caller(tmp_path_factory.mktemp("tools") / "base")


def keys_for(folder, base, **keys):
    own = {"rl": "grpo", "datasets": [{"data": ROWS}], "sequence_len": 256, "max_steps": 2}
    own |= {"num_generations": 4, "max_completion_length": BUDGET, "max_observation_length": 16}
    own |= {"tools": ["tools.calling.double"], "reward_funcs": ["tools.calling.results"]}
    return job_keys(folder, base, **own | keys)


def sampled_places(ids):
    """A turn ends at its `DONE`, and the next starts after the header that follows its results."""
    is_sampled, mask = True, []
    for place, token in enumerate(ids):
        mask.append(is_sampled)
        is_header_over = place > 9 and (ids[place - 10], token) == (TURN, NEWLINE)
        is_sampled = token != DONE if is_sampled else is_header_over
    return np.array(mask)


@pytest.mark.slow
def test_a_step_equals_its_replay_with_results_masked_and_truncated_rollouts_left_out(
    tmp_path, base
):
    rounds = []

    def judge(prompts, completions, completion_ids, environments, start, **_):
        assert [x[-1]["content"] for x in prompts] == [f"Go {n} from {n}" for n in start]
        assert len(set(map(id, environments))) == len(prompts)
        totals = [each.total for each in environments]
        rounds.append((prompts, completions, completion_ids, totals))
        return results(completions)

    keys = keys_for(tmp_path, base, environment_factory=Counter, reward_funcs=[judge])
    trainer = Trainer(keys, num_epochs=2, max_steps=4, mask_truncated_completions=True)
    params = jax.device_get(trainer.params)
    line = trainer.train().history[0]
    assert len(rounds) == 4  # so each row was used twice

    prompts, completions, ids, totals = rounds[0]
    rewards = (np.array(results(completions)) + np.array(totals) / 10).reshape(-1, 4)
    centred = rewards - rewards.mean(1, keepdims=True)
    advantages = (centred / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)).reshape(-1, 1)
    has_ended = [
        x[-1] == DONE and m[-1].keys() == {"role", "content"}
        for x, m in zip(ids, completions, strict=True)
    ]
    assert 0 < sum(has_ended) < len(ids)
    whole, mask = np.zeros((2, len(ids), 128), int)
    for row, (prompt, own) in enumerate(zip(prompts, ids, strict=True)):
        text = f"Doubles.Counts.<turn>user\n{prompt[0]['content']}<done>\n<turn>assistant\n"
        start = trainer.tokenizer.encode(text)
        whole[row, : len(start + own)] = start + own
        mask[row, len(start) : len(start + own)] = sampled_places(own) & has_ended[row]

    def loss(params):
        every = jax.nn.log_softmax(trainer.job.model(whole, params=params).logits)
        now = jax.numpy.take_along_axis(every[:, :-1], whole[:, 1:, None], -1)[..., 0]
        return -(now * advantages * mask[:, 1:]).sum() / mask.sum()

    norm = np.sqrt(sum((x**2).sum() for x in jax.tree.leaves(jax.jit(jax.grad(loss))(params))))
    assert line["grad_norm"] == pytest.approx(norm, rel=1e-3)
    assert line["completions/clipped_ratio"] == 1 - np.mean(has_ended)
    assert line["completions/mean_length"] == np.mean([sampled_places(x).sum() for x in ids])
    assert line["rewards/Counter/mean"] == pytest.approx(np.mean(totals) / 10)
    assert "[call] " in easydel_like.report(tmp_path / "out").read_text()


@pytest.mark.slow
def test_a_signal_saves_while_a_tool_hangs_and_the_run_resumes_bit_for_bit(tmp_path, base):
    keys = keys_for(tmp_path, base, **LORA, save_strategy="steps", save_steps=9, tool_timeout=999)
    easydel_like.train(keys, output_dir=str(tmp_path / "unbroken"))
    released = threading.Event()
    steps = []

    def judge(completions, **_):
        steps.append(1)
        return results(completions)

    def hanging(x: int) -> int:
        if steps:
            os.kill(os.getpid(), signal.SIGTERM)
            released.wait()
        return 2 * x

    hanging.__name__, hanging.__doc__, judge.__name__ = "double", double.__doc__, "results"
    with pytest.raises(TrainingInterrupted):
        easydel_like.train(keys, tools=[hanging], reward_funcs=[judge], max_concurrent_tool_calls=1)
    released.set()
    easydel_like.train(keys, resume_from_checkpoint=str(tmp_path / "out/checkpoint-1"))
    np.testing.assert_equal(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "unbroken"))
    with pytest.raises(UserError, match=r"tools\.calling\.double"):
        easydel_like.evaluate(tmp_path / "out", reward_funcs=[results], test_datasets=ROWS)


@pytest.mark.slow
def test_two_hosts_match_one_though_one_has_no_rollouts_of_its_own(tmp_path, base):
    keys = keys_for(tmp_path, base, **LORA, environment_factory="tools.calling.Counter")
    one_group = keys | {"global_batch_size": 4, "output_dir": str(tmp_path / "one-group")}
    jobs = {"each": keys, "one": one_group}
    outcomes = on_two_hosts(tmp_path, {name: [job, job] for name, job in jobs.items()})
    for name, job in jobs.items():
        alone = easydel_like.train(job, output_dir=str(tmp_path / f"alone-{name}")).history
        assert figures(alone, "tools/call_frequency")[0] > 0
        for metric in ("grad_norm", "reward", "tools/call_frequency", "completions/mean_length"):
            got = figures(outcomes[name][1]["history"], metric)
            np.testing.assert_allclose(got, figures(alone, metric), rtol=1e-4)


@pytest.mark.slow
def test_a_learner_a_task_and_the_command_draw_the_same_kind_of_episode(
    tmp_path, base, monkeypatch
):
    learner = Learner(base_model=str(base), sequence_len=128, **LORA)
    answers = learner.sample(["Go"], Sampling(BUDGET, temperature=1.0), samples=8, tools=[double])
    prompt = learner.encode("Go", tools=[double])
    examples = [
        {
            "input_ids": prompt + answer.ids,
            "labels": [-100] * len(prompt) + np.where(answer.sampled, answer.ids, -100).tolist(),
        }
        for answer in answers
    ]
    assert not all(all(answer.sampled) for answer in answers)
    for answer, got in zip(answers, learner.log_probs(examples), strict=True):
        np.testing.assert_allclose(got, np.array(answer.log_probs)[answer.sampled], atol=2e-4)

    # Only the model's own text stops it, and nothing is added after that.
    stopping = Sampling(BUDGET, temperature=1.0, stop=["yes", "assistant"])
    for answer in learner.sample(["Go"], stopping, samples=8, tools=[double]):
        assert WORDS["yes"] not in answer.ids[:-1]
        assert answer.ids[-1] in (WORDS["yes"], DONE) or len(answer.ids) == BUDGET

    seen = []
    task = {"path": write_rows(tmp_path / "task.jsonl", ROWS[:1]), "max_new_tokens": BUDGET}
    task["function"] = lambda completions, **_: seen.extend(completions) or [1]
    easydel_like.evaluate(base_model=str(base), eval_tasks=[task], tools=[double])
    monkeypatch.chdir(os.path.dirname(os.path.dirname(__file__)))
    options = ("--prompt", "Go 0", "--max-new-tokens", BUDGET, "--json")
    done = run_command("generate", base, "--tool", "tools.calling.double", *options)
    assert [json.loads(done.stdout)["messages"]] == seen


@pytest.mark.slow
def test_rloo_is_evaluated_with_each_rows_own_environment(tmp_path, base):
    class Tenfold(Counter):
        def get_reward(self):
            return 10

    rows = [row | {"environment": "ab"[n % 2]} for n, row in enumerate(ROWS)]
    factories = {"a": "tools.calling.Counter", "b": Tenfold}
    keys = keys_for(tmp_path, base, **LORA, environment_factory=factories, datasets=rows[:2])
    result = easydel_like.train(keys, rl="rloo", rl_beta=0, max_steps=1, test_datasets=rows[2:])
    assert result.metrics["eval_rewards/Tenfold/mean"] == 10
    assert result.metrics["eval_rewards/Counter/mean"] < 1 < result.metrics["eval_tools/turns"]
    stored = json.loads((tmp_path / "out/run.json").read_text())["config"]
    assert stored["environment_factory"] == {"a": "tools.calling.Counter", "b": "Tenfold"}


@pytest.mark.slow
def test_a_student_is_distilled_on_its_own_turns_alone(tmp_path, base):
    keys = keys_for(tmp_path, base, **LORA, rl=None, reward_funcs=[], num_generations=None)
    [line] = easydel_like.train(keys, teacher_model=str(base), kd_on_policy=1, max_steps=1).history
    assert line["tools/call_frequency"] > 0 and line["loss"] == pytest.approx(0, abs=1e-6)
    assert line["supervised_tokens"] == len(ROWS) * line["completions/mean_length"]


@pytest.mark.slow
def test_a_rollout_func_gives_its_own_mask_and_columns(tmp_path, base):
    def draw(prompts, trainer):
        ids = [trainer.encode(prompt + "!" * (n % 2)) for n, prompt in enumerate(prompts)]
        answers = trainer.sample(ids)
        assert trainer.args.num_generations == 4
        lengths.extend(min(len(answer.ids), 5) for answer in answers)
        return {
            "prompt_ids": ids,
            "completion_ids": [[*answer.ids[:5], 7, 7, DONE] for answer in answers],
            "logprobs": None,
            "env_mask": [[1] * n + [0, 0, 0] for n in lengths],
            "score": [answer.ids.count(WORDS["yes"]) for answer in answers],
        }

    lengths = []
    args = GRPOConfig(
        str(tmp_path / "out"),
        max_steps=1,
        logging_steps=1,
        num_generations=4,
        max_completion_length=8,
        max_observation_length=32,
    )
    trainer = GRPOTrainer(str(base), lambda score, **_: score, args, ROWS, rollout_func=draw)
    trainer.train()
    [line] = trainer._trainer.history
    assert line["supervised_tokens"] == sum(lengths) and line["grad_norm"] > 0


def test_an_environment_needs_no_data_and_bad_settings_are_refused_at_the_start(tmp_path, base):
    class Alone(Counter):
        def reset(self, prompt):
            return "Count."

    keys = keys_for(tmp_path, base, reward_funcs=[], environment_factory=Alone)
    assert len(Trainer(keys, datasets=None).data.train) > 100
    refused = {
        r"Alone\.reset cannot be called.*start": {},
        r"row 1: its environment is None.*'?a": {"environment_factory": {"a": Counter}},
        "needs reward_funcs": {"environment_factory": None},
        "With the tools' schemas": {"environment_factory": Counter, "sequence_len": BUDGET + 30},
        "tools is for runs that answer prompts": {"rl": None},
    }
    for problem, changes in refused.items():
        with pytest.raises(UserError, match=problem):
            Trainer(keys | changes)

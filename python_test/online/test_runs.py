"""Whole online runs. Their steps are replayed from their samples, with whole logits."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import easydel_like
from easydel_like import Trainer, UserError
from easydel_like.trl import DistillationConfig, DistillationTrainer
from support import EOS, LORA, figures, job_keys, tensors_in, write_model, write_rows

ROWS = [{"prompt": "Say " + "a" * n, "bonus": n / 10} for n in range(1, 9)]
STOP_IDS = [EOS, *range(30)]
LONGEST = 8


@pytest.fixture(scope="module", autouse=True)
def two_devices():
    devices = jax.devices()[:2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: devices)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("online") / "base", "gemma2")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    return folder


class Judge:
    """A reward function that keeps its rounds."""

    def __init__(self, fails_at=None):
        self.rounds = []
        self.fails_at = fails_at

    def __call__(self, prompts, completion_ids, bonus, trainer_state, **_):
        if trainer_state.global_step == self.fails_at:
            raise RuntimeError("broken")
        rewards = np.array([np.mean(np.array(ids) < 128) for ids in completion_ids]) + bonus
        self.rounds.append((prompts, completion_ids, rewards))
        return rewards


def keys_for(folder, base, judge, rows=ROWS, **keys):
    own = {"rl": "grpo", "reward_funcs": [judge], "num_generations": 4, "max_steps": 4}
    own |= {"datasets": [{"data": rows}], "max_completion_length": LONGEST}
    own |= {"optimizer": "sgd", "learning_rate": 0.02, "max_grad_norm": 0}
    return job_keys(folder, base, **own | keys)


def replay(trainer, first, rounds, keys):
    """Returns each step's loss and gradient norm."""
    temperature = keys.get("temperature", 1)
    beta = keys.get("rl_beta", 0)
    updates = keys.get("updates_per_generation", 1)
    kind = keys.get("grpo_loss_type", "dapo") if keys["rl"] == "grpo" else "rloo"

    @jax.jit
    def log_probs(params, ids):
        every = jax.nn.log_softmax(trainer.job.model(ids, params=params).logits / temperature)
        return jnp.take_along_axis(every[:, :-1], ids[:, 1:, None], axis=-1)[..., 0]

    @jax.jit
    @jax.value_and_grad
    def loss_of(params, ids, mask, old, reference, advantages, tokens):
        now = log_probs(params, ids)
        log_ratios = (now - old) * mask
        ratios = jnp.exp(log_ratios.sum(1, keepdims=True) if kind == "rloo" else log_ratios)
        losses = -jnp.minimum(ratios * advantages, ratios.clip(0.8, 1.2) * advantages)
        if kind == "rloo":
            return losses.mean()
        if kind == "cispo":
            losses = -jax.lax.stop_gradient(ratios.clip(max=1.05)) * advantages * now
        losses += beta * (jnp.exp(reference - now) - (reference - now) - 1)
        return (losses * mask).sum() / (mask.sum() if kind == "bnpo" else tokens)

    params = first
    steps = []
    for prompts, completions, rewards in rounds:
        ids = np.zeros((len(prompts), 24), int)
        mask = np.zeros((len(prompts), 23))
        for row, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            start = len(prompt)
            ids[row, : start + len(completion)] = trainer.tokenizer.encode(prompt) + completion
            is_kept = completion[-1] in STOP_IDS or not keys.get("mask_truncated_completions")
            mask[row, start - 1 : start - 1 + len(completion)] = is_kept
        old, reference = log_probs(params, ids), log_probs(first, ids)
        if kind == "rloo":
            rewards = rewards - beta * ((old - reference) * mask).sum(1)
        groups = rewards.reshape(-1, 4)
        centred = groups - groups.mean(1, keepdims=True)
        scale = 3 / 4 if kind == "rloo" else groups.std(1, ddof=1, keepdims=True) + 1e-4
        arrays = (ids, mask, old, reference, (centred / scale).reshape(-1, 1))
        for part in np.split(np.arange(len(ids)), updates) * keys.get("num_iterations", 1):
            loss, grads = loss_of(params, *(x[part] for x in arrays), mask.sum() / updates)
            params = jax.tree.map(lambda x, grad: x - keys["learning_rate"] * grad, params, grads)
            steps.append((loss, optax.tree.norm(grads)))
    return steps


REPLAYED = {
    "dapo": {
        "updates_per_generation": 2,
        "num_iterations": 2,
        "global_batch_size": 6,
        "max_steps": 6,
        "gradient_accumulation_steps": 3,
        "mask_truncated_completions": True,
        "rl_beta": 0.3,
        "temperature": 0.5,
        "learning_rate": 0.002,
    },
    "rloo": {"rl": "rloo", "rl_beta": 0.2, "num_iterations": 2, "sharding_array": [1, 1, 1, 2]},
    "cispo": {"grpo_loss_type": "cispo", "clip_epsilon_high": 1.05, "num_iterations": 2},
    "bnpo": {
        "grpo_loss_type": "bnpo",
        "sharding_array": [2, 1, 1, 1],
        "gradient_accumulation_steps": 2,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLAYED)
def test_steps_equal_their_replay(tmp_path, base, name):
    judge = Judge()
    keys = keys_for(tmp_path, base, judge, **REPLAYED[name])
    trainer = Trainer(keys)
    first = jax.device_get(trainer.params)
    history = trainer.train().history
    got = list(zip(figures(history), figures(history, "grad_norm"), strict=True))
    expected = replay(trainer, first, judge.rounds, keys)[: len(got)]
    np.testing.assert_allclose(got, expected, rtol=2e-3, atol=1e-5)
    assert name == "bnpo" or any(v for x in history for k, v in x.items() if "clip_ratio" in k)
    assert history[0]["reward"] == pytest.approx(judge.rounds[0][2].mean())
    assert history[0]["completions/max_length"] == max(map(len, judge.rounds[0][1]))


@pytest.mark.slow
def test_a_failed_reward_leaves_a_checkpoint_and_any_resume_ends_on_the_same_bits(tmp_path, base):
    def keys(name, judge, **more):
        own = LORA | {"num_iterations": 2, "rl_beta": 0.1, "output_dir": str(tmp_path / name)}
        return keys_for(tmp_path, base, judge, **own | more)

    easydel_like.train(keys("whole", Judge(), save_strategy="steps", save_steps=1))
    with pytest.raises(UserError, match=r"Judge raised RuntimeError.*row 3.*checkpoint-2"):
        easydel_like.train(keys("failed", Judge(fails_at=2)))
    shutil.copytree(tmp_path / "whole/checkpoint-1", tmp_path / "amid/checkpoint-1")
    for name in ("failed", "amid"):
        judge = Judge()
        easydel_like.train(keys(name, judge, auto_resume_from_checkpoints=True))
        np.testing.assert_equal(tensors_in(tmp_path / name), tensors_in(tmp_path / "whole"))
        assert len(judge.rounds) == 1

    stored = [(tmp_path / name / "completions.json").read_text() for name in ("whole", "failed")]
    assert stored[0] == stored[1]
    page = easydel_like.report(tmp_path / "whole").read_text()
    assert all(text in page for text in ("Reward", "completions/mean_length", "Step 3", "Say aaa"))


@pytest.mark.slow
def test_held_out_rewards_and_written_answers_are_metrics_like_any_other(tmp_path, base):
    questions = [{"question": row["prompt"]} for row in ROWS[:4]]
    texts = easydel_like.generate(
        base, [x["question"] for x in questions], chat=False, max_new_tokens=4
    )
    answers = [texts[0], "wrong", texts[2], texts[3]]
    rows = [row | {"answer": answer} for row, answer in zip(questions, answers, strict=True)]
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"path": str(tmp_path / "quiz.jsonl"), "max_new_tokens": 4}
    tasks = [task | {"metric": "exact_match"}, task | {"function": lambda answer, **_: [2] * 4}]
    judge = Judge()
    keys = keys_for(tmp_path, base, judge, max_steps=1, eval_tasks=tasks, eval_on_start=True)
    keys |= {"test_datasets": [{"data": ROWS[:3]}], "load_best_model_at_end": True}
    before = easydel_like.train(keys, save_strategy="end").history[0]
    assert (before["eval_quiz_exact_match"], before["eval_quiz_<lambda>"]) == (0.75, 2)
    assert before["eval_reward"] == pytest.approx(judge.rounds[0][2].mean())
    assert len(judge.rounds[0][2]) == 12
    best = json.loads((tmp_path / "out/checkpoint-1/checkpoint.json").read_text())["best"]
    assert best["value"] == pytest.approx(judge.rounds[-1][2].mean())


def transform(cfg):
    return lambda row: {"prompt": row["prompt"] + "!"}


@pytest.mark.slow
def test_a_runs_folder_is_measured_as_the_run_was_and_its_checkpoint_opens(tmp_path, base):
    def length(prompts, **_):
        return [len(prompt) for prompt in prompts]  # a chat would give 1

    path = write_rows(tmp_path / "prompts.jsonl", ROWS)
    tasks = [{"path": path, "function": length, "max_new_tokens": 1}]
    entries = [{"path": path, "type": f"{__name__}.transform"}]
    own = {"datasets": entries, "test_datasets": entries, "eval_tasks": tasks, "rl_beta": 0.1}
    own |= {"train_on_test_rows": True}
    judge = Judge()
    result = easydel_like.train(
        keys_for(tmp_path, base, judge, max_steps=1, save_strategy="end", **own)
    )
    folder = result.output_dir
    with pytest.raises(UserError, match=r"transform, and a folder.*Give test_datasets again"):
        easydel_like.evaluate(folder, reward_funcs=[judge])
    assert easydel_like.evaluate(folder, eval_tasks=tasks)["eval_prompts_length"] == 8.5
    again = easydel_like.evaluate(folder, test_datasets=entries, reward_funcs=[judge])
    assert again["eval_kl"] == pytest.approx(result.metrics["eval_kl"], rel=1e-3)
    assert again["eval_kl"] > 0
    easydel_like.export(result.checkpoint, tmp_path / "exported")
    np.testing.assert_equal(tensors_in(tmp_path / "exported"), tensors_in(folder))


@pytest.mark.slow
def test_the_end_of_a_turn_finishes_a_completion_and_only_unfinished_ones_are_masked(tmp_path):
    done = 259

    def always_done(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 50
        tensors["lm_head.weight"][done, 0] = 9

    base = write_model(tmp_path / "base", edit=always_done, num_hidden_layers=1)
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    own = {"mask_truncated_completions": True, "max_steps": 1, "sequence_len": 64}
    lines = [
        easydel_like.train(
            keys_for(tmp_path, base, Judge(), rows, overwrite_output_dir=True, **own)
        ).history[0]
        for rows in (chats, ROWS)
    ]
    names = ("completions/clipped_ratio", "supervised_tokens", "loss", "grad_norm")
    assert [lines[0][name] for name in names[:2]] == [0, 8]
    assert [lines[1][name] for name in names] == [1, 0, 0, 0]


@pytest.mark.slow
def test_a_reward_model_scores_as_it_does_alone(tmp_path, base):
    scorer = tmp_path / "scorer"
    pairs = [{"data": [{"chosen": "good", "rejected": "bad"}]}]
    keys = job_keys(tmp_path, base, reward_model=True, datasets=pairs, output_dir=str(scorer))
    alone = Trainer(keys)
    alone.save()
    seen = []

    def texts(prompts, completions, **_):
        seen.extend(map(str.__add__, prompts, completions))
        return [None] * len(prompts)

    keys = keys_for(tmp_path, base, None, reward_funcs=[texts, str(scorer)], max_steps=1)
    line = easydel_like.train(keys).history[0]
    ids = [alone.tokenizer.encode(text) for text in seen]
    padded = [(row + [0] * 64)[:64] for row in ids]
    scores = np.asarray(alone.job.model(padded, params=alone.params).logits)[..., 0]
    expected = np.mean([row[len(own) - 1] for row, own in zip(scores, ids, strict=True)])
    assert line["reward"] == line["rewards/scorer/mean"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_a_student_is_distilled_on_its_own_samples(tmp_path, base):
    teacher = write_model(tmp_path / "teacher", seed=3)
    settings = {"max_steps": 1, "per_device_train_batch_size": 2, "logging_steps": 1}
    settings |= {"max_completion_length": 1, "temperature": 2.0, "shuffle_dataset": False}
    args = DistillationConfig(str(tmp_path / "out"), save_strategy="no", **settings)
    trainer = DistillationTrainer(base, teacher, args, ROWS)
    trainer.train()

    ids = np.array([(trainer.tokenizer.encode(row["prompt"]) + [0] * 8)[:8] for row in ROWS[:4]])
    student, taught = (
        jax.nn.log_softmax(np.array(model(ids, params=params).logits)[range(4), range(4, 8)] / 2)
        for model, params in map(
            easydel_like.AutoEasyDelModelForCausalLM.from_pretrained, (base, teacher)
        )
    )
    reverse_kl = (jnp.exp(student) * (student - taught)).sum(-1).mean()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(float(reverse_kl), rel=1e-4)


@pytest.mark.slow
def test_some_updates_distil_the_datas_answers_and_the_others_samples(tmp_path, base):
    rows = [{"prompt": row["prompt"], "completion": " given answer"} for row in ROWS]
    keys = {"teacher_model": str(base), "kd_on_policy": 0.5, "max_completion_length": 3}
    keys = job_keys(tmp_path, base, datasets=[{"data": rows}], max_steps=6, **keys)
    history = easydel_like.train(keys).history
    sampled = [line for line in history if "completions/mean_length" in line]
    assert 0 < len(sampled) < 6
    for line in history:
        assert line["supervised_tokens"] == 8 * line.get("completions/mean_length", 14)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"global_batch_size": 6}, "num_generations .4. does not divide"),
        ({"global_batch_size": 64}, "takes 16 prompts, and the data has 8"),
        ({"sequence_len": 12}, "8 of 8 rows dropped: with no room for max_completion_length"),
        ({"datasets": [{"data": [{"text": "a"}]}]}, "has no prompt"),
        ({"reward_funcs": []}, "needs reward_funcs"),
    ],
)
def test_what_cannot_run_is_refused_at_once(tmp_path, base, keys, message):
    with pytest.raises(UserError, match=message):
        Trainer(keys_for(tmp_path, base, Judge(), **keys))


def test_what_the_template_leaves_out_of_a_prompt_is_reported(tmp_path, base, messages):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    rows = [{"prompt": chat, "bonus": 0, "tools": [{"name": "look"}]}] * 2
    only_last = "{{ messages[-1].content }}<done>"
    Trainer(keys_for(tmp_path, base, Judge(), rows, chat_template_jinja=only_last))
    assert "text of the role system, which the chat template leaves out, in 2 rows" in messages.text
    assert "tool schemas" in messages.text


def test_a_run_says_that_it_learns_nothing_and_fails_if_nothing_is_scored(tmp_path, base, messages):
    reward = [0.0]
    keys = keys_for(tmp_path, base, lambda completions, **_: reward * len(completions), max_steps=2)
    trainer = Trainer(keys | {"overwrite_output_dir": True})
    trainer.train()
    assert "The last 2 update(s) had no gradient" in messages.text
    reward[0] = None
    with pytest.raises(UserError, match="Every reward of the first 4 prompt"):
        trainer.train()

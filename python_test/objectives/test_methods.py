"""Whole runs of the built-in objectives, against whole logits of one sequence to a row."""

import json
import math
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import easydel_like
from easydel_like import Trainer, UserError
from easydel_like.assembly.resolving import resolve
from easydel_like.planning.jobs import job_maker
from easydel_like.planning.plan import resident_bytes, step_of
from easydel_like.step.job import make_job
from easydel_like.trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer
from easydel_like.trl.experimental.gkd import GKDConfig, GKDTrainer
from support import LORA, figures, job_keys, model_config, tensors_in, write_model

# The prompts are longer than the model's window, which must count without the other answer.
PAIRS = [
    {"prompt": f"Say {'a' * n}:", "chosen": " yes" * (1 + n % 3), "rejected": " no" * (1 + n % 2)}
    for n in range(1, 5)
]
UNSEEN = [pair | {"prompt": pair["prompt"].upper()} for pair in PAIRS]


@pytest.fixture(scope="module", autouse=True)
def two_devices():
    """Programs for two devices compile in less time than those for eight."""
    devices = jax.devices()[:2]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: devices)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("methods") / "base", "mistral")


def keys_for(folder, base, rows=PAIRS, **keys):
    own = {"datasets": [{"data": rows}], "global_batch_size": 4, "max_steps": 2}
    return job_keys(folder, base, **own | keys)


def whole_outputs(trainer, texts):
    """Returns each text's ids, and the model's logits for them."""
    ids = [trainer.tokenizer.encode(text) for text in texts]
    padded = np.array([row + [0] * (32 - len(row)) for row in ids])
    logits = np.asarray(trainer.job.model(padded, params=trainer.params).logits, np.float64)
    return [(row, own[: len(row)]) for row, own in zip(ids, logits, strict=True)]


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def log_probs(trainer, rows, column):
    outputs = whole_outputs(trainer, [row["prompt"] + row[column] + "<eos>" for row in rows])
    return np.array(
        [
            log_softmax(logits)[range(len(ids) - 1), ids[1:]][len(row["prompt"]) - 1 :].sum()
            for row, (ids, logits) in zip(rows, outputs, strict=True)
        ]
    )


def log_ratios(trainer, untrained, rows, column):
    return log_probs(trainer, rows, column) - log_probs(untrained, rows, column)


@pytest.fixture(scope="module")
def untrained(base, tmp_path_factory):
    return Trainer(keys_for(tmp_path_factory.mktemp("untrained"), base, rl="dpo"))


@pytest.fixture(scope="module")
def dpo(base, tmp_path_factory):
    return easydel_like.train(keys_for(tmp_path_factory.mktemp("dpo"), base, rl="dpo", **LORA))


def test_dpo_starts_at_ln_2_and_scores_each_answer_as_if_it_were_alone(dpo, untrained):
    first, second = dpo.history
    assert first["loss"] == pytest.approx(math.log(2))
    for side in ("chosen", "rejected"):
        expected = log_probs(untrained, PAIRS, side).mean()
        assert first[f"logps/{side}"] == pytest.approx(expected, rel=1e-5)
    assert second["rewards/margins"] > 0 and second["rewards/accuracies"] == 1
    shared = sum(len(pair["prompt"]) - 1 for pair in PAIRS)
    assert first["tokens"] == untrained.data.counts.tokens - shared


@pytest.mark.slow
def test_prompts_that_open_alike_share_the_opening_and_no_score_changes(base, untrained, tmp_path):
    rows = [pair | {"prompt": f"Be brief, now: {n}?"} for n, pair in enumerate(PAIRS * 2)]
    keys = keys_for(tmp_path, base, rows, rl="dpo", global_batch_size=8, max_steps=1)
    trainer = Trainer(keys | {"sequence_len": 64, "sharding_array": [1, 1, 2, 1]})
    assert trainer.batches.common_prefix == len("Be brief, now: ")
    (line,) = trainer.train().history
    for side in ("chosen", "rejected"):
        expected = log_probs(untrained, rows, side).mean()
        assert line[f"logps/{side}"] == pytest.approx(expected, rel=1e-5)
    assert line["tokens"] < trainer.data.counts.tokens - 8 * 16


def test_the_report_shows_margins_and_what_the_reference_is(dpo):
    page = easydel_like.report(dpo.output_dir).read_text()
    for words in ("rewards/margins", "rewards/accuracies", "computed once", "the adapter off"):
        assert words in page


@pytest.mark.slow
def test_one_update_has_the_same_gradient_however_it_is_split(dpo, base, tmp_path):
    split = {"gradient_accumulation_steps": 2, "sharding_array": [2, 1, 1, 1]}
    keys = keys_for(tmp_path, base, rl="dpo", pad_to_sequence_len=True, **LORA, **split)
    history = easydel_like.train(keys).history
    for name in ("loss", "grad_norm", "rewards/margins"):
        assert figures(history, name) == pytest.approx(figures(dpo.history, name), 1e-4, 1e-6)


@pytest.mark.slow
def test_a_trained_adapter_is_its_own_reference_after_a_resume_too(dpo, base, tmp_path):
    start = shutil.copytree(dpo.output_dir, tmp_path / "start")
    own = {"adapter": "lora", "lora_model_dir": start, "save_strategy": "steps", "save_steps": 1}
    keys = keys_for(tmp_path, base, rl="dpo", **own)
    whole = easydel_like.train(keys)
    assert whole.history[0]["rewards/chosen"] == pytest.approx(0, abs=1e-6)
    assert whole.history[1]["rewards/margins"] > 0.01

    keys["resume_from_checkpoint"] = f"{whole.output_dir}/checkpoint-1"
    resumed = easydel_like.train(keys, output_dir=tmp_path / "resumed")
    assert figures(resumed.history)[-1] == figures(whole.history)[-1]

    path = start / "adapter_model.safetensors"
    save_file({name: 2 * tensor for name, tensor in load_file(path).items()}, path)
    with pytest.raises(UserError, match="lora_model_dir are not those"):
        easydel_like.train(keys, output_dir=tmp_path / "refused")


def test_evaluate_compares_an_adapter_with_its_base(dpo, base, tmp_path):
    own = {"adapter": "lora", "lora_model_dir": dpo.output_dir}
    metrics = easydel_like.evaluate(keys_for(tmp_path, base, rl="dpo", **own))
    assert metrics["eval_rewards/margins"] > dpo.metrics["rewards/margins"]


def trl_settings(folder, **more):
    schedule = {"max_steps": 2, "learning_rate": 3e-3, "logging_steps": 1, "save_strategy": "no"}
    return {"output_dir": str(folder), "max_length": 32, "global_batch_size": 4} | schedule | more


@pytest.mark.slow
def test_new_data_is_evaluated_against_the_first_weights(base, untrained, tmp_path):
    args = DPOConfig(**trl_settings(tmp_path, precompute_ref_log_probs=True))
    trainer = DPOTrainer(base, args=args, train_dataset=PAIRS)
    trainer.train()
    assert trainer.state.log_history[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    expected = 0.1 * log_ratios(trainer._trainer, untrained, UNSEEN, "chosen").mean()
    assert abs(expected) > 0.01
    assert trainer.evaluate(UNSEEN)["eval_rewards/chosen"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_kto_takes_its_estimate_from_the_whole_update(base, untrained, tmp_path):
    rows = [{"prompt": x["prompt"], "completion": x["chosen"], "label": True} for x in PAIRS[:3]]
    rows[2]["label"] = False
    own = {"gradient_accumulation_steps": 2, "global_batch_size": 3, "undesirable_weight": 0.5}
    args = KTOConfig(**trl_settings(tmp_path, max_steps=1, max_grad_norm=0, **own))
    trainer = KTOTrainer(base, args=args, train_dataset=rows)
    trainer.train()

    mismatched = [row | {"completion": rows[n - 1]["completion"]} for n, row in enumerate(rows)]
    kl = log_ratios(trainer._trainer, untrained, mismatched, "completion").mean()
    gains = 0.1 * (log_ratios(trainer._trainer, untrained, rows, "completion") - kl)
    losses = np.array([1, 1, 0.5]) / (1 + np.exp(gains * [1, 1, -1]))
    metrics = trainer.evaluate(rows)
    assert kl > 0.1 and metrics["eval_kl"] == pytest.approx(kl, rel=1e-3)
    assert metrics["eval_loss"] == pytest.approx(losses.mean(), rel=1e-4)


@pytest.mark.slow
def test_a_reward_adapter_gives_the_same_scores_once_it_is_loaded(base, tmp_path):
    keys = keys_for(tmp_path, base, reward_model=True, **LORA)
    heads = [Trainer(keys | {"seed": seed}).params["score"]["kernel"] for seed in (1, 1, 2)]
    assert (heads[0] == heads[1]).all() and (heads[0] != heads[2]).all()

    trainer = Trainer(keys)
    out = trainer.train().output_dir
    outputs = whole_outputs(
        trainer, [x["prompt"] + x[side] for x in PAIRS for side in ("chosen", "rejected")]
    )
    scores = np.array([own[-1, 0] for _, own in outputs]).reshape(-1, 2)
    loaded = easydel_like.evaluate(keys, lora_model_dir=out, eval_batch_size=1)
    assert loaded["eval_margin"] == pytest.approx((scores[:, 0] - scores[:, 1]).mean(), rel=1e-4)
    assert loaded["eval_min_reward"] == pytest.approx(scores.min(), rel=1e-4)
    assert loaded["eval_max_reward"] == pytest.approx(scores.max(), rel=1e-4)

    adapter = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert adapter["task_type"] == "SEQ_CLS" and adapter["modules_to_save"] == ["score"]
    assert tensors_in(out)["base_model.model.score.weight"].shape == (1, 32)
    with pytest.raises(UserError, match="scores texts"):
        easydel_like.generate(out, "Hello")


@pytest.mark.slow
def test_a_teacher_of_another_family_is_distilled_on_the_last_answer(base, untrained, tmp_path):
    teacher = write_model(tmp_path / "teacher", "gemma2", seed=1, hidden_size=48)
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "yes"}]
    args = GKDConfig(**trl_settings(tmp_path / "out", lmbda=0.0, beta=0.0))
    trainer = GKDTrainer(base, teacher, args, train_dataset=[{"messages": chat}] * 4)
    trainer.train()

    texts = [untrained.tokenizer.apply_chat_template(chat, tokenize=False)] * 4
    models = (Trainer(keys_for(tmp_path, teacher, rl="dpo")), untrained)
    log_p, log_q = (log_softmax(whole_outputs(x, texts)[0][1][-5:-1]) for x in models)
    first, second = figures(trainer.state.log_history)
    assert first == pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(-1).mean(), rel=1e-4)
    assert second < first


def test_plan_counts_only_the_weights_that_are_held_twice(base):
    def memory(**keys):
        config = easydel_like.load_config(base_model=base, **keys)
        return resident_bytes(step_of(job_maker(config)(config)))

    full = memory(rl="dpo")
    assert full["reference_weights_bytes"] == full["trained_weights_bytes"] > 0
    assert memory(rl="dpo", **LORA)["reference_weights_bytes"] == 0
    assert memory(rl="kto", precompute_ref_log_probs=True)["reference_weights_bytes"] == 0
    plain, small = (memory(teacher_model=base, teacher_load_in_8bit=x) for x in (False, True))
    assert full["trained_weights_bytes"] == plain["teacher_weights_bytes"]
    assert 0 < small["teacher_weights_bytes"] < plain["teacher_weights_bytes"]


@pytest.mark.parametrize(
    ("family", "changes", "keys", "obstacle"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "layers cannot share"),
        ("mixtral", {}, {"router_aux_loss_coef": 0.1}, "balance loss"),
    ],
)
def test_a_prompt_is_repeated_where_sharing_would_change_the_result(
    family, changes, keys, obstacle
):
    config = easydel_like.load_config(base_model="base", rl="dpo", **keys)
    job = make_job(*resolve(config, model_config(family, **changes)))
    assert obstacle in job.obstacle_to_sharing and not step_of(job).shape.shares_prompts


def test_what_cannot_work_is_refused_before_any_weights_are_read(base, tmp_path):
    other = write_model(tmp_path / "other", vocab_size=200)
    with pytest.raises(UserError, match="teacher_model has a vocabulary of 200"):
        Trainer(keys_for(tmp_path, base, teacher_model=other))
    with pytest.raises(UserError, match="an update has one row"):
        Trainer(keys_for(tmp_path, base, rl="kto", global_batch_size=1))
    with pytest.raises(UserError, match="rl and reward_model each choose"):
        Trainer(keys_for(tmp_path, base, rl="dpo", reward_model=True))
    with pytest.raises(UserError, match="seq_kd is not supported"):
        GKDTrainer(base, base, GKDConfig(seq_kd=True), train_dataset=[{"messages": []}])
    with pytest.raises(UserError, match="sync_ref_model is not supported"):
        DPOTrainer(base, train_dataset=PAIRS, sync_ref_model=True)


def test_easydels_trainer_keeps_its_own_meanings(base, tmp_path):
    arguments = easydel_like.TrainArguments("dpo", 1, save_dir=str(tmp_path), use_wandb=False)
    config = easydel_like.DPOTrainer(arguments, base, None, 0.2, 0.1, train_dataset=PAIRS).config
    assert (config.rl, config.rl_beta, config.dpo_label_smoothing) == ("dpo", 0.2, 0.1)
    assert config.dpo_loss_type == ["sigmoid_smoothed"]
    assert (config.sequence_len, config.max_prompt_len) == (512, 128)

"""Each trial is the run that its settings give alone, whether it takes turns or shares a step."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import optax
import pytest

import easydel_like
from easydel_like import TrainingDiverged, TrainingInterrupted, UserError
from easydel_like.assembly import weights
from easydel_like.data import store
from easydel_like.reporting.metrics_file import read_metrics
from support import figures, tensors_in, token_rows, write_model, write_rows
from sweeps.trials import assert_as_alone, assert_same_run, compilations, folder_of, sweep_keys
from training.processes import Signal

DIALS = [
    {"learning_rate": 1e-2, "lora_r": 2, "lora_dropout": 0.2, "weight_decay": 0.5, "seed": 3},
    {"lora_r": 8, "lora_alpha": 4, "lr_scheduler": "linear", "warmup_steps": 1, "max_grad_norm": 0},
    {"learning_rate": 1e30},
]
PAIRS = [{"prompt": f"{n}+{n}=", "chosen": f"{2 * n}", "rejected": f"{n}?"} for n in range(8)]
PROMPTS = [{"prompt": f"Say {n}"} for n in range(4)]


def odd_tokens(completion_ids, **_):
    return [sum(token % 2 for token in ids) for ids in completion_ids]


@pytest.fixture(scope="module", params=[1, pytest.param(3, marks=pytest.mark.slow)])
def swept(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    held_out = [{"path": write_rows(folder / "test.jsonl", token_rows(4, seed=1))}]
    keys = sweep_keys(folder, test_datasets=held_out, max_steps=4, max_skipped_steps=2)
    keys |= {"save_strategy": "steps", "save_steps": 2, "pad_to_sequence_len": True}
    with (
        compilations() as compiled,
        mock.patch.object(weights, "load_weights", wraps=weights.load_weights) as loads,
        mock.patch.object(store, "build", wraps=store.build) as builds,
    ):
        result = easydel_like.sweep(keys, {"_": DIALS}, trials_per_step=request.param)
    counts = {"loads": loads.call_count, "builds": builds.call_count}
    return SimpleNamespace(result=result, keys=keys, compiled=compiled, **counts)


def test_trials_are_their_own_runs(swept):
    assert_as_alone(swept.result, swept.keys, swept.result.trials[:1])


@pytest.mark.slow
def test_the_widest_trial_is_its_own_run_too(swept):
    assert_as_alone(swept.result, swept.keys, swept.result.trials[1:2])


def test_the_base_the_tokens_and_the_programs_are_made_once(swept):
    assert (swept.loads, swept.builds) == (1, 2)  # the training rows, and the held-out ones
    assert swept.compiled["train_step"] + swept.compiled["shared_step"] == 1
    assert swept.compiled["_totals"] == 1


def test_the_record_marks_a_diverged_trial_and_names_the_best(swept):
    stored = json.loads(Path(swept.result.output_dir, "sweep.json").read_text())
    assert [trial["status"] for trial in stored["trials"]] == ["finished", "finished", "diverged"]
    assert [trial["settings"] for trial in stored["trials"]] == DIALS
    losses = {
        trial.folder: read_metrics(folder_of(swept.result, trial))[-1]["eval_loss"]
        for trial in swept.result.trials[:2]
    }
    assert stored["best"] == min(losses, key=losses.get) == Path(swept.result.best).name
    assert str(swept.result).splitlines()[1].startswith(stored["best"])


def test_the_report_has_the_table_and_the_charts(swept):
    page = Path(swept.result.output_dir, "report.html").read_text()
    for html in (page, swept.result._repr_html_()):
        assert "eval_loss by learning_rate" in html and "trial-1: eval_loss" in html
        assert "trial-3 diverged" in html


@pytest.mark.slow
def test_a_padded_trial_resumes_and_exports_by_itself(swept, tmp_path):
    trial = swept.result.trials[0]
    folder = folder_of(swept.result, trial)
    own = swept.keys | trial.settings | {"output_dir": str(tmp_path / "resumed")}
    easydel_like.train(own, resume_from_checkpoint=str(folder / "checkpoint-2"))
    assert_same_run(folder, tmp_path / "resumed")
    easydel_like.export(folder / "checkpoint-4", tmp_path / "exported")
    np.testing.assert_equal(tensors_in(tmp_path / "exported"), tensors_in(folder))


def test_the_sweeps_folder_stands_for_its_best_trial(swept, tmp_path):
    easydel_like.export(swept.result.output_dir, tmp_path / "best")
    np.testing.assert_equal(tensors_in(tmp_path / "best"), tensors_in(swept.result.best))


@pytest.mark.parametrize(
    ("grid", "keys", "message"),
    [
        (DIALS, {}, "holds an earlier sweep"),
        (DIALS[:2], {"auto_resume_from_checkpoints": True}, "this grid has none"),
        (DIALS, {"auto_resume_from_checkpoints": True, "adam_beta1": 0.5}, "have changed"),
        (DIALS, {"auto_resume_from_checkpoints": True, "halving": 2}, "with halving: None"),
    ],
)
def test_an_earlier_sweep_is_not_mixed_with_another(swept, grid, keys, message):
    with pytest.raises(UserError, match=message):
        easydel_like.sweep(swept.keys, {"_": grid}, **keys)


@pytest.mark.slow
def test_a_grown_grid_trains_only_its_new_trials(swept, tmp_path):
    shutil.copytree(swept.result.output_dir, tmp_path / "out")
    watcher = mock.Mock(spec=easydel_like.Callback)
    result = easydel_like.sweep(
        swept.keys,
        {"_": [{"learning_rate": 1e-4}, *DIALS]},
        callbacks=[watcher],
        output_dir=str(tmp_path / "out"),
        auto_resume_from_checkpoints=True,
    )
    assert [call.args[0].config.learning_rate for call in watcher.on_start.mock_calls] == [1e-4]
    assert result.trials[:3] == swept.result.trials and result.trials[3].folder == "trial-4"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "grid"),
    [
        (
            {"rl": "dpo", "datasets": [{"data": PAIRS}], "sharding_array": [2, 2, 2, 1]}
            | {"gradient_accumulation_steps": 2, "val_set_size": 2, "peft_use_dora": True},
            {"_": [{"rl_beta": 0.05, "lora_r": 2}, {"rl_beta": 0.5}]},
        ),
        (
            {"rl": "grpo", "datasets": [{"data": PROMPTS}], "reward_funcs": [odd_tokens]}
            | {"num_generations": 4, "max_completion_length": 4},
            {"_": [{"rl_beta": 0.1}, {"rl_beta": 0.5, "seed": 1, "lora_r": 2}]},
        ),
        pytest.param(
            {"rl": "kto", "datasets": [{"data": PAIRS}], "optimizer": "lion"},
            {"rl_beta": [0.05, 0.5]},
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            {"kernels": "pallas", "adapter": "qlora", "sample_packing": True, "shuffle": True}
            | {"sharding_array": [1, 4, 1, 2]},
            {"seed": [1, 2]},
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            {"family": "qwen3_moe", "lora_target_parameters": ["experts.gate_up_proj"]},
            {"lora_r": [2, 4]},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["dpo", "grpo", "kto", "pallas", "experts"],
)
def test_trials_that_share_a_step_are_their_own_runs(tmp_path, keys, grid):
    keys = dict(keys)
    base = write_model(tmp_path / "base", keys.pop("family", "llama"))
    keys = sweep_keys(tmp_path, base, **keys)
    with compilations() as compiled:
        result = easydel_like.sweep(keys, grid, trials_per_step=2)
    assert (compiled["shared_step"], compiled["train_step"]) == (1, 0)
    assert_as_alone(result, keys, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "grid"),
    [
        ({"optimizer": "adafactor"}, {"lora_r": [2, 4]}),
        pytest.param(
            {
                "embedding_lr": 0.01,
                "adapter": None,
                "lora_r": None,
                "lora_alpha": None,
                "lora_target_linear": None,
            },
            {"learning_rate": [1e-3, 1e-2]},
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            {"optimizer": optax.inject_hyperparams(optax.sgd)},
            {"learning_rate": [0.1, 1]},
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            {"param_dtype": "bfloat16"}, {"weight_decay": [0, 1]}, marks=pytest.mark.exhaustive
        ),
    ],
    ids=["factored", "whole", "own optimiser", "bfloat16"],
)
def test_what_padding_or_a_dial_would_change_is_kept_apart(tmp_path, keys, grid):
    keys = sweep_keys(tmp_path, **keys)
    assert_as_alone(easydel_like.sweep(keys, grid, trials_per_step=2), keys)


@pytest.mark.slow
def test_halving_stops_the_worse_and_a_signal_changes_no_bit(tmp_path):
    keys = sweep_keys(tmp_path, val_set_size=4, max_steps=8, lora_dropout=0.1)
    grid = {"learning_rate": [1e-5, 1e-2], "lora_r": [2, 4]}
    options = {"halving": 2, "trials_per_step": 2, "auto_resume_from_checkpoints": True}
    unbroken = easydel_like.sweep(keys, grid, **options)
    ranked = sorted(unbroken.trials, key=lambda trial: trial.rung_scores)
    assert [trial.status for trial in ranked] == ["finished"] * 2 + ["stopped"] * 2
    assert [len(figures(read_metrics(folder_of(unbroken, x)))) for x in ranked] == [8, 8, 4, 4]
    assert_as_alone(unbroken, keys, ranked[:1])

    options["output_dir"] = str(tmp_path / "broken")
    with pytest.raises(TrainingInterrupted):
        easydel_like.sweep(keys, grid, callbacks=[Signal("SIGTERM", 6)], **options)
    # As after a kill, one lane is left behind the other.
    shutil.rmtree(tmp_path / "broken" / ranked[0].folder / "checkpoint-6")
    resumed = easydel_like.sweep(keys, grid, **options)
    for trial in ranked[:2]:
        np.testing.assert_equal(*(tensors_in(folder_of(x, trial)) for x in (resumed, unbroken)))


@pytest.mark.slow
def test_a_sweep_in_which_every_trial_diverges_fails(tmp_path):
    keys = sweep_keys(tmp_path, max_skipped_steps=1)
    with pytest.raises(TrainingDiverged, match="No trial has finished"):
        easydel_like.sweep(keys, {"learning_rate": [1e30, 1e31]}, trials_per_step=1)

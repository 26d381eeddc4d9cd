import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from etils import epath

import easydel_like
from easydel_like import Callback, UserError
from easydel_like.batching.batch import BatchShape
from easydel_like.hub.tensors import StoredTensor
from easydel_like.io.ledger import LEDGER
from easydel_like.outputs import array_store, checkpoints
from easydel_like.reporting.metrics_file import read_metrics
from easydel_like.step.train_step import TrainStep
from support import (
    LORA,
    figures,
    job_keys,
    run_command,
    tensors_in,
    token_rows,
    write_model,
    write_rows,
)
from training.processes import Signal, files_limited_to

STEPS, STOP = 12, 7


def untimed(history):
    return [
        {key: x for key, x in line.items() if "second" not in key and key != "step_time"}
        for line in history
    ]


def saved(folder):
    return sorted(int(path.name.split("-")[1]) for path in Path(folder).glob("checkpoint-*[0-9]"))


def assert_same_tensors(first, second):
    assert tensors_in(first)
    np.testing.assert_equal(tensors_in(first), tensors_in(second))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One whole run, and the same stopped amid a later epoch, where an evaluation is due."""
    folder = tmp_path_factory.mktemp("resume")
    keys = job_keys(
        folder,
        **LORA,
        lora_dropout=0.2,
        shuffle=True,
        sample_packing=True,
        global_batch_size=2,
        max_steps=STEPS,
        lr_scheduler="cosine",
        warmup_steps=2,
        save_strategy="steps",
        save_steps=5,
        eval_steps=STOP,
        merge_lora=True,
        test_datasets=[{"path": write_rows(folder / "held.jsonl", token_rows(5, seed=1))}],
    )
    trainer = easydel_like.Trainer(keys)
    whole, epoch = trainer.train(), trainer.batches.steps_per_epoch
    assert epoch < STOP and STOP % epoch
    with pytest.raises(easydel_like.TrainingInterrupted) as interrupted:
        easydel_like.train(
            keys, output_dir=str(folder / "stopped"), callbacks=[Signal("SIGTERM", STOP)]
        )
    assert interrupted.value.code == 143
    stopped = interrupted.value.result
    return SimpleNamespace(
        keys=keys, trainer=trainer, whole=whole, stopped=stopped, out=folder / "out"
    )


@pytest.fixture
def out(runs, tmp_path):
    return shutil.copytree(runs.stopped.output_dir, tmp_path / "out")


def go_on(runs, out, **changes):
    return easydel_like.train(
        runs.keys, **{"output_dir": str(out), "auto_resume_from_checkpoints": True} | changes
    )


def test_a_signal_leaves_a_checkpoint_and_no_export(runs, out):
    assert (runs.stopped.stopped_by, runs.stopped.step) == ("sigterm", STOP)
    assert Path(runs.stopped.checkpoint).name == f"checkpoint-{STOP}"
    names = {path.name for path in out.iterdir()}
    assert names == {"checkpoint-5", "checkpoint-7", "metrics.jsonl", "run.json", LEDGER}


def test_resuming_is_bit_identical_and_clears_what_a_kill_left(runs, out):
    for name in (
        "checkpoint-10.orbax-checkpoint-tmp",
        ".discarded-1f",
        "merged/.unfinished-export",
    ):
        (out / name).mkdir(parents=True)
        (out / name / "0").write_text("half")
    with open(out / "metrics.jsonl", "a") as file:
        file.write('{"step": 8, "loss": 1.0}\n{"step": 9, "lo')
    result = go_on(runs, out)
    assert_same_tensors(out, runs.out)
    assert_same_tensors(out / "merged", runs.out / "merged")
    assert untimed(read_metrics(out)) == untimed(read_metrics(runs.out))
    assert untimed(result.history) == untimed(runs.whole.history)
    assert {path.name for path in [*out.rglob(".*"), *out.glob("*tmp*")]} == {LEDGER}


@pytest.mark.slow
def test_another_mesh_continues_the_same_run(runs, out):
    result = go_on(
        runs, out, sharding_array=[2, 2, 2, 1], merge_lora=False, eval_steps=None, test_datasets=[]
    )
    np.testing.assert_allclose(figures(result.history), figures(runs.whole.history), rtol=1e-5)
    for name, tensor in tensors_in(runs.out).items():
        np.testing.assert_allclose(tensors_in(out)[name], tensor, atol=2e-5)


def test_a_damaged_newest_checkpoint_falls_back_and_is_kept_aside(runs, out, messages):
    largest = max((out / "checkpoint-7").rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    result = go_on(runs, out, save_total_limit=1)
    assert (
        "checkpoint-7 is damaged" in messages.text
        and "Falling back to checkpoint-5" in messages.text
    )
    assert_same_tensors(out, runs.out)
    assert untimed(result.history) == untimed(runs.whole.history)
    assert saved(out) == [STEPS]
    assert len(list(out.glob("set-aside-checkpoint-7-*"))) == 1


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("damage", [flip, truncate, Path.unlink])
def test_damage_to_any_file_is_noticed_or_harmless(runs, tmp_path, damage):
    source, noticed = runs.out / f"checkpoint-{STEPS}", set()
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), runs.trainer.state
    )
    for number, file in enumerate(path for path in source.rglob("*") if path.is_file()):
        copy = epath.Path(shutil.copytree(source, tmp_path / str(number)))
        damage(Path(copy, file.relative_to(source)))
        try:
            manifest = checkpoints.read_manifest(copy)
            checkpoints.read_assets(copy, manifest)
            state = checkpoints.restore(copy, manifest, abstract)
        except checkpoints.DamagedCheckpoint:
            noticed.add(file)
        else:
            jax.tree.map(np.testing.assert_array_equal, state, runs.trainer.state)
    assert {source / "checkpoint.json", source / "assets/tokenizer.json"} <= noticed
    # Which of the store's data files are live, and which superseded, depends on timing.
    assert any(file.parent.name == "d" for file in noticed)


def test_no_sound_checkpoint_is_an_error_and_loses_nothing(runs, out):
    for step in (5, 7):
        flip(out / f"checkpoint-{step}/checkpoint.json")
    with pytest.raises(UserError, match=r"checkpoint-5 is damaged.*new output_dir"):
        go_on(runs, out)
    assert saved(out) == [5, 7] and len(read_metrics(out)) == STOP


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"lora_alpha": 16}, "lora_alpha was 8.0 and is 16"),
        (
            {"seed": 1, "learning_rate": 0.1},
            "learning_rate was 0.003 and is 0.1; seed was 42 and is 1",
        ),
        ({"optimizer": "lion"}, "optimizer was 'adamw'"),
        ({"global_batch_size": 4}, "the batch was 2 rows and is 4"),
        ({"max_steps": 6}, "past this run's 6 steps"),
        ({"auto_resume_from_checkpoints": False}, "holds an earlier result"),
        ({"resume_from_checkpoint": "nowhere"}, "nowhere, which is no folder"),
    ],
)
def test_what_would_spoil_the_run_is_refused_by_name(runs, out, change, words):
    with pytest.raises(UserError, match=words):
        go_on(runs, out, **change)
    assert saved(out) == [5, 7] and len(read_metrics(out)) == STOP


def test_other_data_is_refused(runs, out, tmp_path):
    with pytest.raises(UserError, match="training tokens or masks differ"):
        go_on(
            runs, out, datasets=[{"path": write_rows(tmp_path / "other.jsonl", token_rows(seed=2))}]
        )


def rewrite_manifest(path, change):
    manifest = json.loads((path / "checkpoint.json").read_text())
    change(manifest)
    manifest["digest"] = checkpoints._digest(manifest)
    (path / "checkpoint.json").write_text(json.dumps(manifest))


def test_a_checkpoint_of_the_first_release_resumes_on_corrected_tokens(runs, out, messages):
    def age(manifest):
        manifest.update(library_version="0.1.0", data_fingerprint="as its masks were")
        del manifest["evaluation_fingerprint"]

    rewrite_manifest(out / "checkpoint-7", age)
    go_on(runs, out)
    assert "tokens or masks differ from those of" in messages.text
    assert_same_tensors(out, runs.out)


UNBEATABLE = {"value": 0.0, "step": 5, "evaluations_since": 0}


def test_other_evaluation_data_is_not_compared_with_the_old_best(runs, out, tmp_path, messages):
    rewrite_manifest(out / "checkpoint-7", lambda manifest: manifest.update(best=UNBEATABLE))
    other = [{"path": write_rows(tmp_path / "other.jsonl", token_rows(5, seed=2))}]
    same = shutil.copytree(out, tmp_path / "same")
    assert go_on(runs, same, early_stopping_patience=1).step == STOP
    assert "is forgotten" not in messages.text
    assert go_on(runs, out, early_stopping_patience=1, test_datasets=other).step == STEPS
    assert "best evaluation (step 5) is forgotten" in messages.text


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (shutil.rmtree, "of step 5, is not there"),
        (lambda path: flip(path / "checkpoint.json"), "last weights"),
    ],
)
def test_a_lost_best_checkpoint_still_ends_in_an_export(runs, out, messages, loss, words):
    rewrite_manifest(out / "checkpoint-7", lambda manifest: manifest.update(best=UNBEATABLE))
    loss(out / "checkpoint-5")
    go_on(runs, out, load_best_model_at_end=True, eval_steps=STEPS)
    assert words in messages.text and tensors_in(out)


def test_the_best_stays_the_result_after_a_stop_at_an_unlogged_step(runs, out, tmp_path):
    class Stop(Callback):
        def on_step(self, run):
            run.should_stop = run.step == 9

    rewrite_manifest(out / "checkpoint-7", lambda manifest: manifest.update(best=UNBEATABLE))
    go_on(runs, out, load_best_model_at_end=True, logging_steps=4, callbacks=[Stop()])
    easydel_like.export(out, tmp_path / "opened")
    easydel_like.export(out / "checkpoint-5", tmp_path / "best")
    assert saved(out)[-1] == 9
    assert_same_tensors(tmp_path / "opened", tmp_path / "best")


def test_neither_a_failed_sample_nor_a_file_that_appears_costs_the_result(runs, out, messages):
    with mock.patch("easydel_like.training.finishing.record_samples", side_effect=MemoryError):
        go_on(runs, out)
    assert "answers after training could not be recorded" in messages.text
    assert_same_tensors(out, runs.out)

    class Edit(Callback):
        def on_start(self, run):
            (out / "README.md").write_text("mine")

    with pytest.raises(OSError, match=r"README\.md.*The result is in"):
        go_on(runs, out, callbacks=[Edit()])
    assert (out / "README.md").read_text() == "mine"
    assert_same_tensors(next(out.glob("export-*")), runs.out)


def test_save_replaces_its_own_result_and_no_other(runs, tmp_path):
    for _ in range(2):
        runs.trainer.save(tmp_path / "own")
    blank = easydel_like.Trainer(runs.keys | {"overwrite_output_dir": True})
    for folder in (tmp_path / "own", runs.out):
        with pytest.raises(UserError, match="has not trained"):
            blank.save(folder)
    easydel_like.export(runs.out / "checkpoint-5", tmp_path / "other")
    with pytest.raises(UserError, match="holds a model already"):
        runs.trainer.save(tmp_path / "other")
    with pytest.raises(UserError, match=r"config\.json, .*model\.safetensors"):
        runs.trainer.save(write_model(tmp_path / "foreign"))
    assert_same_tensors(tmp_path / "own", runs.out)


def test_another_base_is_refused(runs, out, tmp_path):
    with pytest.raises(UserError, match="base_model's rope_theta was"):
        go_on(runs, out, base_model=str(write_model(tmp_path / "stretched", rope_theta=5e5)))

    def nudge(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 1e-3

    nudged = str(write_model(tmp_path / "nudged", edit=nudge))
    with pytest.raises(
        UserError, match=r"not the one that .*checkpoint-7 was trained on: .*up_proj"
    ):
        go_on(runs, out, base_model=nudged)
    with pytest.raises(UserError, match="not the one that"):
        easydel_like.export(out, tmp_path / "merged", merge=True, base_model=nudged)


def test_a_refusal_to_train_again_keeps_the_trained_weights(runs, tmp_path):
    with pytest.raises(UserError, match="holds an earlier result"):
        runs.trainer.train()
    runs.trainer.save(tmp_path)
    assert_same_tensors(tmp_path, runs.out)


def test_a_newer_format_is_refused(runs, out):
    path = out / "checkpoint-7/checkpoint.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match=r"has format 2.*Upgrade"):
        go_on(runs, out)


def test_overwriting_on_request_removes_the_earlier_result_and_a_time_limit_saves(runs, tmp_path):
    out = shutil.copytree(runs.out, tmp_path / "out")
    result = easydel_like.train(
        runs.keys, output_dir=str(out), overwrite_output_dir=True, training_time=1e-3
    )
    assert (result.stopped_by, saved(out), len(read_metrics(out))) == ("time_limit", [1], 1)
    assert not [
        *out.rglob("*.safetensors"),
        *out.glob("*/config.json"),
        *out.glob("adapter_config.json"),
    ]


def test_a_full_disk_during_a_save_prunes_nothing(runs, out):
    trainer = easydel_like.Trainer(runs.keys | {"output_dir": str(out), "save_total_limit": 1})
    with (
        mock.patch.object(
            array_store, "write_durably", side_effect=OSError("No space left on device")
        ),
        pytest.raises(OSError, match=r"earlier ones are intact. No space left"),
    ):
        trainer.train(resume_from_checkpoint=True)
    assert saved(out) == [5, 7] and trainer.state.step >= 10


def test_arrays_that_do_not_fit_on_the_disk_end_in_a_short_message(runs, out):
    writer = checkpoints.CheckpointWriter(epath.Path(out), limit=1)
    with (
        files_limited_to(8000),
        pytest.raises(OSError, match=r"could not be written.*too large") as caught,
    ):
        writer.save(9, runs.trainer.state, {}, {}, spared_step=None)
        writer.wait()
    writer.close()
    assert len(str(caught.value)) < 600
    assert saved(out) == [5, 7]


@pytest.mark.slow
def test_saving_by_time_and_on_request(runs, out):
    class Ask(Callback):
        def on_step(self, run):
            run.should_save, run.should_stop = run.step == 8, run.step == 10

    keys = {
        "save_steps": None,
        "save_strategy": None,
        "save_total_limit": 0,
        "merge_lora": False,
        "test_datasets": [],
    }
    assert go_on(runs, out, save_interval=3600, callbacks=[Ask()], **keys).stopped_by == "callback"
    assert saved(out) == [5, 7, 8, 10]
    go_on(runs, out, save_interval=1e-6, **keys)
    assert saved(out) == [5, 7, 8, 10, 11, 12]


def test_an_interim_checkpoint_is_replaced_by_the_next_and_displaces_none(runs, out, monkeypatch):
    seen = []

    class Look(Callback):
        def on_checkpoint(self, run, path):
            seen.append(run.step)

    monkeypatch.setattr("easydel_like.training.timeline.INTERIM_SECONDS", 0)
    go_on(runs, out, callbacks=[Look()], save_total_limit=3, merge_lora=False)
    assert seen == [8, 9, 10, 11, 12]
    assert saved(out) == [7, 10, 12]


def test_the_stored_formats_stay_as_promised(runs):
    """Released checkpoints depend on every name here, and on how hashes are computed."""
    manifest = json.loads((runs.out / "checkpoint-5/checkpoint.json").read_text())
    assert manifest.keys() == {
        "format_version",
        "library_version",
        "step",
        "total_steps",
        "rows_per_update",
        "config",
        "data_fingerprint",
        "is_interim",
        "vocab_size",
        "base_config",
        "base_location",
        "base_dtypes",
        "base_checksums",
        "best",
        "owes_evaluation",
        "arrays",
        "assets",
        "digest",
        "evaluation_fingerprint",
        "objective",
        "base_is_given",
        "base_differs_from_files",
        "export_needs_base",
        "carried_from",
        "other_checksums",
    }
    modules = [
        *(f"self_attn.{x}_proj" for x in "qkvo"),
        *(f"mlp.{x}_proj" for x in ("gate", "up", "down")),
    ]
    factors = [f"model.layers.{module}.kernel.{factor}" for module in modules for factor in "ab"]
    assert manifest["arrays"].keys() == {
        "step",
        "count",
        "count.1",
        "count.2",
        "skipped",
        "skipped_in_a_row",
        *(f"{kind}.{factor}" for kind in ("trained", "mu", "nu") for factor in factors),
    }
    assert manifest["arrays"]["step"] == {"shape": [], "dtype": "int32", "checksum": 1478832577}
    assert manifest["arrays"]["trained.model.layers.mlp.up_proj.kernel.a"]["shape"] == [2, 32, 4]
    assert manifest["base_checksums"]["model/norm/scale"] == -1929641032
    assert manifest["data_fingerprint"] == "94a39b99bbcc0a0fc96c7fe5925d1b60"
    assert manifest["best"] == {"value": None, "step": None, "evaluations_since": 0}
    run, usage = (
        json.loads((runs.out / name).read_text()) for name in ("run.json", "easydel_like.json")
    )
    assert run.keys() == {"format_version", "library_version", "header", "config"}
    of_first_release = {"format_version", "chat", "token_ids", "step", "config"}
    assert usage.keys() == of_first_release | {
        "chat_template_kwargs",
        "base_checksums",
        "reference",
        "lineage",
    }
    assert manifest["format_version"] == run["format_version"] == usage["format_version"] == 1


@pytest.mark.parametrize(
    ("optimizer", "kinds"),
    [
        ({"optimizer": "lion"}, {"mu"}),
        ({"optimizer": "sgd", "momentum": 0.9}, {"trace"}),
        ({"optimizer": "adafactor"}, {"squares"}),
    ],
)
def test_each_optimiser_names_its_moments_as_promised(tmp_path, optimizer, kinds):
    job = easydel_like.Trainer(job_keys(tmp_path, **optimizer)).job
    state = TrainStep(job, BatchShape(1, 8, 32), 3).abstract_state
    names = checkpoints.named_arrays(state)
    assert len(names) == len(jax.tree.leaves(state))
    assert {name for name in names if "model.norm.scale" in name} == {
        f"{kind}.model.norm.scale" for kind in ("trained", *kinds)
    }


@pytest.mark.parametrize("source", [f"checkpoint-{STEPS}", ""])
def test_an_adapter_is_exported_without_reading_the_base(runs, tmp_path, source):
    with mock.patch.object(
        StoredTensor, "read", autospec=True, side_effect=StoredTensor.read
    ) as read:
        easydel_like.export(runs.out / source, tmp_path / "adapter")
    assert not [
        call for call in read.call_args_list if call.args[0].file.name == "model.safetensors"
    ]
    assert_same_tensors(tmp_path / "adapter", runs.out)
    for name in (
        "adapter_config.json",
        "generation_config.json",
        "easydel_like.json",
        "tokenizer.json",
    ):
        assert (tmp_path / "adapter" / name).read_text() == (runs.out / name).read_text()
    with pytest.raises(UserError, match="holds a model already"):
        easydel_like.export(runs.out / source, tmp_path / "adapter")


def assert_merged(runs, folder):
    expected = tensors_in(runs.keys["base_model"])
    adapter = {
        name.removeprefix("base_model.model."): x for name, x in tensors_in(runs.out).items()
    }
    for name in (name for name in adapter if "lora_A" in name):
        expected[name.replace(".lora_A", "")] += (
            2 * adapter[name.replace("lora_A", "lora_B")] @ adapter[name]
        )
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, atol=1e-6), tensors_in(folder), expected
    )


@pytest.mark.parametrize("source", [f"checkpoint-{STEPS}", ""])
def test_a_merged_export_is_the_base_plus_the_update(runs, tmp_path, source):
    easydel_like.export(runs.out / source, tmp_path / "merged", merge=True)
    assert_merged(runs, tmp_path / "merged")


@pytest.mark.slow
def test_the_export_command_in_a_new_process(runs, tmp_path):
    source = f"checkpoint-{STEPS}"
    for name, *options in (["adapter"], ["merged", "--merge"]):
        done = run_command("export", runs.out / source, tmp_path / name, *options)
        assert done.returncode == 0, done.stderr
        assert all(
            line.startswith(("Exporting", "Saved the")) for line in done.stderr.splitlines()
        ), done.stderr
    assert_same_tensors(tmp_path / "adapter", runs.out)
    assert_merged(runs, tmp_path / "merged")


def test_a_run_that_has_lost_its_checkpoints_says_that_it_starts_again(runs, out, messages):
    for path in out.glob("checkpoint-*"):
        shutil.rmtree(path)
    go_on(runs, out)
    assert f"reached step {STOP}, but no host has a checkpoint" in messages.text

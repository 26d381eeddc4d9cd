import errno
import json
import math
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load

import easydel_like
from easydel_like import RunConfig, UserError
from easydel_like.hub.files import ModelFiles
from easydel_like.io.paths import as_path
from easydel_like.outputs import (
    array_store,
    checkpoint_folders,
    checkpoints,
    clearing,
    resume,
)
from easydel_like.outputs.inputs import Inputs, refuse_base_folder
from easydel_like.reporting.metrics_file import MetricsFile, read_metrics
from easydel_like.step.state import TrainState
from support import job_keys, tensors_in
from training.fake_bucket import Bucket, bucket
from training.processes import files_limited_to

MANIFEST = json.dumps({"arrays": {}})


@pytest.fixture
def remote():
    with bucket() as (folder, _):
        yield folder


def test_unusable_folders_are_refused_before_training(tmp_path):
    keys = job_keys(tmp_path)
    (tmp_path / "link").symlink_to(keys["base_model"])
    cases = {
        tmp_path / "rows.jsonl/out": "not writable",
        tmp_path / "link": "files of base_model",
        "ftp://a/b": "gs://",
    }
    for folder, words in cases.items():
        with pytest.raises(UserError, match=words):
            easydel_like.train(keys, output_dir=str(folder))


def test_room_is_needed_for_the_export_and_one_checkpoint_more_than_are_kept(tmp_path):
    keys = job_keys(tmp_path, max_steps=10, save_strategy="steps", save_steps=1, save_total_limit=2)
    model = sum(tensor.nbytes for tensor in tensors_in(keys["base_model"]).values())
    usage = SimpleNamespace(
        free=model + 3 * 3 * model - 1
    )  # a checkpoint is the weights and two moments
    with (
        mock.patch("shutil.disk_usage", return_value=usage),
        pytest.raises(UserError, match=r"and 3 checkpoint\(s\)"),
    ):
        easydel_like.train(keys)


@pytest.mark.parametrize(
    "name",
    ["config.json", "adapter_config.json", "merged/config.json", "checkpoint-3/checkpoint.json"],
)
def test_any_earlier_result_is_protected(tmp_path, remote, name):
    for folder in (epath.Path(tmp_path), remote):
        clearing.refuse_earlier_result(folder)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(MANIFEST)
        with pytest.raises(UserError, match="holds an earlier result"):
            clearing.refuse_earlier_result(folder)


def test_pruning_spares_the_best_and_the_newest(tmp_path):
    writer = checkpoints.CheckpointWriter(epath.Path(tmp_path), limit=2)
    state = TrainState(jnp.int32(0), {"w": jnp.ones(3)}, None)
    for step in (1, 2, 3, 10, 11):
        writer.save(step, state, {}, {}, spared_step=2)
    writer.close()
    assert {path.name for path in tmp_path.iterdir()} == {
        "checkpoint-2",
        "checkpoint-10",
        "checkpoint-11",
    }


def test_pruning_leaves_links_inputs_and_what_the_user_added(tmp_path, messages):
    out = tmp_path / "out"
    state = TrainState(jnp.int32(0), {"w": jnp.ones(3)}, None)
    for step in (1, 2, 3, 4):
        writer = checkpoints.CheckpointWriter(epath.Path(out), limit=0)
        writer.save(step, state, {}, {"tokenizer.json": b"{}"}, spared_step=None)
        writer.close()
    (out / "checkpoint-1").symlink_to((out / "checkpoint-1").rename(tmp_path / "archived"))
    (out / "checkpoint-2/notes.txt").write_text("mine")
    inputs = Inputs.of(RunConfig(base_model="", resume_from_checkpoint=str(out / "checkpoint-3")))
    writer = checkpoints.CheckpointWriter(epath.Path(out), 1, inputs)
    for step in (5, 6):
        writer.save(step, state, {}, {}, spared_step=None)
    writer.close()
    assert checkpoint_folders.checkpoint_steps(epath.Path(out)) == [1, 2, 3, 6]
    for reason in ("it is a link", "checkpoint-2/notes.txt", "resume_from_checkpoint reads it"):
        assert messages.text.count(reason) == 1


def test_a_mount_that_cannot_rename_folders_is_refused_before_training(tmp_path):
    keys = job_keys(tmp_path, save_strategy="end")
    unsupported = OSError(errno.ENOTSUP, "Operation not supported")
    with (
        mock.patch("os.rename", side_effect=unsupported),
        pytest.raises(UserError, match="gcsfuse"),
    ):
        easydel_like.train(keys)
    assert not list((tmp_path / "out").iterdir())


def test_a_failed_upload_of_the_metrics_is_made_good_by_the_next(remote, messages):
    file = MetricsFile(remote, [{"step": 1}])
    with mock.patch.object(Bucket, "_open", side_effect=RuntimeError("503")):
        for step in (2, 3):
            file.append({"step": step})
            file.flush()
    assert messages.text.count("could not be uploaded (503)") == 1
    file.close()
    assert read_metrics(remote) == [{"step": 1}, {"step": 2}, {"step": 3}]


def test_a_full_disk_under_the_metrics_is_explained_and_leaves_them_readable(tmp_path):
    file = MetricsFile(epath.Path(tmp_path), [{"step": 1, "loss": math.nan}])
    with files_limited_to(40), pytest.raises(OSError, match=r"metrics\.jsonl could not be written"):
        file.append({"step": 2, "loss": 0.123456789})
    assert read_metrics(tmp_path) == [{"step": 1, "loss": None}]


def test_an_address_stays_an_address(remote, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert [str(as_path(x)) for x in (remote, f"{remote}/", "~/a/../b")] == [str(remote)] * 2 + [
        "/home/someone/b"
    ]
    with pytest.raises(UserError, match="files of base_model"):
        refuse_base_folder(RunConfig(base_model=f"{remote}/"), remote)


def test_orbax_is_handed_the_address_itself(remote):
    with mock.patch.object(array_store.ocp, "AsyncCheckpointer") as orbax:
        checkpoints.CheckpointWriter(remote, 1).save(
            4, TrainState(jnp.int32(0), {}, None), {}, {}, spared_step=None
        )
    assert str(orbax().save.call_args.args[0]) == f"{remote}/checkpoint-4"


def test_in_a_bucket_only_a_manifest_makes_a_checkpoint(remote):
    for step in (1, 2, 3, 4):
        (remote / f"checkpoint-{step}/d/array").write_text("x")
        if step < 4:
            (remote / f"checkpoint-{step}/checkpoint.json").write_text(MANIFEST)
    checkpoint_folders.remove_checkpoint(remote / "checkpoint-1")
    checkpoint_folders.set_aside(remote / "checkpoint-3")
    config = RunConfig(base_model="", auto_resume_from_checkpoints=True, output_dir=str(remote))
    assert resume.candidates(config) == [remote / "checkpoint-2"]
    assert list(checkpoint_folders.numbered(remote)) == [2, 4]
    [aside] = (path for path in remote.iterdir() if path.name.startswith("set-aside-checkpoint-3"))
    assert (aside / "d/array").exists()


@pytest.mark.slow
def test_a_run_reads_from_a_bucket_and_writes_to_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = job_keys(tmp_path, max_steps=2, learning_rate=0)
    with bucket() as (folder, objects):
        for file in Path(keys["base_model"]).iterdir():
            (folder.parent / "base" / file.name).write_bytes(file.read_bytes())
        keys |= {"base_model": str(folder.parent / "base")}
        with pytest.raises(UserError, match="Checkpoints need a folder or a gs:// path"):
            easydel_like.train(keys, output_dir=str(folder), save_strategy="end")
        assert easydel_like.train(keys, output_dir=str(folder)).output_dir == str(folder)
        assert [line["step"] for line in read_metrics(folder)] == [1, 2]
        assert ModelFiles(folder).json("run.json")["config"]["max_steps"] == 2
    np.testing.assert_equal(
        load(objects["fake/run/model.safetensors"]), tensors_in(tmp_path / "base")
    )
    assert "fake/run/tokenizer.json" in objects
    assert [name for name in objects if "/." in name] == ["fake/run/.easydel-like-files.json"]
    assert {path.name for path in tmp_path.iterdir()} == {"base", "rows.jsonl"}


def test_a_cached_model_opens_offline_whichever_file_is_asked_for_first(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--model"
    for name, text in {
        "refs/main": "a" * 40,
        f"snapshots/{'a' * 40}/config.json": json.dumps({"x": 1}),
    }.items():
        (repository / name).parent.mkdir(parents=True)
        (repository / name).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    files = ModelFiles("someone/model")
    assert (files.find("easydel_like.json"), files.json("config.json")) == (None, {"x": 1})
    with pytest.raises(UserError, match="not cached"):
        ModelFiles("someone/other").find("config.json")

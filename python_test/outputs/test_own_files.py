"""A run touches only what a run wrote."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from etils import epath

import easydel_like
from easydel_like import UserError
from easydel_like.io.ledger import LEDGER
from easydel_like.outputs import exporting
from easydel_like.outputs.locking import LOCK, locked
from support import LORA, job_keys, tensors_in, write_model


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_refused(keys, words, **changes):
    keys = keys | changes
    before = contents(keys["output_dir"])
    with pytest.raises(UserError, match=words):
        easydel_like.train(keys)
    assert contents(keys["output_dir"]) == before


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    keys = job_keys(tmp_path_factory.mktemp("own"), **LORA, max_steps=1, merge_lora=True)
    easydel_like.train(keys, save_strategy="end")
    return keys


@pytest.fixture
def keys(finished, tmp_path):
    """Of a run that is to overwrite a copy of the finished one."""
    shutil.copytree(finished["output_dir"], tmp_path / "out")
    return finished | {"output_dir": str(tmp_path / "out"), "overwrite_output_dir": True}


def test_all_of_the_users_files_are_named_before_anything_changes(keys):
    names = [
        "README.md",
        "adapter_model.safetensors",
        "checkpoint-1/notes.txt",
        "merged/tokenizer.json",
        "metrics.jsonl",
        "model.safetensors",
        "run.json",
        "samples.json",
    ]
    for name in names:
        with open(Path(keys["output_dir"], name), "a") as file:
            file.write("mine\n")
    assert_refused(keys, f"since it did: {', '.join(names)}. ", sample_prompts=["a"])


def test_another_tools_checkpoint_is_neither_removed_nor_set_aside(keys):
    shutil.copytree(keys["base_model"], Path(keys["output_dir"], "checkpoint-500"))
    assert_refused(keys, "checkpoint-500")
    assert_refused(keys, "checkpoint-500", auto_resume_from_checkpoints=True)


def test_an_input_is_not_removed_though_a_run_wrote_it(keys, tmp_path):
    out = Path(keys["output_dir"])
    assert_refused(
        keys,
        r"checkpoint-1 \(tokenizer_config\)",
        tokenizer_config=str(out / "checkpoint-1/assets"),
    )
    shutil.copytree(out / "merged", tmp_path / "linked", copy_function=os.symlink)
    assert_refused(keys, r"model.safetensors \(base_model\)", base_model=str(tmp_path / "linked"))


def test_files_that_are_not_in_the_way_stay(keys):
    out = Path(keys["output_dir"])
    mine = {
        out / name: b"mine"
        for name in ("samples.json", "recipe.yaml", ".discarded-ideas", "merged/README.md")
    }
    for path, content in mine.items():
        path.write_bytes(content)
    easydel_like.train(keys, merge_lora=False)
    assert mine.items() <= contents(out).items()
    assert [path.name for path in (out / "merged").glob("[!.]*")] == ["README.md"]


def test_a_run_that_died_between_its_two_exports_can_run_again(finished, tmp_path):
    keys = finished | {"output_dir": str(tmp_path)}
    export = exporting.export

    def dying(*arguments, merge, **options):
        if merge:
            raise KeyboardInterrupt
        export(*arguments, merge=merge, **options)

    with mock.patch.object(exporting, "export", dying), pytest.raises(KeyboardInterrupt):
        easydel_like.train(keys)
    easydel_like.train(keys)
    assert tensors_in(tmp_path / "merged")
    assert_refused(keys, "holds an earlier result")


def test_a_held_folder_refuses_a_run_and_an_export(keys, finished):
    with locked(epath.Path(keys["output_dir"]), "another"):
        with pytest.raises(UserError, match="Another run"):
            easydel_like.train(keys)
        with pytest.raises(UserError, match="Another run"):
            easydel_like.export(
                finished["output_dir"], keys["output_dir"], overwrite_output_dir=True
            )


def test_the_lock_of_a_killed_process_is_free(tmp_path):
    hold = "import fcntl, sys; f = open(sys.argv[1], 'w'); fcntl.lockf(f, fcntl.LOCK_EX)"
    hold += "; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / LOCK], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(UserError, match="Another run"), locked(epath.Path(tmp_path), "second"):
            pass
        holder.kill()
    with locked(epath.Path(tmp_path), "second"):
        pass
    assert not list(tmp_path.iterdir())


def test_without_locks_a_run_warns_and_stops_once_another_has_started(keys, messages):
    class TakeOver(easydel_like.Callback):
        def on_start(self, run):
            shutil.copy(Path(keys["base_model"]).parent / "out" / LEDGER, keys["output_dir"])

    no_locks = mock.patch("fcntl.lockf", side_effect=OSError(errno.ENOLCK, "No locks available"))
    with no_locks, pytest.raises(OSError, match="Another run has started"):
        easydel_like.train(keys, save_strategy="end", callbacks=[TakeOver()])
    assert "cannot be locked" in messages.text


class Meddle(easydel_like.Callback):
    def __init__(self, action):
        self.action = action

    def on_start(self, run):
        self.action()


def test_a_full_fine_tune_exports_after_its_base_has_gone(tmp_path):
    keys = job_keys(tmp_path, max_steps=1, save_strategy="no")
    names = tensors_in(keys["base_model"]).keys()
    easydel_like.train(keys, callbacks=[Meddle(lambda: shutil.rmtree(keys["base_model"]))])
    assert tensors_in(keys["output_dir"]).keys() == names


def test_a_base_that_changed_in_the_run_is_not_merged_and_the_adapter_is_kept(tmp_path):
    def nudge(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] += 1e-3

    keys = job_keys(tmp_path, **LORA, max_steps=1, merge_lora=True, save_strategy="end")
    nudged = write_model(tmp_path / "nudged", edit=nudge)
    change = Meddle(lambda: shutil.copy(nudged / "model.safetensors", keys["base_model"]))
    trainer = easydel_like.Trainer(keys, callbacks=[change])
    with pytest.raises(OSError, match=r"not the one that this model was trained on: .*up_proj"):
        trainer.train()
    assert not list(Path(keys["output_dir"]).glob("**/merged/*.safetensors"))

    trainer.save(tmp_path / "saved")
    trained = tensors_in(keys["output_dir"])
    np.testing.assert_equal(tensors_in(tmp_path / "saved"), trained)

    with (
        mock.patch("easydel_like.assembly.weights.load", side_effect=OSError("Stale file handle")),
        pytest.raises(OSError, match="Stale"),
    ):
        trainer.train(resume_from_checkpoint=True)
    with pytest.raises(UserError, match="weights were let go"):
        trainer.save()
    np.testing.assert_equal(tensors_in(keys["output_dir"]), trained)


def test_a_failed_look_at_the_folder_does_not_cost_the_checkpoint(keys, messages):
    with mock.patch("easydel_like.outputs.run_folder.is_taken") as is_taken:
        is_taken.return_value = False
        fail = Meddle(lambda: setattr(is_taken, "side_effect", RuntimeError("503")))
        result = easydel_like.train(keys, save_strategy="end", merge_lora=False, callbacks=[fail])
    assert "could not be looked at" in messages.text
    assert Path(result.checkpoint, "checkpoint.json").exists()

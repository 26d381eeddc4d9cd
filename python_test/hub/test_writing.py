import json
import os
import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load, load_file

from easydel_like import UserError
from easydel_like.hub import shards, staging, writing
from easydel_like.hub.export_files import holds_export
from easydel_like.hub.shards import Tensors
from easydel_like.hub.tensors import list_tensors
from easydel_like.io.ledger import LEDGER
from support import tensors_in
from training.fake_bucket import bucket
from training.processes import files_limited_to

FILES = {"config.json": b"{}", "templates/tools.jinja": b"tools", "easydel_like.json": b"{}"}


def tensors(start=0):
    """Of 4,000 bytes each."""
    return {
        f"t{n}": jnp.arange(1000, dtype="float32").reshape(10, 100) + start + n for n in range(5)
    }


def write_folder(folder, items, files):
    writing.write_folder(folder, Tensors.held(items), files)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != LEDGER]
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 8000)


def flushing(add):
    return lambda self, *arguments: (add(self, *arguments), self._file.flush())


def test_shards_are_indexed_and_each_tensor_is_written_as_it_comes(
    tmp_path, small_shards, monkeypatch
):
    on_disk = []

    def watched():
        for tensor in tensors().values():
            on_disk.append(sum(map(len, contents(tmp_path).values())) // 4000)
            yield tensor

    monkeypatch.setattr(shards.ShardFile, "add", flushing(shards.ShardFile.add))
    writing.write_folder(epath.Path(tmp_path), Tensors([*tensors().items()], watched()), FILES)
    assert on_disk == [0, 1, 2, 3, 4]
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 20000}
    assert index["weight_map"] == {
        f"t{n}": f"model-0000{n // 2 + 1}-of-00003.safetensors" for n in range(5)
    }
    for name, file in index["weight_map"].items():
        np.testing.assert_array_equal(load_file(tmp_path / file)[name], tensors()[name])
        assert (tmp_path / file).stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_an_adapter_is_one_file_and_a_list_of_names_splits_a_tensor(tmp_path, small_shards):
    items = [*tensors().items(), (["a", "b"], jnp.array([[1.0], [2.0]]))]
    write_folder(epath.Path(tmp_path), items, {"adapter_config.json": b"{}"})
    assert contents(tmp_path).keys() == {"adapter_config.json", "adapter_model.safetensors"}
    assert tensors_in(tmp_path)["b"].tolist() == [2.0]


def test_a_new_export_replaces_all_of_the_old_and_nothing_else(tmp_path):
    with mock.patch.object(shards, "SHARD_BYTES", 8000):
        write_folder(
            epath.Path(tmp_path), tensors().items(), FILES | {"chat_template.jinja": b"old"}
        )
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / staging.STAGING).mkdir()
    (tmp_path / staging.STAGING / "7").write_text("left by a kill")
    write_folder(epath.Path(tmp_path), tensors(9).items(), FILES)
    assert contents(tmp_path).keys() == {*FILES, "model.safetensors", "notes.txt"}


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "templates/tools.jinja", "vocab.json"]
)
def test_a_file_that_the_user_edited_or_added_is_refused_by_name(tmp_path, name):
    write_folder(epath.Path(tmp_path), tensors().items(), FILES)
    edited = contents(tmp_path).get(name, b"{}")[:-1] + b"!"  # of the same size
    (tmp_path / name).write_bytes(edited)
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"since it did: {name}. "):
        write_folder(epath.Path(tmp_path), tensors(9).items(), FILES)
    assert contents(tmp_path) == before


def test_a_tokenizer_that_the_script_saved_itself_is_left_in_place(tmp_path, messages):
    (tmp_path / "tokenizer.json").write_text("same")
    (tmp_path / "tokenizer_config.json").write_text("theirs")
    files = FILES | {"tokenizer.json": b"same", "tokenizer_config.json": b"ours"}
    write_folder(epath.Path(tmp_path), tensors().items(), files)
    assert holds_export(tmp_path) and (tmp_path / "tokenizer_config.json").read_text() == "theirs"
    assert "tokenizer_config.json is yours" in messages.text


def test_after_a_kill_at_any_change_the_export_can_be_written_again(tmp_path, small_shards):
    kills = []

    def copying(change):
        def watched(*arguments, **keywords):
            kills.append(shutil.copytree(tmp_path / "out", tmp_path / str(len(kills))))
            return change(*arguments, **keywords)

        return watched

    write_folder(epath.Path(tmp_path / "out"), tensors().items(), FILES)
    with mock.patch.multiple(
        os, **{name: copying(getattr(os, name)) for name in ("replace", "remove", "unlink")}
    ):
        write_folder(epath.Path(tmp_path / "out"), tensors(9).items(), FILES)
    assert len(kills) > 10
    for folder in kills:
        write_folder(epath.Path(folder), tensors(9).items(), FILES)
        assert contents(folder) == contents(tmp_path / "out")


def test_a_full_disk_leaves_the_earlier_export_as_it_was(tmp_path):
    write_folder(epath.Path(tmp_path), tensors().items(), FILES)
    before = contents(tmp_path)
    with (
        files_limited_to(10000),
        pytest.raises(OSError, match=r"The export to .* failed .*too large"),
    ):
        write_folder(epath.Path(tmp_path), tensors(9).items(), FILES)
    assert contents(tmp_path) == before


def test_at_no_moment_does_a_mixture_look_whole(tmp_path, small_shards):
    folder, moments = epath.Path(tmp_path), []

    def look():
        visible = {
            name: content
            for name, content in contents(tmp_path).items()
            if not name.startswith(".")
        }
        moments.append(visible if holds_export(folder) else None)

    def watched(change):
        return lambda *arguments, **keywords: (change(*arguments, **keywords), look())[0]

    write_folder(folder, tensors().items(), FILES)
    old = contents(tmp_path)
    with mock.patch.multiple(
        os, **{name: watched(getattr(os, name)) for name in ("replace", "remove", "unlink")}
    ):
        write_folder(folder, tensors(9).items(), FILES)
    assert moments.count(None) > 5 and all(
        moment in (old, None, contents(tmp_path)) for moment in moments
    )


def test_a_bucket_gets_the_same_files_as_a_folder(tmp_path, small_shards):
    write_folder(epath.Path(tmp_path), tensors().items(), FILES)
    with bucket() as (folder, objects):
        write_folder(folder, tensors(9).items(), {"adapter_config.json": b"{}"})
        assert load(objects["fake/run/adapter_model.safetensors"]).keys() == tensors().keys()
        write_folder(folder, tensors().items(), FILES)
    del objects[f"fake/run/{LEDGER}"]
    assert {
        name.removeprefix("fake/run/"): content for name, content in objects.items()
    } == contents(tmp_path)
    assert list(objects)[-1] == "fake/run/config.json"


def test_a_failed_read_of_a_copied_tensor_is_a_failed_export(tmp_path):
    tower = Tensors([("tower", np.ones(3))], [mock.Mock(side_effect=RuntimeError("503"))])
    with pytest.raises(OSError, match=r"failed \(503\)"):
        writing.write_folder(
            epath.Path(tmp_path), Tensors.held(tensors().items()).followed_by(tower), FILES
        )
    assert contents(tmp_path) == {}


def test_tensors_of_odd_sizes_are_aligned_and_read_back_by_safetensors(tmp_path):
    values = {
        "flag": np.array([True, False, True]),
        "scalar": np.float16(2.5),
        "wide": np.arange(3, dtype="float32"),
        "empty": np.zeros((0, 4), "int8"),
        "even": np.arange(8, dtype="float64").reshape(2, 4).T,
    }
    held = Tensors([*values.items()], map(np.asarray, values.values()))
    writing.write_folder(epath.Path(tmp_path), held, FILES)
    np.testing.assert_equal(tensors_in(tmp_path), values)
    for tensor in list_tensors([tmp_path / "model.safetensors"]).values():
        assert tensor.start % tensor.raw_dtype.itemsize == 0


@pytest.mark.parametrize(("gigabytes", "files"), [(4, 1), (141, 29), (1342, 68)])
def test_a_large_model_has_shards_of_the_usual_size_and_under_100(gigabytes, files):
    numbers = shards.shard_numbers([10**9] * gigabytes)
    assert len(set(numbers)) == files and numbers == sorted(numbers)

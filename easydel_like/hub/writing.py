"""Writes a folder of tensors and small files so that a half-written one never looks whole."""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from safetensors import SafetensorError
from safetensors.numpy import save_file

from easydel_like.hub import peft
from easydel_like.hub.files import CONFIGS, entries, is_remote
from easydel_like.hub.tensors import INDEX, WEIGHTS

SHARD_BYTES = 2**28
STAGING = ".unfinished-export"
# What makes an export the model that was trained, beyond what its standard files say.
USAGE = "easydel_like.json"
WEIGHT_FILES = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Left by an earlier export, these would change how the new one loads.
COMPANIONS = (
    "chat_template.jinja", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "recipe.yaml",
)  # fmt: skip


def as_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False, default=str) + "\n").encode()


def holds_export(folder: epath.Path) -> bool:
    """Loaders start from the config, so it is the first file to go and the last to come."""
    return any((folder / name).exists() for name in CONFIGS)


def write_durably(path: epath.Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    _sync(path)


def write_atomically(path: epath.Path, content: bytes) -> None:
    if is_remote(path):  # an object appears whole or not at all
        path.write_bytes(content)
        return
    unfinished = path.parent / f".{path.name}.unfinished"
    write_durably(unfinished, content)
    unfinished.replace(path)


def _sync(path: epath.Path) -> None:
    """A preempted machine loses what is only in its page cache."""
    if not is_remote(path):
        with open(path, "r+b") as file:
            os.fsync(file.fileno())


def to_host(array: jax.Array) -> np.ndarray:
    """Every host must call this together."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def write_folder(folder: epath.Path, tensors: Iterable[tuple[Any, jax.Array]], files: Mapping[str, bytes]) -> None:
    """Every host calls this and joins each gather; the first one writes.

    A tensor's name may be a list, which names the entries of its first axis.
    """
    staging, failure = _Staging(folder, is_adapter=peft.CONFIG in files), None

    def attempt(action: Callable[..., None], *arguments: Any) -> None:
        nonlocal failure
        if jax.process_index() == 0 and failure is None:
            try:
                action(*arguments)
            except (OSError, SafetensorError) as error:
                failure = str(error)

    try:
        attempt(staging.begin)
        for names, array in tensors:
            if failure and jax.process_count() == 1:  # other hosts would be left waiting in a gather
                break
            attempt(staging.make_room, array.nbytes)
            attempt(staging.add, names, to_host(array))
            del array
        attempt(staging.publish, files)
    finally:
        if jax.process_index() == 0:
            staging.discard()
    if multihost_utils.broadcast_one_to_all(np.int32(failure is not None)) if jax.process_count() > 1 else failure:
        raise OSError(
            f"The export to {folder} failed ({failure or 'see the log of host 0'}). Checkpoints are intact; "
            "`easydel-like export` writes one to another folder."
        )


class _Staging:
    """An export in the making, in a hidden folder inside its destination. It holds one shard in memory."""

    def __init__(self, folder: epath.Path, *, is_adapter: bool) -> None:
        self._folder, self._path, self._is_adapter = folder, folder / STAGING, is_adapter
        self._shards: list[list[str]] = []
        self._held: dict[str, np.ndarray] = {}
        self._total_bytes = 0

    def begin(self) -> None:
        self.discard()
        self._path.mkdir(parents=True, exist_ok=True)

    def discard(self) -> None:
        if self._path.is_dir():
            self._path.rmtree()

    def make_room(self, size: int) -> None:
        held = sum(tensor.nbytes for tensor in self._held.values())
        if held and held + size > SHARD_BYTES and not self._is_adapter:  # PEFT reads a single file
            self._flush()

    def add(self, names: str | list[str], value: np.ndarray) -> None:
        value = np.ascontiguousarray(value)
        self._total_bytes += value.nbytes
        self._held.update(zip(names, value, strict=True) if isinstance(names, list) else {names: value})

    def _flush(self) -> None:
        _save(self._held, self._path / str(len(self._shards)))
        self._shards.append(list(self._held))
        self._held = {}

    def publish(self, files: Mapping[str, bytes]) -> None:
        """An earlier export goes only when all of the new one is on the disk."""
        self._flush()
        count, files = len(self._shards), dict(files)
        names = [peft.WEIGHTS if self._is_adapter else WEIGHTS]
        if count > 1:
            names = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
            weight_map = {key: name for name, keys in zip(names, self._shards, strict=True) for key in keys}
            files[INDEX] = as_json({"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map})
        for name in sorted(files, key=lambda name: name in CONFIGS):
            write_durably(self._path / str(len(names)), files[name])
            names.append(name)
        replaces = holds_export(self._folder) or (self._folder / USAGE).exists()
        clear_export(self._folder, also=COMPANIONS if replaces else ())
        for number, name in enumerate(names):
            if "/" in name:  # a bucket cannot move a file to a folder that holds nothing yet
                write_durably(self._folder / name, files[name])
            else:
                (self._path / str(number)).replace(self._folder / name)


def _save(tensors: dict[str, np.ndarray], path: epath.Path) -> None:
    if is_remote(path):
        with tempfile.TemporaryDirectory() as scratch:
            _save(tensors, epath.Path(scratch, path.name))
            epath.Path(scratch, path.name).copy(path)
        return
    save_file(tensors, os.fspath(path), metadata={"format": "pt"})
    os.chmod(path, os.stat(path.parent).st_mode & 0o666)  # safetensors makes it private
    _sync(path)


def clear_export(folder: epath.Path, also: Iterable[str] = ()) -> None:
    names = {*CONFIGS, *also}
    earlier = [path for path in entries(folder) if path.name in names or WEIGHT_FILES.fullmatch(path.name)]
    for path in sorted(earlier, key=lambda path: path.name not in CONFIGS):
        path.unlink()

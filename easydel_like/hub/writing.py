"""Writes a folder of tensors and small files so that a half-written one never looks whole."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from safetensors import SafetensorError
from safetensors.numpy import save_file

from easydel_like.hub import peft
from easydel_like.hub.tensors import INDEX, WEIGHTS

SHARD_BYTES = 2**28
STAGING = ".unfinished-export"
# Loaders start from one of these, so it is moved into place last.
MARKERS = ("config.json", peft.CONFIG)
WEIGHT_FILES = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def as_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False, default=str) + "\n").encode()


def is_remote(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def holds_export(folder: epath.Path) -> bool:
    return any((folder / name).exists() for name in MARKERS)


def write_atomically(path: epath.Path, content: bytes) -> None:
    if is_remote(path):  # an object appears whole or not at all
        path.write_bytes(content)
        return
    unfinished = path.parent / f".{path.name}.unfinished"
    unfinished.write_bytes(content)
    unfinished.replace(path)


def to_host(array: jax.Array) -> np.ndarray:
    """Every host must call this together."""
    return np.asarray(array if array.is_fully_addressable else multihost_utils.process_allgather(array, tiled=True))


def write_folder(folder: epath.Path, tensors: Iterable[tuple[Any, jax.Array]], files: Mapping[str, bytes]) -> None:
    """Every host calls this and joins each gather; the first one writes.

    A tensor's name may be a list, which names the entries of its first axis.
    """
    if jax.process_index() == 0:
        staging = folder / STAGING
        staging.rmtree(missing_ok=True)
        staging.mkdir(parents=True)
        try:
            _write_tensors(staging, tensors, is_adapter=peft.CONFIG in files)
            for name, content in files.items():
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).write_bytes(content)
            _publish(staging, folder, list(files))
        finally:
            staging.rmtree(missing_ok=True)
    else:
        for _, array in tensors:
            to_host(array)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("export")


def _write_tensors(folder: epath.Path, tensors: Iterable[tuple[Any, jax.Array]], *, is_adapter: bool) -> None:
    shards: list[list[str]] = []
    held: dict[str, np.ndarray] = {}
    total = held_bytes = 0

    def flush() -> None:
        _save(held, folder / str(len(shards)))
        shards.append(list(held))
        held.clear()

    for names, array in tensors:
        if held and not is_adapter and held_bytes + array.nbytes > SHARD_BYTES:  # PEFT reads a single file
            flush()
            held_bytes = 0
        total, held_bytes = total + array.nbytes, held_bytes + array.nbytes
        value = np.ascontiguousarray(to_host(array))
        held.update(zip(names, value, strict=True) if isinstance(names, list) else {names: value})
        del value, array
    flush()
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for number, name in enumerate(names if len(shards) > 1 else [peft.WEIGHTS if is_adapter else WEIGHTS]):
        (folder / str(number)).replace(folder / name)
    if len(shards) > 1:
        weight_map = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        (folder / INDEX).write_bytes(as_json({"metadata": {"total_size": total}, "weight_map": weight_map}))


def _save(tensors: dict[str, np.ndarray], path: epath.Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        local = os.path.join(scratch, path.name) if is_remote(path) else os.fspath(path)
        try:
            save_file(tensors, local, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"Cannot write to {path.parent}: {error}") from None
        if is_remote(path):
            epath.Path(local).copy(path)
        else:
            os.chmod(local, os.stat(path.parent).st_mode & 0o666)  # safetensors makes it private


def clear_export(folder: epath.Path) -> None:
    paths = folder.iterdir() if folder.is_dir() else ()
    earlier = [path for path in paths if path.name in MARKERS or WEIGHT_FILES.fullmatch(path.name)]
    for path in sorted(earlier, key=lambda path: path.name not in MARKERS):
        path.unlink()


def _publish(staging: epath.Path, folder: epath.Path, files: list[str]) -> None:
    clear_export(folder)
    weights = [path.name for path in staging.iterdir() if WEIGHT_FILES.fullmatch(path.name)]
    for name in [*weights, *sorted(files, key=lambda name: name in MARKERS)]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(folder / name)

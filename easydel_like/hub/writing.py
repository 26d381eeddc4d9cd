"""Writes a folder of tensors and small files so that a half-written one never looks whole."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from safetensors import SafetensorError
from safetensors.numpy import save_file

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.hub import peft
from easydel_like.hub.export_files import Replacement, plan_replacement, remove_export
from easydel_like.hub.files import CONFIGS
from easydel_like.hub.tensors import INDEX, WEIGHTS
from easydel_like.io.durable import as_json, sync, write_durably
from easydel_like.io.ledger import Fingerprint, Ledger, files_in_the_way
from easydel_like.io.paths import is_remote
from easydel_like.runtime.hosts import to_host

SHARD_BYTES = 2**28
STAGING = ".unfinished-export"


def write_folder(folder: epath.Path, tensors: Iterable[tuple[Any, jax.Array]], files: Mapping[str, bytes]) -> None:
    """Every host calls this and joins each gather; the first one writes.

    A tensor's name may be a list, which names the entries of its first axis. Of the files in
    the folder, only those of an earlier export of ours are replaced.
    """
    staging = _Staging(folder, is_adapter=peft.CONFIG in files)
    failure = None
    is_refusal = False

    def attempt(action: Callable[..., None], *arguments: Any) -> None:
        nonlocal failure, is_refusal
        if jax.process_index() == 0 and failure is None:
            try:
                action(*arguments)
            except (OSError, SafetensorError, UserError) as error:
                failure = str(error)
                is_refusal = isinstance(error, UserError)

    try:
        attempt(staging.begin, files)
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
    outcome = np.array([failure is not None, is_refusal], np.int32)
    if jax.process_count() > 1:
        outcome = multihost_utils.broadcast_one_to_all(outcome)
    has_failed, was_refused = outcome
    if was_refused:
        raise UserError(failure or f"The export to {folder} was refused; see the log of host 0.")
    if has_failed:
        raise OSError(
            f"The export to {folder} failed ({failure or 'see the log of host 0'}). Checkpoints are intact; "
            "`easydel-like export` writes one to another folder."
        )


class _Staging:
    """An export in the making, in a hidden folder inside its destination. It holds one shard in memory."""

    def __init__(self, folder: epath.Path, *, is_adapter: bool) -> None:
        self._folder, self._path, self._is_adapter = folder, folder / STAGING, is_adapter
        self._shards: list[list[str]] = []
        self._fingerprints: list[Fingerprint] = []  # of the staged files, by number
        self._held: dict[str, np.ndarray] = {}
        self._total_bytes = 0

    def _replacement(self, files: Mapping[str, bytes]) -> Replacement:
        replacement = plan_replacement(self._folder, files)
        if replacement.in_the_way:
            raise files_in_the_way(self._folder, replacement.in_the_way)
        return replacement

    def begin(self, files: Mapping[str, bytes]) -> None:
        self._replacement(files)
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
        self._fingerprints.append(_save(self._held, self._path / str(len(self._shards))))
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
        replacement = self._replacement(files)
        written = files.keys() - replacement.kept
        for name in sorted(written, key=lambda name: (name in CONFIGS, name)):
            write_durably(self._path / str(len(names)), files[name])
            self._fingerprints.append(Fingerprint.of(files[name]))
            names.append(name)
        remove_export(self._folder, replacement.removed)
        self._record(names, replacement.kept)
        for number, name in enumerate(names):
            if "/" in name and is_remote(self._folder):  # a move needs its folder to exist
                write_durably(self._folder / name, files[name])
            else:
                (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                (self._path / str(number)).replace(self._folder / name)
        for name in sorted(replacement.kept & files.keys()):
            path = self._folder / name
            if not Fingerprint.of(files[name]).matches(path):
                log.warning("%s is yours, and is left in place of the export's.", path)

    def _record(self, names: list[str], kept: set[str]) -> None:
        """Enters the staged files in the ledger. A kept file stays whose it was."""
        ledger = Ledger.read(self._folder)
        earlier = {name: entry for name, entry in (ledger.export or {}).items() if name in kept}
        ledger.export = earlier | dict(zip(names, self._fingerprints, strict=True))
        ledger.write()


def _save(tensors: dict[str, np.ndarray], path: epath.Path) -> Fingerprint:
    if is_remote(path):
        with tempfile.TemporaryDirectory() as scratch:
            fingerprint = _save(tensors, epath.Path(scratch, path.name))
            epath.Path(scratch, path.name).copy(path)
        return fingerprint
    save_file(tensors, os.fspath(path), metadata={"format": "pt"})
    os.chmod(path, os.stat(path.parent).st_mode & 0o666)  # safetensors makes it private
    sync(path)
    return Fingerprint.of_file(path)

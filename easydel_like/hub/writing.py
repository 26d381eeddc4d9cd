"""Writes a folder of tensors and small files so that a half-written one never looks whole."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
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


# One name, or a name for each entry of the array's first axis.
TensorNames = str | list[str]
# An array on the host is needed only on the first.
NamedTensor = tuple[TensorNames, jax.Array | np.ndarray]


def write_folder(
    folder: epath.Path,
    tensors: Iterable[NamedTensor],
    files: Mapping[str, bytes],
    copied: Iterable[tuple[str, np.ndarray]] = (),
) -> None:
    """Writes an export. Every host calls this and joins each gather, and the first one writes.

    Args:
      folder: Where to write. Of its files, only those of an earlier export of ours are replaced.
      tensors: The arrays with their names. Only a shard's worth is on the host at a time.
      files: The small files by name.
      copied: More arrays, which only the first host reads, since they need no gather.
    """
    staging = _Staging(folder, is_adapter=peft.CONFIG in files)
    writer = _FirstHost()
    try:
        writer.attempt(staging.begin, files)
        for names, array in tensors:
            # With other hosts, stopping would leave them waiting in a gather.
            if writer.failure and jax.process_count() == 1:
                break
            writer.attempt(staging.make_room, array.nbytes)
            value = array if isinstance(array, np.ndarray) else to_host(array)
            writer.attempt(staging.add, names, value)
            del array, value
        writer.attempt(staging.add_all, copied)
        writer.attempt(staging.publish, files)
    finally:
        if jax.process_index() == 0:
            try:
                staging.discard()
            except Exception as error:  # raising would leave the other hosts waiting
                log.warning("%s could not be removed: %s", folder / STAGING, repr(error))
    writer.raise_any_failure(folder)


class _Failure(NamedTuple):
    message: str
    is_refusal: bool


class _FirstHost:
    """Acts on the first host alone, and holds a failure back until all hosts can raise it."""

    def __init__(self) -> None:
        self.failure: _Failure | None = None

    def attempt(self, action: Callable[..., None], *arguments: object) -> None:
        if jax.process_index() == 0 and self.failure is None:
            try:
                action(*arguments)
            except Exception as error:  # safetensors and a bucket's client raise their own kinds
                self.failure = _Failure(str(error), is_refusal=isinstance(error, UserError))

    def raise_any_failure(self, folder: epath.Path) -> None:
        """Raises on every host if the first has failed. Every host must call this together."""
        message, is_refusal = self.failure or _Failure("", is_refusal=False)
        outcome = np.array([self.failure is not None, is_refusal], np.int32)
        if jax.process_count() > 1:
            outcome = multihost_utils.broadcast_one_to_all(outcome)
        has_failed, was_refused = outcome
        if was_refused:
            raise UserError(
                message or f"The export to {folder} was refused; see the log of host 0."
            )
        if has_failed:
            raise OSError(
                f"The export to {folder} failed ({message or 'see the log of host 0'}). "
                "Checkpoints are intact; `easydel-like export` writes one to another folder."
            )


class _Staging:
    """An export in the making, in a hidden folder inside its destination.

    Files are staged under numbers, since a shard's name holds the count of all shards.
    """

    def __init__(self, folder: epath.Path, *, is_adapter: bool) -> None:
        self._folder = folder
        self._path = folder / STAGING
        self._is_adapter = is_adapter
        self._shards: list[list[str]] = []  # the names of the tensors in each
        self._fingerprints: list[Fingerprint] = []  # of the staged files, by number
        self._held: dict[str, np.ndarray] = {}  # the next shard
        self._total_bytes = 0

    def _replacement(self, files: Mapping[str, bytes]) -> Replacement:
        replacement = plan_replacement(self._folder, files)
        if replacement.in_the_way:
            raise files_in_the_way(self._folder, replacement.in_the_way)
        return replacement

    def begin(self, files: Mapping[str, bytes]) -> None:
        """Makes an empty staging folder, unless a file of the user's is in the way."""
        self._replacement(files)
        self.discard()
        self._path.mkdir(parents=True, exist_ok=True)

    def discard(self) -> None:
        if self._path.is_dir():
            self._path.rmtree()

    def make_room(self, size: int) -> None:
        """Writes out the shard in memory if `size` more bytes would overfill it."""
        if self._is_adapter:  # PEFT reads a single file
            return
        held = sum(tensor.nbytes for tensor in self._held.values())
        if held and held + size > SHARD_BYTES:
            self._flush()

    def add(self, names: TensorNames, value: np.ndarray) -> None:
        value = np.asarray(value, order="C")  # unlike ascontiguousarray, it keeps a scalar's shape
        self._total_bytes += value.nbytes
        if isinstance(names, list):
            self._held.update(zip(names, value, strict=True))
        else:
            self._held[names] = value

    def add_all(self, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
        for name, value in tensors:
            self.make_room(value.nbytes)
            self.add(name, value)

    def _flush(self) -> None:
        self._fingerprints.append(_save(self._held, self._path / str(len(self._shards))))
        self._shards.append(list(self._held))
        self._held = {}

    def _shard_names(self) -> list[str]:
        count = len(self._shards)
        if count == 1:
            return [peft.WEIGHTS if self._is_adapter else WEIGHTS]
        return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]

    def _index(self) -> bytes:
        shards = zip(self._shard_names(), self._shards, strict=True)
        weight_map = {key: name for name, keys in shards for key in keys}
        return as_json({"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map})

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Moves the export into place. An earlier one goes only when all of this is on the disk."""
        self._flush()
        names = self._shard_names()
        if len(names) > 1:
            files = {**files, INDEX: self._index()}
        replacement = self._replacement(files)
        written = files.keys() - replacement.kept
        # The config comes last, since it is the sign of a whole export.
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

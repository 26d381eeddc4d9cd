"""Writes a folder of tensors and small files so that a half-written one never looks whole."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np
from etils import epath

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.hub import peft
from easydel_like.hub.shards import Outline, ShardFile, TensorNames, Tensors, shard_numbers
from easydel_like.hub.staging import Staging
from easydel_like.hub.tensors import INDEX, WEIGHTS
from easydel_like.io.durable import as_json
from easydel_like.io.ledger import Fingerprint
from easydel_like.runtime.background import on_first_host, when_all_are_done
from easydel_like.runtime.hosts import from_all_hosts, to_one_host


def write_folder(
    folder: epath.Path, tensors: Tensors, files: Mapping[str, bytes], *, is_shared: bool = False
) -> None:
    """Writes an export. Every host must call this together.

    Args:
      folder: Where to write. Of its files, only those of an earlier export of ours are replaced.
      tensors: What goes into the safetensors files.
      files: The small files by name.
      is_shared: Whether all hosts see the folder, and so take turns to write a shard.
    """
    is_adapter = peft.CONFIG in files
    outlines = [_outlines(names, array) for names, array in tensors.shapes]
    sizes = [sum(outline.nbytes for outline in each) for each in outlines]
    numbers = [0] * len(sizes) if is_adapter else shard_numbers(sizes)  # PEFT reads a single file
    shards: list[list[Outline]] = [[] for _ in range(max(numbers, default=0) + 1)]
    for number, each in zip(numbers, outlines, strict=True):
        shards[number] += each
    shard_names = _shard_names(len(shards), is_adapter)
    if len(shards) > 1:
        files = {**files, INDEX: _index(shard_names, shards)}

    staging = Staging(folder)
    hosts = min(jax.process_count(), len(shards)) if is_shared else 1
    try:
        on_first_host(partial(_explained, folder, staging.begin, files))
        with _Writer(folder, staging.path, shards, hosts) as writer:
            # Strict, so that the values come to their end, where they may still be refused.
            pending = zip(numbers, tensors.shapes, tensors.values, strict=True)
            for number, (names, _), value in pending:
                writer.add(number, names, value)
                del value
            staged = dict(zip(shard_names, writer.finish(), strict=True))
        on_first_host(partial(_explained, folder, staging.publish, staged, files))
    finally:
        if jax.process_index() == 0:
            try:
                staging.discard()
            except Exception as error:  # raising would leave the other hosts waiting
                log.warning("%s could not be removed: %s", staging.path, repr(error))


class _Writer(contextlib.AbstractContextManager["_Writer"]):
    """Writes the shards, each on one of `hosts` hosts. Every host calls each method together.

    Several hosts write in the background, while the next ones' shards are computed.
    """

    def __init__(
        self, folder: epath.Path, path: epath.Path, shards: list[list[Outline]], hosts: int
    ) -> None:
        self._folder = folder
        self._path = path
        self._shards = shards
        self._hosts = hosts
        self._number = -1  # of the latest shard
        self._file: ShardFile | None = None
        self._fingerprints: dict[int, Fingerprint] = {}
        self._thread = ThreadPoolExecutor(1)
        self._idle = self._latest = self._thread.submit(lambda: None)

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)
        if self._file:
            with contextlib.suppress(Exception):  # the failure that left it open is being raised
                self._file.close()

    @property
    def _is_own(self) -> bool:
        return self._number % self._hosts == jax.process_index()

    def add(self, number: int, names: TensorNames, value: Any) -> None:
        while self._number < number:
            self._start_shard()
        if isinstance(value, jax.Array):
            value = to_one_host(value, number % self._hosts)
        self._submit(self._add, names, value)

    def finish(self) -> list[Fingerprint]:
        """Returns each shard's fingerprint, once all are whole."""
        if self._number < 0:
            self._start_shard()
        self._submit(self._close, self._number)
        when_all_are_done(self._latest)
        found = itertools.chain(*from_all_hosts(list(self._fingerprints.items())))
        return [Fingerprint(*fingerprint) for _, fingerprint in sorted(found)]

    def _start_shard(self) -> None:
        if self._number >= 0:
            self._submit(self._close, self._number)
        self._number += 1
        # A host finishes its last shard first, so that it never holds more than one.
        when_all_are_done(self._latest if self._is_own else self._idle)
        self._submit(self._open, self._number)

    def _submit(self, action: Callable[..., None], *arguments: object) -> None:
        if not self._is_own:
            return
        after = partial(_after, self._latest, self._folder, action, *arguments)
        self._latest = self._thread.submit(after)
        if self._hosts == 1:  # nobody else could write meanwhile
            concurrent.futures.wait([self._latest])
        if jax.process_count() == 1:
            self._latest.result()

    def _open(self, number: int) -> None:
        self._file = ShardFile(self._path / str(number), self._shards[number])

    def _add(self, names: TensorNames, value: Any) -> None:
        assert self._file is not None
        array = value() if callable(value) else value
        parts = {names: array} if isinstance(names, str) else dict(zip(names, array, strict=True))
        for name, part in parts.items():
            self._file.add(name, part)

    def _close(self, number: int) -> None:
        assert self._file is not None
        self._fingerprints[number] = self._file.finish()
        self._file = None


def _after(earlier: Future[None], *explained: Any) -> None:
    earlier.result()
    _explained(*explained)


def _explained(folder: epath.Path, action: Callable[..., None], *arguments: object) -> None:
    try:
        action(*arguments)
    except UserError:
        raise
    except Exception as error:  # a bucket's client raises its own kinds
        raise OSError(
            f"The export to {folder} failed ({error}). Checkpoints are intact; `easydel-like "
            "export` writes one to another folder."
        ) from None


def _outlines(names: TensorNames, array: Any) -> list[Outline]:
    dtype = np.dtype(array.dtype)
    if isinstance(names, str):
        return [Outline(names, tuple(array.shape), dtype)]
    return [Outline(name, tuple(array.shape[1:]), dtype) for name in names]


def _shard_names(count: int, is_adapter: bool) -> list[str]:
    if count == 1:
        return [peft.WEIGHTS if is_adapter else WEIGHTS]
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def _index(names: list[str], shards: list[list[Outline]]) -> bytes:
    pairs = zip(names, shards, strict=True)
    weight_map = {outline.name: name for name, shard in pairs for outline in shard}
    total = sum(outline.nbytes for shard in shards for outline in shard)
    return as_json({"metadata": {"total_size": total}, "weight_map": weight_map})

"""Writes and reads sharded arrays where each host has only its own disk.

A host's part is a safetensors file of the blocks that its devices hold. A block's key is its
array's name and its corner, as in `mu.lm_head.kernel@0,4096`. Any host may read any part, so the
hosts may be numbered otherwise, or form another mesh, after a restart.
"""

import math
import operator
import os
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from easydel_like.hub.shards import Outline, ShardFile
from easydel_like.hub.tensors import StoredTensor, list_tensors
from easydel_like.io.durable import write_durably
from easydel_like.outputs.checkpoint_folders import DISCARDED, PARTS
from easydel_like.runtime.background import in_background, when_all_are_done
from easydel_like.runtime.hosts import from_all_hosts, gather_bytes, to_host
from easydel_like.step.state import is_on_host

WHOLE_BYTES = 2**30  # a state no larger is whole in every part, so that any one disk is enough


class Block(NamedTuple):
    """A box within an array."""

    corner: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def at(cls, index: tuple[slice, ...], shape: tuple[int, ...]) -> "Block":
        spans = [range(size)[each] for each, size in zip(index, shape, strict=True)]
        return cls(tuple(span.start for span in spans), tuple(map(len, spans)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def _ends(self) -> Iterator[int]:
        return map(operator.add, self.corner, self.shape)

    def overlap(self, other: "Block") -> "Block":
        starts = tuple(map(max, self.corner, other.corner))
        ends = map(min, self._ends, other._ends)
        return Block(starts, tuple(max(end - x, 0) for x, end in zip(starts, ends, strict=True)))

    def within(self, outer: "Block") -> tuple[slice, ...]:
        """Returns its place in a block that holds it."""
        axes = zip(self.corner, outer.corner, self.shape, strict=True)
        return tuple(slice(own - first, own - first + size) for own, first, size in axes)


def total_bytes(arrays: Mapping[str, jax.Array]) -> int:
    return sum(array.size * array.dtype.itemsize for array in arrays.values())


def part_bytes(arrays: Mapping[str, jax.Array]) -> int:
    """Returns the size of this host's part."""
    if _is_kept_whole(arrays):
        return total_bytes(arrays)
    return sum(block.size * x.dtype.itemsize for x in arrays.values() for block in _own_blocks(x))


def _is_kept_whole(arrays: Mapping[str, jax.Array]) -> bool:
    return total_bytes(arrays) <= WHOLE_BYTES and not any(map(is_on_host, arrays.values()))


def _own_blocks(array: jax.Array) -> set[Block]:
    indices = array.sharding.addressable_devices_indices_map(array.shape).values()
    return {Block.at(index or (), array.shape) for index in indices}


class PartWriter:
    """Writes this host's part of one folder at a time, in the background."""

    def __init__(self) -> None:
        self._writing: Future[None] | None = None

    def start(
        self, path: epath.Path, arrays: Mapping[str, jax.Array], files: Mapping[str, bytes]
    ) -> None:
        """Returns once the arrays are on the host. Every host must call this together."""
        is_whole = _is_kept_whole(arrays)
        blocks = {}
        for name, array in arrays.items():
            for corner, values in _host_copies(array, is_whole):
                blocks[f"{name}@{','.join(map(str, corner))}"] = values
        self._writing = in_background(partial(_write, path, blocks, files))

    def raise_failure(self) -> None:
        """Does nothing, since all hosts must learn of a failure at once, as they do in `wait`."""

    def wait(self) -> None:
        """Waits until every host's part is whole. Every host must call this together."""
        writing, self._writing = self._writing, None
        if writing:
            when_all_are_done(writing)

    def close(self) -> None:
        self.wait()


def _host_copies(array: jax.Array, is_whole: bool) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Yields corners with values. They are copies, since the next step reuses the array."""
    if is_whole:
        yield (0,) * array.ndim, np.array(to_host(array))
        return
    shards = {Block.at(x.index, array.shape): x.data for x in array.addressable_shards}
    for block, data in shards.items():
        yield block.corner, np.array(data)


def _write(path: epath.Path, blocks: dict[str, np.ndarray], files: Mapping[str, bytes]) -> None:
    unfinished = path.parent / f"{DISCARDED}{uuid.uuid4().hex}"
    unfinished.mkdir(parents=True)
    try:
        outlines = [Outline(key, values.shape, values.dtype) for key, values in blocks.items()]
        part = ShardFile(unfinished / PARTS.replace("*", str(jax.process_index())), outlines)
        for outline in outlines:
            part.add(outline.name, blocks.pop(outline.name))
        part.finish()
        for name, content in files.items():
            write_durably(unfinished / name, content)
        os.rename(unfinished, path)
    finally:
        unfinished.rmtree(missing_ok=True)


class MissingPart(ValueError):
    """No host has some block of an array."""


def read_parts(path: epath.Path, wanted: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Reads the arrays that `wanted` names, into its shardings. All hosts call it together."""
    own = _blocks_in(path)
    listed = from_all_hosts({name: list(own[name]) for name in wanted})
    holders: dict[str, dict[Block, list[int]]] = {name: defaultdict(list) for name in wanted}
    for host, arrays in enumerate(listed):
        for name, blocks in arrays.items():
            for corner, shape in blocks:
                holders[name][Block(tuple(corner), tuple(shape))].append(host)
    for name, array in wanted.items():
        if sum(block.size for block in holders[name]) != array.size:
            without = [str(host) for host, arrays in enumerate(listed) if not arrays[name]]
            hint = f"; host(s) {', '.join(without)} have no part" if without else ""
            raise MissingPart(f"the parts on the hosts' disks hold only some of {name}{hint}")
    return {name: _assembled(array, own[name], holders[name]) for name, array in wanted.items()}


def _blocks_in(path: epath.Path) -> dict[str, dict[Block, StoredTensor]]:
    """Returns the blocks in this host's folder, by array. A damaged part counts as absent."""
    blocks: dict[str, dict[Block, StoredTensor]] = defaultdict(dict)
    for file in sorted(Path(path).glob(PARTS)):
        try:
            tensors = list_tensors([file])
        except (ValueError, OSError):
            continue
        for key, tensor in tensors.items():
            name, _, corner = key.rpartition("@")
            blocks[name][Block(tuple(int(x) for x in corner.split(",") if x), tensor.shape)] = (
                tensor
            )
    return blocks


def _assembled(
    array: jax.Array, own: Mapping[Block, StoredTensor], holders: Mapping[Block, list[int]]
) -> jax.Array:
    needed = [x for x in holders if any(x.overlap(each).size for each in _own_blocks(array))]
    received = _exchanged([x for x in needed if x not in own], own, holders, array.dtype)

    def shard(index: tuple[slice, ...] | None) -> np.ndarray:
        target = Block.at(index or (), array.shape)
        values = np.empty(target.shape, array.dtype)
        for block in needed:
            if (common := block.overlap(target)).size:
                place = common.within(block)
                part = own[block].read_raw(place) if block in own else received[block][place]
                values[common.within(target)] = part
        return values

    return jax.make_array_from_callback(array.shape, array.sharding, shard)


def _exchanged(
    lacking: list[Block],
    own: Mapping[Block, StoredTensor],
    holders: Mapping[Block, list[int]],
    dtype: np.dtype,
) -> dict[Block, np.ndarray]:
    """Sends the blocks that other hosts lack, and returns those that this one does."""
    blocks = list(holders)
    asked = sorted(set().union(*from_all_hosts([blocks.index(block) for block in lacking])))
    if not asked:
        return {}
    by_sender = defaultdict(list)
    for number in asked:
        by_sender[holders[blocks[number]][0]].append(blocks[number])
    sent = [own[x].read_raw().reshape(-1).view(np.uint8) for x in by_sender[jax.process_index()]]
    senders = sorted({holders[block][0] for block in lacking})
    content = gather_bytes(np.concatenate([np.empty(0, np.uint8), *sent]), senders).view(dtype)
    coming = [block for sender in senders for block in by_sender[sender]]
    parts = np.split(content, np.cumsum([block.size for block in coming], dtype=int))
    return {block: part.reshape(block.shape) for block, part in zip(coming, parts, strict=False)}

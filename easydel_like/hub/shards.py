"""Plans which file each tensor of an export goes in, and writes such a file as its tensors come."""

import itertools
import json
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from easydel_like.hub.tensors import DTYPES, LENGTH_BYTES
from easydel_like.io.durable import sync
from easydel_like.io.ledger import Fingerprint, Fingerprinter
from easydel_like.runtime.hosts import to_host

SHARD_BYTES = 5 * 10**9
SHARDS_AIMED_FOR = 64  # of a very large model, since the hub asks for under 100 files a commit
ALIGNMENT = 8
WRITE_BYTES = 2**25
DTYPE_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}

# One name, or a name for each entry of the array's first axis.
TensorNames = str | list[str]
NamedTensor = tuple[TensorNames, jax.Array]


class Tensors(NamedTuple):
    """An export's tensors. Their shapes are known first, so that a file can start with its header.

    Attributes:
      shapes: The names of each of `values`, with anything that has its shape and dtype.
      values: Gives the arrays in order. One may be a function that reads it, on one host alone.
    """

    shapes: Sequence[tuple[TensorNames, Any]]
    values: Iterable[jax.Array | np.ndarray | Callable[[], np.ndarray]]

    @classmethod
    def held(cls, tensors: Iterable[NamedTensor]) -> "Tensors":
        """Brings all the tensors to the host at once. Every host must call this together."""
        arrays = [(names, to_host(array)) for names, array in tensors]
        return cls(arrays, [array for _, array in arrays])

    def followed_by(self, others: "Tensors") -> "Tensors":
        return Tensors([*self.shapes, *others.shapes], itertools.chain(self.values, others.values))


class Outline(NamedTuple):
    """A tensor that is yet to be computed."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def shard_bytes(total: int) -> int:
    """Returns the size of the shards of a model that has `total` bytes."""
    return max(SHARD_BYTES, total // SHARDS_AIMED_FOR)


def shard_numbers(sizes: Sequence[int]) -> list[int]:
    """Returns the shard of each of several sizes. Neighbours stay together."""
    limit = shard_bytes(sum(sizes))
    numbers = []
    number = filled = 0
    for size in sizes:
        if filled and filled + size > limit:
            number += 1
            filled = 0
        filled += size
        numbers.append(number)
    return numbers


class ShardFile:
    """A safetensors file in a folder or a bucket. It holds no tensor longer than it must."""

    def __init__(self, path: epath.Path, outlines: Iterable[Outline]) -> None:
        self._path = path
        self._awaited = deque(sorted(outlines, key=_alignment_rank))
        self._early: dict[str, np.ndarray] = {}
        self._fingerprinter = Fingerprinter()
        self._file = path.open("wb")
        self._write(_header(self._awaited))

    def add(self, name: str, value: np.ndarray) -> None:
        self._early[name] = value
        while self._awaited and self._awaited[0].name in self._early:
            outline = self._awaited.popleft()
            value = self._early.pop(outline.name)
            if (value.shape, value.dtype) != (outline.shape, outline.dtype):
                raise ValueError(f"{outline} came as {value.dtype}{list(value.shape)}")
            self._write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)

    def finish(self) -> Fingerprint:
        """Closes the file, which must be whole, and flushes it to the disk."""
        self.close()
        if self._awaited:
            raise ValueError(f"{self._awaited[0].name} never came")
        sync(self._path)
        return self._fingerprinter.result()

    def close(self) -> None:
        self._file.close()

    def _write(self, content: bytes | memoryview) -> None:
        self._fingerprinter.add(content)
        for start in range(0, len(content), WRITE_BYTES):  # a bucket's client wants a copy
            self._file.write(bytes(content[start : start + WRITE_BYTES]))


def _alignment_rank(outline: Outline) -> int:
    """Tensors of odd sizes come last and widest first, so that every tensor is aligned."""
    return -outline.dtype.itemsize if outline.nbytes % ALIGNMENT else -ALIGNMENT


def _header(outlines: Iterable[Outline]) -> bytes:
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for outline in outlines:
        offsets = [start, start + outline.nbytes]
        dtype = DTYPE_NAMES[outline.dtype]
        fields[outline.name] = {"dtype": dtype, "shape": outline.shape, "data_offsets": offsets}
        start += outline.nbytes
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text

"""Two more ways in which checkpoints store a tensor: cut into parts, and as 64-bit integers."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from easydel_core import hashing
from easydel_core.errors import UserError
from easydel_like.models.weight_mapping import (
    PendingTensor,
    Tensor,
    WeightMapping,
    prefixes_of,
    whole_index,
)


@dataclasses.dataclass(frozen=True)
class InParts(WeightMapping):
    """One of the model's tensors, which a checkpoint may cut along its first axis.

    Args:
        whole: How the model's name for it ends.
        parts: What replaces that ending in each part's name, in order. The last may be absent.
        sizes: The rows of each part of a checkpoint, by the start of its name. An export has them.
    """

    whole: str
    parts: tuple[str, ...]
    sizes: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)

    def as_in(self, tensors: Mapping[str, Tensor]) -> Self:
        sizes = {
            prefix: [tensors[name].shape[0] for name in self._present(tensors, prefix)]
            for prefix in prefixes_of(tensors, self.parts[0])
        }
        return dataclasses.replace(self, sizes=sizes)

    def _present(self, tensors: Mapping[str, Tensor], prefix: str) -> list[str]:
        return list(itertools.takewhile(tensors.__contains__, (prefix + x for x in self.parts)))

    def from_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        result = dict(tensors)
        for prefix in prefixes_of(tensors, self.parts[0]):
            parts = [result.pop(name) for name in self._present(tensors, prefix)]
            if prefix + self.whole in result or len({part.shape[1:] for part in parts}) > 1:
                raise UserError(
                    f"The checkpoint's parts of {prefix + self.whole} do not make one tensor. "
                    "Download or copy it again."
                )
            result[prefix + self.whole] = _Concatenated(parts)
        return result

    def to_checkpoint(self, tensors: Mapping[str, PendingTensor]) -> dict[str, PendingTensor]:
        result = dict(tensors)
        for prefix, sizes in self.sizes.items():
            cutter = _Cutter(result.pop(prefix + self.whole))
            starts = itertools.accumulate(sizes, initial=0)
            for part, start, size in zip(self.parts, starts, sizes, strict=False):
                result[prefix + part] = partial(cutter.rows, start, size)
        return result


@dataclasses.dataclass(frozen=True)
class _Concatenated:
    parts: list[Tensor]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(part.shape[0] for part in self.parts), *self.parts[0].shape[1:])

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(jnp.result_type(*{part.dtype for part in self.parts}))

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Reads only the parts that hold the rows."""
        rows, *within = whole_index(index, self.shape)
        start, stop, _ = rows.indices(self.shape[0])
        pieces = []
        for part in self.parts:
            if stop > 0 and start < part.shape[0]:
                pieces.append(part.read((slice(max(start, 0), stop), *within)))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return np.concatenate(pieces, dtype=self.dtype)


class _Cutter:
    """Computes a tensor for its first part, and lets it go after its last."""

    def __init__(self, compute: PendingTensor) -> None:
        self._compute = compute
        self._whole: jax.Array | None = None

    def rows(self, start: int, size: int) -> jax.Array:
        whole = self._compute() if self._whole is None else self._whole
        self._whole = whole if start + size < len(whole) else None
        return take_rows(whole, np.arange(start, start + size, dtype=np.int32))


@jax.jit
def take_rows(table: jax.Array, rows: jax.Array) -> jax.Array:
    """Takes rows by a lookup, which moves only them, where a slice might gather a sharded table."""
    # The devices' results are added up, which as floats would turn -0.0 into 0.0.
    bits = lax.bitcast_convert_type(table, f"uint{8 * table.dtype.itemsize}")
    return lax.bitcast_convert_type(bits.at[rows].get(mode="promise_in_bounds"), table.dtype)


@dataclasses.dataclass(frozen=True)
class AsIntegers(WeightMapping):
    """Buffers of 64-bit integers, which the model holds as the digits of `easydel_core.hashing`.

    Args:
        endings: How their names end.
    """

    endings: tuple[str, ...]

    def from_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {x: _Digits(x, t) if x.endswith(self.endings) else t for x, t in tensors.items()}

    def to_checkpoint(self, tensors: Mapping[str, PendingTensor]) -> dict[str, PendingTensor]:
        return {
            name: partial(_as_integers, compute) if name.endswith(self.endings) else compute
            for name, compute in tensors.items()
        }


@dataclasses.dataclass(frozen=True)
class _Digits:
    name: str
    stored: Any
    dtype = np.dtype(np.float32)

    def __post_init__(self) -> None:
        if not np.issubdtype(self.stored.raw_dtype, np.integer):
            raise UserError(
                f"{self.name} is stored as {self.stored.raw_dtype}, so a cast has spoilt it. "
                "Use the original checkpoint, in which it holds integers."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape, hashing.DIGITS)

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return hashing.to_digits(self.stored.read_raw())[index]


def _as_integers(compute: PendingTensor) -> Any:
    digits = compute()
    if isinstance(digits, jax.core.Tracer):  # an export first asks for the shapes alone
        return np.zeros(digits.shape[:-1], np.int64)
    return hashing.from_digits(np.asarray(digits))

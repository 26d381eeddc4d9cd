"""How a family's checkpoints differ from the tensors that its layers declare, in both directions.

On the model's side, a name with `*` in place of an expert's number stands for all of a layer's
experts, with their axis first.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np

from easydel_core.errors import UserError

PendingTensor = Callable[[], jax.Array]  # computes a tensor when it is its turn to be written


class Tensor(Protocol):
    """A tensor that is read in slices, since each host needs only its own devices' shards."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype:
        """The dtype that an export keeps. A quantised tensor may be read in a wider one."""

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        """Returns the part that `index` selects: a slice for each axis, or none for all of it."""


class WeightMapping(Protocol):
    """Converts between a checkpoint's tensors and the model's. Nothing is read until it is used.

    A family lists its mappings in `PretrainedConfig.weight_mappings`. Loading applies them in
    order, and exporting in reverse.

    Example:
        >>> class WithoutDraftHead(WeightMapping):
        ...     def from_checkpoint(self, tensors):
        ...         return {name: x for name, x in tensors.items() if not name.startswith("mtp.")}
    """

    def as_in(self, tensors: Mapping[str, Tensor]) -> "WeightMapping":
        """Returns the mapping that reads this checkpoint, and exports in the same way."""
        return self

    def from_checkpoint(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns all tensors by name, with those that it knows replaced by the model's.

        A tensor has a `shape`, a `dtype` and `read(index)`, which takes a slice for each axis.
        """
        return tensors

    def to_checkpoint(self, tensors: Mapping[str, PendingTensor]) -> Mapping[str, PendingTensor]:
        """Does the reverse, for an export. Each value is a function that returns the array."""
        return tensors


@dataclasses.dataclass(frozen=True)
class Fused(WeightMapping):
    """A stored tensor that holds several of the model's, of equal size.

    Args:
        stored: How the stored tensor's name ends.
        parts: What replaces that ending in each part's name.
        axis: The axis of a part along which they are joined.
        interleaved: Whether their entries alternate along it, and do not follow each other.
        transposed: Whether the joined tensor is stored with its last two axes swapped.
        exported: Whether an export is fused too. A checkpoint may be fused or not.
        usual_shape: The last two sizes, if checkpoints with any others are taken to be transposed.

    Example:
        >>> gate_and_up = Fused(
        ...     "experts.gate_up_proj",
        ...     ("experts.*.gate_proj.weight", "experts.*.up_proj.weight"),
        ...     axis=1,
        ... )
    """

    stored: str
    parts: tuple[str, ...]
    _: dataclasses.KW_ONLY
    axis: int = 0
    interleaved: bool = False
    transposed: bool = False
    exported: bool = True
    usual_shape: tuple[int, int] | None = None

    def as_in(self, tensors: Mapping[str, Tensor]) -> "Fused":
        shapes = [tensors[x + self.stored].shape[-2:] for x in prefixes_of(tensors, self.stored)]
        is_turned = self.usual_shape is not None and self.usual_shape not in shapes
        transposed = self.transposed or is_turned
        return dataclasses.replace(self, transposed=transposed, exported=bool(shapes))

    def from_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        result = dict(tensors)
        for prefix in prefixes_of(tensors, self.stored):
            name = prefix + self.stored
            whole = result.pop(name)
            if self.transposed:
                whole = _Transposed(whole)
            count = len(self.parts)
            if len(whole.shape) <= self.axis or whole.shape[self.axis] % count:
                raise UserError(
                    f"{name} is {tensors[name].shape}, which does not divide into {count} parts. "
                    "Check that the checkpoint and its config belong together."
                )
            entries = range(whole.shape[self.axis])
            size = len(entries) // count
            for number, part in enumerate(self.parts):
                if prefix + part in result:
                    raise UserError(f"The checkpoint has {name} and {prefix + part}. Remove one.")
                own = (
                    entries[number::count] if self.interleaved else entries[number * size :][:size]
                )
                result[prefix + part] = _Part(whole, self.axis, own)
        return result

    def to_checkpoint(self, tensors: Mapping[str, PendingTensor]) -> dict[str, PendingTensor]:
        result = dict(tensors)
        if self.exported:
            for prefix in prefixes_of(tensors, self.parts[0]):
                parts = [result.pop(prefix + part) for part in self.parts]
                result[prefix + self.stored] = partial(self._joined, parts)
        return result

    def _joined(self, pending: Sequence[PendingTensor]) -> jax.Array:
        parts = [compute() for compute in pending]
        axis = self.axis % parts[0].ndim
        shape = parts[0].shape
        whole = jnp.stack(parts, axis + 1 if self.interleaved else axis)
        whole = whole.reshape(*shape[:axis], -1, *shape[axis + 1 :])
        return whole.mT if self.transposed else whole


def fused_experts(renames: Mapping[str, str], *, exported: bool) -> tuple[Fused, Fused]:
    """Returns the mappings for experts that are fused as transformers 5 holds them."""

    def apart(module: str) -> str:
        return f"experts.*.{renames.get(module, module)}.weight"

    inward = (apart("gate_proj"), apart("up_proj"))
    return (
        Fused("experts.gate_up_proj", inward, axis=1, exported=exported),
        Fused("experts.down_proj", (apart("down_proj"),), axis=1, exported=exported),
    )


def prefixes_of(tensors: Mapping[str, object], ending: str) -> list[str]:
    """Returns what comes before `ending` in each name that has it as its last whole parts."""
    return [name.removesuffix(ending) for name in tensors if f".{name}".endswith(f".{ending}")]


def whole_index(index: tuple[slice, ...], shape: tuple[int, ...]) -> list[slice]:
    """Returns `index` with a slice for every axis."""
    return [*index, *[slice(None)] * (len(shape) - len(index))]


@dataclasses.dataclass(frozen=True)
class _Part:
    """Evenly spaced entries along one axis of a tensor."""

    whole: Tensor
    axis: int
    entries: range

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.whole.shape)
        shape[self.axis] = len(self.entries)
        return tuple(shape)

    @property
    def dtype(self) -> np.dtype:
        return self.whole.dtype

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        slices = whole_index(index, self.shape)
        entries = self.entries[slices[self.axis]]
        slices[self.axis] = slice(entries[0], entries[-1] + 1)  # a file is read without strides
        strides = whole_index((), self.shape)
        strides[self.axis] = slice(None, None, entries.step)
        return self.whole.read(tuple(slices))[tuple(strides)]


@dataclasses.dataclass(frozen=True)
class _Transposed:
    """A tensor with its last two axes swapped."""

    stored: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape
        return (*shape[:-2], *reversed(shape[-2:]))

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        *leading, rows, columns = whole_index(index, self.shape)
        return self.stored.read((*leading, columns, rows)).swapaxes(-1, -2)

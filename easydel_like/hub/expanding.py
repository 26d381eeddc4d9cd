"""Expands the tensors of a quantised release, a slice at a time as they are read."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from easydel_core.errors import UserError
from easydel_like.hub.tensors import FLOATS, StoredTensor
from easydel_like.models.released import REMEDY, ReleaseFormat
from easydel_like.models.weight_mapping import Tensor, whole_index

MXFP4_GROUP = 32  # values that share a scale
MXFP4_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
MXFP4_VALUES = np.concatenate([MXFP4_MAGNITUDES, -MXFP4_MAGNITUDES])
# The two values in each byte, with the low four bits first.
MXFP4_PAIRS = np.stack([np.tile(MXFP4_VALUES, 16), np.repeat(MXFP4_VALUES, 16)], axis=-1)
EXPONENT_BIAS = 127
# What follows a weight's name in that of its scales. Despite `inv`, both multiply.
FP8_SCALES = ("_scale_inv", "_scale")
# These serve kernels that also quantise activations, which stay floats here.
ACTIVATION_SCALES = ("activation_scale", ".input_scale")


def expanded(stored: Mapping[str, StoredTensor], form: ReleaseFormat | None) -> dict[str, Tensor]:
    """Returns the tensors that the unquantised checkpoint would have. Nothing is read yet."""
    if form is None:
        return dict(stored)
    if form.method == "mxfp4":
        return _from_mxfp4(stored)
    return _from_fp8(stored, form.block)


def _plain_dtype(stored: Mapping[str, StoredTensor]) -> np.dtype:
    """Returns the dtype of the largest tensor that is not quantised, such as the embeddings."""
    plain = [tensor for tensor in stored.values() if tensor.stored_dtype in FLOATS]
    return max(plain, key=lambda x: math.prod(x.shape)).dtype if plain else np.dtype(np.float32)


def _from_mxfp4(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = dict(stored)
    dtype = _plain_dtype(stored)
    for name in [key.removesuffix("_blocks") for key in stored if key.endswith("_blocks")]:
        blocks = stored[f"{name}_blocks"]
        scales = stored.get(f"{name}_scales")
        if (
            scales is None
            or len(scales.shape) < 2
            or blocks.shape != (*scales.shape, MXFP4_GROUP // 2)
            or {blocks.stored_dtype, scales.stored_dtype} != {"U8"}
        ):
            raise UserError(
                f"{name}_blocks in {blocks.file} is not MXFP4, which has 16 bytes for each byte "
                f"of {name}_scales. Check that the download is complete."
            )
        del tensors[blocks.key], tensors[scales.key]
        tensors[name] = _Mxfp4(blocks, scales, dtype)
    return tensors


def _from_fp8(stored: Mapping[str, StoredTensor], block: tuple[int, ...]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {
        name: tensor for name, tensor in stored.items() if not name.endswith(ACTIVATION_SCALES)
    }
    dtype = _plain_dtype(stored)
    for name, codes in stored.items():
        if codes.stored_dtype != "F8_E4M3":
            continue
        scales = next((stored[name + end] for end in FP8_SCALES if name + end in stored), None)
        if scales is None or len(codes.shape) < 2:
            raise UserError(f"{name} in {codes.file} is FP8, and has no {name}_scale_inv. {REMEDY}")
        del tensors[scales.key]
        tensors[name] = _Fp8(codes, scales, _block_of(codes, scales, block), dtype)
    return tensors


def _block_of(codes: StoredTensor, scales: StoredTensor, block: tuple[int, ...]) -> tuple[int, ...]:
    """Returns how many entries share a scale, along each axis."""
    if math.prod(scales.shape) == 1:
        return codes.shape
    experts = codes.shape[:-2]
    if scales.shape in (experts, (*experts, 1, 1)):
        block = codes.shape[-2:]
    elif not block or scales.shape != (*experts, *_block_counts(codes.shape[-2:], block)):
        raise UserError(
            f"{scales.key} in {scales.file} is {scales.shape}, which does not fit a weight of "
            f"{codes.shape} and the weight_block_size {list(block) or None}. {REMEDY}"
        )
    return (1,) * len(experts) + block


def _block_counts(shape: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    """The last block along an axis may be short."""
    return tuple(math.ceil(size / step) for size, step in zip(shape, block, strict=True))


def _as_factors(scales: np.ndarray) -> np.ndarray:
    """Returns scales as floats. A byte is the exponent of a power of two."""
    if scales.dtype == np.uint8:
        return np.ldexp(np.float32(1), scales.astype(np.int32) - EXPONENT_BIAS)
    return scales.astype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Mxfp4:
    """[..., inputs, outputs], stored as [..., outputs, inputs / 32] groups of 4-bit floats."""

    blocks: StoredTensor
    scales: StoredTensor
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, outputs, groups = self.scales.shape
        return (*experts, groups * MXFP4_GROUP, outputs)

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        *experts, inputs, outputs = whole_index(index, self.shape)
        start, stop, _ = inputs.indices(self.shape[-2])
        groups = slice(start // MXFP4_GROUP, math.ceil(stop / MXFP4_GROUP))
        stored_at = (*experts, outputs, groups)
        pairs = MXFP4_PAIRS[self.blocks.read_raw(stored_at)]
        pairs *= _as_factors(self.scales.read_raw(stored_at))[..., None, None]
        values = pairs.reshape(*pairs.shape[:-3], -1)[..., start % MXFP4_GROUP :]
        return values[..., : stop - start].astype(self.dtype, copy=False).swapaxes(-1, -2)


@dataclasses.dataclass(frozen=True)
class _Fp8:
    """8-bit floats, times a scale for each block. It is read in float32, to be rounded once."""

    codes: StoredTensor
    scales: StoredTensor
    block: tuple[int, ...]
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        factors = _as_factors(self.scales.read_raw()).reshape(_block_counts(self.shape, self.block))
        for axis, wanted in enumerate(whole_index(index, self.shape)):
            if factors.shape[axis] > 1:
                blocks = np.arange(self.shape[axis])[wanted] // self.block[axis]
                factors = factors.take(blocks, axis)
        values = self.codes.read_raw(index).astype(np.float32)
        values *= factors
        return values

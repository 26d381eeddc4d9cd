"""Block-quantised frozen weights.

Each block of inputs to one output shares a scale. An 8-bit code is linear. A 4-bit code c in
[-8, 7] stands for `c * (1 + CURVATURE * |c|)`. That is dense near zero like NF4, but decoded by
arithmetic, since a TPU has no cheap table lookup. Zero is exact in both.
"""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from easydel_core.errors import UserError

BLOCK = 64
CURVATURE = 0.07
# Where a block's largest value may land on the 4-bit grid. The least squared error decides.
LARGEST_CODES = (-8.0, -8.3, -7.7, -7.4, 7.0, 7.3, 6.7)
# Older TPU compilers would write the scales out at the matrix's size in float32, unless the
# blocks are kept as blocks.
FUSES_INTO_MATMUL = jax.__version_info__ >= (0, 12, 1)

Matrix = Float[Array, "*stack inputs outputs"]


@struct.dataclass
class QuantizedWeight:
    """A frozen matrix in 4 or 8 bits. `quantize` makes one, and `linear` applies it.

    Args:
        codes: An int4 or int8 for each entry.
        scales: A float32 for each block of inputs to each output.

    Example:
        >>> quantize(jnp.ones((128, 8)), bits=8).scales.shape
        (2, 8)
    """

    codes: Int[Array, "*stack inputs outputs"]
    scales: Float[Array, "*stack blocks outputs"]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix that it stands for."""
        return self.codes.shape

    def materialize(self, dtype: DTypeLike = jnp.float32) -> Matrix:
        """Returns the matrix that the codes stand for."""
        *stack, blocks, outputs = self.scales.shape
        codes = self.codes.reshape(*stack, blocks, -1, outputs)
        if not FUSES_INTO_MATMUL:
            codes = jax.lax.optimization_barrier(codes)
        codes = codes.astype(jnp.float32)
        values = _decode(codes) if self.codes.dtype == jnp.int4 else codes
        return (values * self.scales[..., None, :]).astype(dtype).reshape(self.shape)


def quantize(weight: Matrix, bits: int) -> QuantizedWeight:
    """Quantises a matrix in blocks of 64 inputs, or fewer where 64 does not divide them.

    Args:
        weight: The matrix, or a stack of them.
        bits: 4 or 8.

    Returns:
        The codes and their scales.

    Example:
        >>> quantize(jnp.eye(64), bits=4).materialize().shape
        (64, 64)
    """
    if bits not in (4, 8):
        raise UserError(f"Weights can be held in 4 or 8 bits, not {bits}.")
    *stack, inputs, outputs = weight.shape
    blocks = weight.astype(jnp.float32).reshape(*stack, -1, math.gcd(inputs, BLOCK), outputs)
    if bits == 8:
        scales = jnp.abs(blocks).max(-2, keepdims=True) / 127
        codes = jnp.round(_ratio(blocks, scales)).astype(jnp.int8)
    else:
        scales = _best_scales(blocks)
        codes = _encode(_ratio(blocks, scales)).astype(jnp.int4)
    return QuantizedWeight(codes.reshape(weight.shape), scales[..., 0, :])


def _ratio(x: jax.Array, y: jax.Array) -> jax.Array:
    return x / jnp.where(y == 0, 1, y)


def _decode(codes: jax.Array) -> jax.Array:
    return codes * (1 + CURVATURE * jnp.abs(codes))


def _encode(values: jax.Array) -> jax.Array:
    size = (jnp.sqrt(1 + 4 * CURVATURE * jnp.abs(values)) - 1) / (2 * CURVATURE)
    return jnp.clip(jnp.round(jnp.sign(values) * size), -8, 7)


def _best_scales(blocks: jax.Array) -> jax.Array:
    low = blocks.min(-2, keepdims=True)
    high = blocks.max(-2, keepdims=True)
    largest = jnp.where(-low > high, low, high)

    def attempt(code: jax.Array) -> tuple[jax.Array, jax.Array]:
        scales = largest / _decode(code)
        error = scales * _decode(_encode(_ratio(blocks, scales))) - blocks
        return scales, jnp.square(error).sum(-2, keepdims=True)

    scales, errors = jax.lax.map(attempt, jnp.array(LARGEST_CODES))
    return jnp.take_along_axis(scales, errors.argmin(0)[None], axis=0)[0]

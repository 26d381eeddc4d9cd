"""Matmuls with a frozen matrix in 8-bit integers, which most TPUs run at twice bfloat16's rate.

The matrix has one scale for each output. The other operand is rounded as it comes, with one scale
for each token: the input going forward, and the result's gradient going backward.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from easydel_core.quantization import Matrix, QuantizedWeight

LARGEST_CODE = 127


@struct.dataclass
class Int8Weight(QuantizedWeight):
    """A quantised matrix with one block of inputs, whose scales can therefore follow the matmul."""

    @classmethod
    def of(cls, weight: Matrix) -> Self:
        return cls(*_rounded(weight, axis=-2))


@jax.custom_vjp
def int8_matmul(
    x: Float[Array, "*tokens inputs"], weight: Int8Weight
) -> Float[Array, "*tokens outputs"]:
    """Computes `x @ weight`. The gradient treats the rounding of `x` as if it were not there."""
    return (_product(x, weight.codes) * weight.scales[0]).astype(x.dtype)


def _gradient(
    weight: Int8Weight, d_y: Float[Array, "*tokens outputs"]
) -> tuple[Float[Array, "*tokens inputs"], None]:
    return _product(d_y * weight.scales[0], weight.codes.T).astype(d_y.dtype), None


int8_matmul.defvjp(lambda x, weight: (int8_matmul(x, weight), weight), _gradient)


def _product(
    x: Float[Array, "*tokens inner"], codes: Int[Array, "inner outer"]
) -> Float[Array, "*tokens outer"]:
    own_codes, scales = _rounded(x, axis=-1)
    return jnp.matmul(own_codes, codes, preferred_element_type=jnp.int32) * scales


def _rounded(x: Float[Array, "*shape"], axis: int) -> tuple[Int[Array, "*shape"], Array]:
    """Returns int8 codes, and float32 scales that are shared along `axis`."""
    scales = jnp.abs(x).max(axis, keepdims=True).astype(jnp.float32) / LARGEST_CODE
    inverse = 1 / jnp.where(scales == 0, 1, scales)
    return jnp.round(x * inverse).astype(jnp.int8), scales

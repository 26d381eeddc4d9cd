"""Stochastic rounding, which keeps updates that are smaller than a weight's last bit.

Rounding to the nearest bfloat16 undoes every change of less than about 0.3% of a weight. Rounding
up or down by chance, in proportion to the distance, keeps each change on average.
"""

import zlib

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from easydel_core.noise import fold


def round_stochastically(
    x: Float[Array, "*shape"], dtype: DTypeLike, seed: ArrayLike
) -> Float[Array, "*shape"]:
    """Casts to a narrower float without bias. A value that the dtype can hold stays as it is.

    Each draw is a hash of the int32 `seed` and the element's index, so it is the same on any mesh.
    """
    if jnp.finfo(dtype).nmant >= jnp.finfo(jnp.float32).nmant or x.dtype == dtype:
        return x.astype(dtype)
    draws = jnp.asarray(seed, jnp.int32)
    for axis in range(x.ndim):
        draws = fold(draws, lax.broadcasted_iota(jnp.int32, x.shape, axis))
    dropped = 2 ** (jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant) - 1
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    rounded = lax.bitcast_convert_type((bits + (draws & dropped)) & ~dropped, jnp.float32)
    return jnp.where(jnp.isfinite(x), rounded, x).astype(dtype)


def seed_of(name: str) -> int:
    """Returns a seed for the tensor of this name, so that it is always rounded alike."""
    return zlib.crc32(name.encode()) >> 1

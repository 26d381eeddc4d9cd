"""A checksum of an array's values, computed in its shards and the same on every mesh."""

import jax
import jax.numpy as jnp
from jax import lax

from easydel_core.noise import fold


def checksum(x: jax.Array) -> jax.Array:
    """An int32. Floats count as float32, so widening them changes nothing."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) if is_float else x.astype(jnp.int32)
    place = jnp.zeros(x.shape, jnp.int32)
    for axis, size in enumerate(x.shape):
        place = place * size + lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return fold(bits, place).sum(dtype=jnp.int32)

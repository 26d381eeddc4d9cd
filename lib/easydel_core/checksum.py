"""A checksum of an array's values, computed in its shards and the same on every mesh."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32, Shaped

from easydel_core.noise import fold


def checksum(x: Shaped[Array, "..."]) -> Int32[Array, ""]:
    """Sums a hash of each element's bits and flat index.

    Floats count as float32, so widening them changes nothing.
    """
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)
    else:
        bits = x.astype(jnp.int32)
    flat_index = jnp.zeros(x.shape, jnp.int32)
    for axis, size in enumerate(x.shape):
        flat_index = flat_index * size + lax.broadcasted_iota(jnp.int32, x.shape, axis)
    return fold(bits, flat_index).sum(dtype=jnp.int32)

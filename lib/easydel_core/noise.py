"""Dropout as a hash of each token's own seed.

A token's mask then depends on neither the mesh, the micro-batch nor the kernel, and the backward pass can redo it
for a few integer operations.
"""

import jax
import jax.numpy as jnp
from jax import lax

GOLDEN_RATIO = 0x9E3779B9 - 2**32
UNIFORM_BITS = 24


def fold(seeds: jax.Array, value: jax.Array | int) -> jax.Array:
    """New int32 seeds that depend on both arguments, mixed with MurmurHash3's finaliser."""
    x = seeds + (jnp.asarray(value, jnp.int32) + 1) * GOLDEN_RATIO
    for shift, multiplier in ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32)):
        x = (x ^ lax.shift_right_logical(x, jnp.int32(shift))) * multiplier
    return x ^ lax.shift_right_logical(x, jnp.int32(16))


def uniform(seeds: jax.Array, value: jax.Array) -> jax.Array:
    """A float32 in [0, 1) for each pair of a seed and a value."""
    bits = lax.shift_right_logical(fold(seeds, value), jnp.int32(32 - UNIFORM_BITS))
    return bits.astype(jnp.float32) * 2.0**-UNIFORM_BITS


def dropout_factor(seeds: jax.Array, value: jax.Array, rate: float) -> jax.Array:
    """0 with probability `rate`, otherwise `1 / (1 - rate)`."""
    return jnp.where(uniform(seeds, value) < rate, 0.0, 1 / (1 - rate))


def dropout(x: jax.Array, seeds: jax.Array | None, rate: float) -> jax.Array:
    """x: [..., features], seeds: [...]. No seeds means evaluation."""
    if seeds is None or not rate:
        return x
    return (x * dropout_factor(seeds[..., None], jnp.arange(x.shape[-1]), rate)).astype(x.dtype)

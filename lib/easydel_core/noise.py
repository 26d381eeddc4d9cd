"""Dropout and noise as a hash of each token's own seed.

A token's mask then depends on neither the mesh, the micro-batch nor the kernel, and the backward
pass can make it again with a few integer operations.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

# The multipliers are written as signed 32-bit integers.
GOLDEN_RATIO = 0x9E3779B9 - 2**32
MURMUR_FIRST = 0x85EBCA6B - 2**32
MURMUR_SECOND = 0xC2B2AE35 - 2**32
UNIFORM_BITS = 24  # as many as a float32 holds exactly


def fold(seeds: Int[Array, "..."], value: Int[Array, "..."] | int) -> Int[Array, "..."]:
    """Mixes a value into int32 seeds with MurmurHash3's finaliser. The arguments broadcast."""
    x = seeds + (jnp.asarray(value, jnp.int32) + 1) * GOLDEN_RATIO
    x = _xor_shift(x, 16) * MURMUR_FIRST
    x = _xor_shift(x, 13) * MURMUR_SECOND
    return _xor_shift(x, 16)


def _xor_shift(x: Int[Array, "*shape"], bits: int) -> Int[Array, "*shape"]:
    return x ^ lax.shift_right_logical(x, jnp.int32(bits))


def uniform(seeds: Int[Array, "..."], value: Int[Array, "..."]) -> Float[Array, "..."]:
    """Draws a float32 in [0, 1) for each pair of a seed and a value."""
    bits = lax.shift_right_logical(fold(seeds, value), jnp.int32(32 - UNIFORM_BITS))
    return bits.astype(jnp.float32) * 2.0**-UNIFORM_BITS


def dropout_factor(
    seeds: Int[Array, "..."], value: Int[Array, "..."], rate: ArrayLike
) -> Float[Array, "..."]:
    """Draws 0 with probability `rate`, and otherwise `1 / (1 - rate)`."""
    return jnp.where(uniform(seeds, value) < rate, 0.0, 1 / (1 - rate))


def dropout(
    x: Float[Array, "*tokens features"], seeds: Int[Array, "*tokens"] | None, rate: ArrayLike | None
) -> Float[Array, "*tokens features"]:
    """Applies dropout to each token's features. Without seeds or a rate it does nothing."""
    if seeds is None or rate is None:
        return x
    return (x * dropout_factor(seeds[..., None], jnp.arange(x.shape[-1]), rate)).astype(x.dtype)


def neftune(
    x: Float[Array, "*tokens features"],
    seeds: Int[Array, "*tokens"] | None,
    lengths: Int[Array, "*tokens"],
    alpha: float,
) -> Float[Array, "*tokens features"]:
    """Adds uniform noise within `±alpha / sqrt(length * features)`. Without seeds it does nothing.

    `lengths` gives each token the length of its own example.
    """
    if seeds is None:
        return x
    features = x.shape[-1]
    bound = alpha * lax.rsqrt(jnp.maximum(lengths, 1).astype(jnp.float32) * features)
    draws = 2 * uniform(seeds[..., None], jnp.arange(features)) - 1
    return (x + bound[..., None] * draws).astype(x.dtype)

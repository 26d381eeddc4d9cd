"""Hashes n-grams of tokens with 64-bit arithmetic, made of 32-bit operations.

A 64-bit integer is four digits of 16 bits along a last axis, the lowest first. Even a float32 holds
such a digit exactly.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, Shaped, UInt32

DIGITS = 4
DIGIT_BITS = 16
DIGIT_MASK = 2**DIGIT_BITS - 1
Wide = UInt32[Array, "*shape 4"]


def to_digits(values: Int[np.ndarray, "*shape"]) -> Shaped[np.ndarray, "*shape 4"]:
    return np.ascontiguousarray(values, "<i8")[..., None].view("<u2").astype(np.float32)


def from_digits(digits: Shaped[np.ndarray, "*shape 4"]) -> Int[np.ndarray, "*shape"]:
    return np.ascontiguousarray(digits, "<u2").view("<i8")[..., 0]


def narrowed(wide: Wide) -> UInt32[Array, "*shape"]:
    """Returns the low 32 bits."""
    return wide[..., 0] | (wide[..., 1] << DIGIT_BITS)


def times(wide: Wide, factor: UInt32[Array, "*shape"]) -> Wide:
    """Multiplies by long multiplication, and keeps the low 64 bits. The arguments broadcast."""
    columns = [jnp.zeros_like(wide[..., 0] * factor)] * (DIGITS + 1)
    for shift, digit in enumerate((factor & DIGIT_MASK, factor >> DIGIT_BITS)):
        for place in range(shift, DIGITS):
            product = wide[..., place - shift] * digit
            columns[place] += product & DIGIT_MASK
            columns[place + 1] += product >> DIGIT_BITS
    for place in range(DIGITS):
        columns[place + 1] += columns[place] >> DIGIT_BITS
    return jnp.stack(columns[:DIGITS], axis=-1) & DIGIT_MASK


def remainder(wide: Wide, modulus: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Returns a signed integer modulo one below 2**31, as Python does. It takes a bit at a time."""

    def bit(place: Array | int) -> Array:
        digit = lax.dynamic_index_in_dim(wide, place // DIGIT_BITS, -1, keepdims=False)
        return (digit >> jnp.uint32(place % DIGIT_BITS)) & 1

    def with_next_bit(done: Array, so_far: Array) -> Array:
        doubled = 2 * so_far + bit(sign_place - done)
        return jnp.where(doubled >= modulus, doubled - modulus, doubled)

    sign_place = DIGITS * DIGIT_BITS - 1
    return lax.fori_loop(1, sign_place + 1, with_next_bit, bit(sign_place) * (modulus - 1))

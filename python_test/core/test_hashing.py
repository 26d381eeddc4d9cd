"""64-bit arithmetic from 32-bit operations, against Python's integers."""

import jax
import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from easydel_core import hashing

INT64 = st.integers(-(2**63), 2**63 - 1)
times, remainder = jax.jit(hashing.times), jax.jit(hashing.remainder)


def wide(value):
    return hashing.to_digits(np.array([value])).astype(np.uint32)


@given(INT64, st.integers(0, 2**32 - 1))
@example(-1, 2**32 - 1)
@example(2**63 - 1, 2**32 - 1)
def test_a_product_wraps_as_an_int64_does(value, factor):
    product = hashing.from_digits(np.asarray(times(wide(value), np.uint32([factor]))))
    assert product.tolist() == [(value * factor + 2**63) % 2**64 - 2**63]


@given(INT64, st.integers(1, 2**31 - 1))
@example(-(2**63), 2**31 - 1)
@example(-1, 20_000_003)
def test_a_remainder_is_pythons(value, modulus):
    assert remainder(wide(value), np.uint32([modulus])).tolist() == [value % modulus]
    assert not jax.config.jax_enable_x64

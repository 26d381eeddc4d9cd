"""The maths within one chunk of a linear recurrence, which XLA and the Pallas kernel share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

CHUNK = 128  # the width of a TPU's matrix unit
FORGET = -128.0  # a log decay whose exponential is exactly 0 in float32
GRID = 2.0**-9  # float32 adds up to 256 multiples of this, none below FORGET, without rounding

PerToken = Float[Array, "*heads chunk"]
Square = Float[Array, "*heads chunk chunk"]


class Decay(NamedTuple):
    """How a state decays within a chunk.

    The decay between two tokens is the difference of two running totals. After strong decay those
    are large, and their difference would lose its low bits. So a total is held in two parts.

    Attributes:
        coarse: The running total of the log decays, each rounded so that they add up exactly.
        fine: The running total of what that rounding left over. It carries the gradient.
        from_start: The share of the state from before the chunk that is left at each token.
        to_end: The share of what each token wrote that is left at the last token.
    """

    coarse: PerToken
    fine: PerToken
    from_start: PerToken
    to_end: PerToken

    @classmethod
    def of(cls, log_decay: PerToken) -> "Decay":
        """Exponentiates only sums of log decays, which are at most 0, so nothing overflows."""
        rounded = lax.stop_gradient(jnp.round(log_decay / GRID) * GRID)
        coarse = jnp.cumsum(rounded, axis=-1)
        fine = jnp.cumsum(log_decay - rounded, axis=-1)
        to_end = (coarse[..., -1:] - coarse) + (fine[..., -1:] - fine)
        return cls(coarse, fine, jnp.exp(coarse + fine), jnp.exp(to_end))


def places(size: int) -> tuple[Int[Array, "size size"], Int[Array, "size size"]]:
    """Returns the row and the column of each entry of a square."""
    rows = lax.broadcasted_iota(jnp.int32, (size, size), 0)
    columns = lax.broadcasted_iota(jnp.int32, (size, size), 1)
    return rows, columns


def below_diagonal(x: Square) -> Square:
    """Returns `x` with zeros on its diagonal and above it."""
    rows, columns = places(x.shape[-1])
    return jnp.where(rows > columns, x, 0.0)


def decay_between(log_decay: Square) -> Square:
    """Returns the share of what token j wrote that is left at token i, which is 0 if j is later.

    `log_decay` is read only below its diagonal.
    """
    rows, columns = places(log_decay.shape[-1])
    elsewhere = jnp.where(rows == columns, 0.0, FORGET)
    return jnp.exp(jnp.where(rows > columns, log_decay, elsewhere))


def matmul(subscripts: str, a: jax.Array, b: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Multiplies in `dtype` and sums in float32. The precision also holds for its gradients."""
    return jnp.einsum(
        subscripts,
        a.astype(dtype),
        b.astype(dtype),
        precision="highest" if jnp.dtype(dtype) == jnp.float32 else "default",
        preferred_element_type=jnp.float32,
    )


def invert(lower: Square, dtype: DTypeLike) -> Square:
    """Returns the inverse of `I + lower` in `dtype`, for a strictly lower triangular matrix.

    It inverts the diagonal blocks, and doubles their size in each round: the inverse of
    [[P, 0], [C, Q]] has -inv(Q) @ C @ inv(P) in its corner. The power series of the inverse
    would not do: when a chunk's keys are alike, it has huge terms that cancel.
    """
    size = lower.shape[-1]
    rows, columns = places(size)

    def corners(doublings: int) -> Square:
        return jnp.where((rows ^ columns) >> doublings == 1, lower, 0.0)

    inverse = jnp.where(rows == columns, 1.0, -corners(0))
    for doublings in range(1, (size - 1).bit_length()):
        right = matmul("...ij,...jk->...ik", corners(doublings), inverse, dtype)
        inverse -= matmul("...ij,...jk->...ik", inverse, right, dtype)
    return inverse.astype(dtype)

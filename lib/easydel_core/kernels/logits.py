"""The output projection and its gradient for a chunk of tokens and a slice of the vocabulary: the twin of `fused_loss`.

x is [tokens, width] and table [rows, width]. `targets` count from this slice's first row, and only its first `valid`
rows are real.
"""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from easydel_core.kernels.blockwise import MASKED, capped, through_cap

TOKEN_MULTIPLE = 8
ROW_MULTIPLE = 1
NO_ROW = 2.0**30


class Summary(NamedTuple):
    """Of each token's logits z."""

    peak: jax.Array  # max z
    mass: jax.Array  # sum exp(z - peak)
    moment: jax.Array  # sum exp(z - peak) * z
    total: jax.Array  # sum z
    target: jax.Array  # z[target], or 0 if the target is in another slice
    best: jax.Array  # the first row that has the peak, as a float


class Slopes(NamedTuple):
    """A token's logit gradient is `softmax * of_softmax - one_hot * of_target - of_all`."""

    lse: jax.Array
    of_softmax: jax.Array
    of_target: jax.Array
    of_all: jax.Array


def assert_operands(x: jax.Array, table: jax.Array, targets: jax.Array) -> None:
    chex.assert_rank(x, 2)
    chex.assert_shape(table, (None, x.shape[1]))
    chex.assert_shape(targets, (len(x),))
    chex.assert_type(table, x.dtype)


def summarize(z: jax.Array, rows: jax.Array, targets: jax.Array, valid: jax.Array) -> Summary:
    """z: [tokens, rows]; `rows` numbers its columns; `targets` and the results are [tokens, 1]."""
    masked = jnp.where(rows < valid, z, MASKED)
    peak = masked.max(-1, keepdims=True)
    exp = jnp.exp(masked - peak)
    # Padding rows of the table are zero, and so are their logits.
    sums = (x.sum(-1, keepdims=True) for x in (exp, exp * z, z, jnp.where(rows == targets, z, 0)))
    best = jnp.where(masked == peak, rows.astype(jnp.float32), NO_ROW).min(-1, keepdims=True)
    return Summary(peak, *sums, best)  # type: ignore[call-arg]


def gradient(
    z: jax.Array, rows: jax.Array, targets: jax.Array, valid: jax.Array, slopes: Slopes, soft_cap: float | None
) -> jax.Array:
    d_z = jnp.exp(z - slopes.lse) * slopes.of_softmax - jnp.where(rows == targets, slopes.of_target, 0) - slopes.of_all
    return jnp.where(rows < valid, through_cap(d_z, z, soft_cap), 0)


def project(
    x: jax.Array, table: jax.Array, targets: jax.Array, valid: jax.Array, soft_cap: float | None
) -> tuple[jax.Array, Summary]:
    assert_operands(x, table, targets)
    z = capped(jnp.einsum("td,vd->tv", x, table, preferred_element_type=jnp.float32), soft_cap)
    return z, Summary(*(field[:, 0] for field in summarize(z, jnp.arange(len(table)), targets[:, None], valid)))


def backpropagate(
    z: jax.Array,
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    valid: jax.Array,
    slopes: Slopes,
    soft_cap: float | None,
    d_table: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    """The gradient of x, and the float32 `d_table` with this chunk's added; None stands for a frozen table."""
    assert_operands(x, table, targets)
    columns = Slopes(*(field[:, None] for field in slopes))
    d_z = gradient(z, jnp.arange(len(table)), targets[:, None], valid, columns, soft_cap).astype(x.dtype)
    if d_table is not None:
        d_table += jnp.einsum("tv,td->vd", d_z, x, preferred_element_type=jnp.float32)
    return d_z @ table, d_table

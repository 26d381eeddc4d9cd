"""The output projection and its gradient in plain `jax.numpy`: the reference for `fused_loss`.

Both work on one chunk of tokens and one shard of the vocabulary. `targets` count from the shard's
first row, and only its first `valid` rows are real. The others are zeros that pad it.
"""

from typing import NamedTuple, Protocol

import chex
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from easydel_core.kernels.common import MASKED, capped, through_cap
from easydel_core.mesh import device_kind

TOKEN_MULTIPLE = 8
ROW_MULTIPLE = 1
NO_ROW = 2.0**30  # larger than any row's number


class LogitStatistics(NamedTuple):
    """What the loss needs of each token's logits z. Those of several shards can be merged."""

    max_logit: Float[Array, "..."]
    sum_exp: Float[Array, "..."]  # sum(exp(z - max_logit))
    sum_exp_times_logit: Float[Array, "..."]  # sum(exp(z - max_logit) * z), for the entropy
    sum_logits: Float[Array, "..."]
    target_logit: Float[Array, "..."]  # 0 if the target is in another shard
    argmax: Float[Array, "..."]  # the first row that has the max


class GradientCoefficients(NamedTuple):
    """The gradient of z is `exp(z - lse) * of_softmax - one_hot(target) * of_target - of_all`."""

    lse: Float[Array, "..."]
    of_softmax: Float[Array, "..."]
    of_target: Float[Array, "..."]
    of_all: Float[Array, "..."]


class LossKernel(Protocol):
    """The interface of this module and of `fused_loss`."""

    TOKEN_MULTIPLE: int  # what the tokens of a chunk must be a multiple of
    ROW_MULTIPLE: int  # likewise the rows of a shard

    def project(
        self,
        x: Float[Array, "tokens width"],
        table: Float[Array, "rows width"],
        targets: Int[Array, " tokens"],
        valid: Int[Array, ""],
        soft_cap: float | None,
    ) -> tuple[Float[Array, "tokens rows"], LogitStatistics]:
        """Returns the capped logits in float32, and their statistics."""

    def backpropagate(
        self,
        logits: Float[Array, "tokens rows"],
        x: Float[Array, "tokens width"],
        table: Float[Array, "rows width"],
        targets: Int[Array, " tokens"],
        valid: Int[Array, ""],
        coefficients: GradientCoefficients,
        soft_cap: float | None,
        d_table: Float[Array, "rows width"] | None,
    ) -> tuple[Float[Array, "tokens width"], Float[Array, "rows width"] | None]:
        """Returns the gradient of x, and the float32 `d_table` with this chunk's share added.

        `d_table` is None for a frozen table.
        """


def project(
    x: Float[Array, "tokens width"],
    table: Float[Array, "rows width"],
    targets: Int[Array, " tokens"],
    valid: Int[Array, ""],
    soft_cap: float | None,
) -> tuple[Float[Array, "tokens rows"], LogitStatistics]:
    """Computes the capped logits in float32, and their statistics."""
    assert_operands(x, table, targets)
    logits = jnp.einsum("td,vd->tv", x, table, preferred_element_type=jnp.float32)
    logits = capped(logits, soft_cap)
    columns = statistics_of(logits, jnp.arange(len(table)), targets[:, None], valid)
    return logits, LogitStatistics(*(column[:, 0] for column in columns))


def backpropagate(
    logits: Float[Array, "tokens rows"],
    x: Float[Array, "tokens width"],
    table: Float[Array, "rows width"],
    targets: Int[Array, " tokens"],
    valid: Int[Array, ""],
    coefficients: GradientCoefficients,
    soft_cap: float | None,
    d_table: Float[Array, "rows width"] | None,
) -> tuple[Float[Array, "tokens width"], Float[Array, "rows width"] | None]:
    """Computes the gradients of x and the table, as `LossKernel.backpropagate` describes."""
    assert_operands(x, table, targets)
    columns = GradientCoefficients(*(field[:, None] for field in coefficients))
    rows = jnp.arange(len(table))
    d_logits = logit_gradient(logits, rows, targets[:, None], valid, columns, soft_cap)
    d_logits = d_logits.astype(x.dtype)
    if d_table is not None:
        d_table += jnp.einsum("tv,td->vd", d_logits, x, preferred_element_type=jnp.float32)
    return d_logits @ table, d_table


def assert_operands(
    x: Float[Array, "tokens width"],
    table: Float[Array, "rows width"],
    targets: Int[Array, " tokens"],
) -> None:
    """Checks the shapes and dtypes that both kernels assume."""
    chex.assert_rank(x, 2)
    chex.assert_shape(table, (None, x.shape[1]))
    chex.assert_shape(targets, (len(x),))
    chex.assert_type(table, x.dtype)


def statistics_of(
    logits: Float[Array, "tokens rows"],
    rows: Int[Array, "... rows"],
    targets: Int[Array, "tokens 1"],
    valid: Int[Array, ""],
) -> LogitStatistics:
    """Reduces a tile of logits, whose columns `rows` numbers. Each result is [tokens, 1]."""
    masked = jnp.where(rows < valid, logits, MASKED)
    max_logit = masked.max(-1, keepdims=True)
    exp = jnp.exp(masked - max_logit)
    exp_times_logit = exp * logits
    if device_kind() == "cpu":  # a sum that is fused with its product takes four times as long
        exp_times_logit = jnp.where(rows < valid, exp_times_logit, 0)
    only_target = jnp.where(rows == targets, logits, 0)
    rows_with_max = jnp.where(masked == max_logit, rows.astype(jnp.float32), NO_ROW)
    argmax = rows_with_max.min(-1, keepdims=True)
    return LogitStatistics(
        max_logit=max_logit,
        sum_exp=exp.sum(-1, keepdims=True),
        sum_exp_times_logit=exp_times_logit.sum(-1, keepdims=True),
        sum_logits=logits.sum(-1, keepdims=True),  # the logits of padding rows are zero
        target_logit=only_target.sum(-1, keepdims=True),
        argmax=argmax,
    )


def logit_gradient(
    logits: Float[Array, "tokens rows"],
    rows: Int[Array, "... rows"],
    targets: Int[Array, "tokens 1"],
    valid: Int[Array, ""],
    coefficients: GradientCoefficients,
    soft_cap: float | None,
) -> Float[Array, "tokens rows"]:
    """Computes the gradient of a tile of logits before the cap. Each coefficient is [tokens, 1]."""
    softmax_term = jnp.exp(logits - coefficients.lse) * coefficients.of_softmax
    target_term = jnp.where(rows == targets, coefficients.of_target, 0)
    d_capped = softmax_term - target_term - coefficients.of_all
    return jnp.where(rows < valid, through_cap(d_capped, logits, soft_cap), 0)

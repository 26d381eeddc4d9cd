"""Each target token's log-probability, with a gradient, and without ever forming the logits."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jaxtyping import Array, Float, Int

from easydel_core.linear_loss import linear_cross_entropy
from easydel_core.loss import TokenScores


class _Options(NamedTuple):
    soft_cap: float | None
    pallas: bool
    chunk_tokens: int | None


class _Saved(NamedTuple):
    x: Float[Array, "batch length width"]
    trained_table: Float[Array, "vocabulary width"] | None
    frozen_table: Float[Array, "vocabulary width"] | None
    targets: Int[Array, "batch length"]
    mask: Float[Array, "batch length"]


def log_probs_and_scores(
    x: Float[Array, "batch length width"],
    table: Float[Array, "vocabulary width"],
    targets: Int[Array, "batch length"],
    mask: Float[Array, "batch length"],
    *,
    soft_cap: float | None = None,
    pallas: bool = False,
    chunk_tokens: int | None = None,
) -> tuple[Float[Array, "batch length"], TokenScores]:
    """Computes `log_softmax(x @ table.T)` at the targets, a chunk of tokens at a time.

    The backward pass projects each chunk again, so it takes one more matmul than
    `linear_cross_entropy` does. In return, the loss may be any function of the result.

    Args:
      x: The final hidden states.
      table: The output head, with a row for each token.
      targets: The token to score at each position.
      mask: Positions where it is 0 are skipped.
      soft_cap: If given, logits are `soft_cap * tanh(logits / soft_cap)`.
      pallas: Whether to use the fused Pallas kernel.
      chunk_tokens: How many tokens' logits exist at once. By default it follows the vocabulary.

    Returns:
      The log-probabilities in float32, and 0 where `mask` is 0. Gradients flow to `x` and `table`.
      The scores come from the same pass, and have no gradient.

    Example:
      >>> hidden, table = jnp.ones((8, 2, 4)), jnp.zeros((10, 4))
      >>> targets = jnp.zeros((8, 2), jnp.int32)
      >>> log_probs, _ = log_probs_and_scores(hidden, table, targets, jnp.ones((8, 2)))
      >>> print(f"{jnp.exp(log_probs).mean():.2f}")
      0.10
    """
    x, table, targets = map(jnp.asarray, (x, table, targets))
    is_scored = (jnp.asarray(mask) != 0).astype(jnp.float32)
    options = _Options(soft_cap, pallas, chunk_tokens)
    log_probs, scores = _log_probs(x, table, targets, is_scored, options)
    return log_probs, jax.lax.stop_gradient(scores)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _log_probs(
    x: Array, table: Array, targets: Array, mask: Array, options: _Options
) -> tuple[Array, TokenScores]:
    _, scores = linear_cross_entropy(x, table, targets, mask, **options._asdict())
    return -scores.cross_entropy, scores


def _forward(
    x: CustomVJPPrimal,
    table: CustomVJPPrimal,
    targets: CustomVJPPrimal,
    mask: CustomVJPPrimal,
    options: _Options,
) -> tuple[tuple[Array, TokenScores], _Saved]:
    saved = _Saved(
        x=x.value,
        trained_table=table.value if table.perturbed else None,
        frozen_table=None if table.perturbed else table.value,
        targets=targets.value,
        mask=mask.value,
    )
    return _log_probs(x.value, table.value, targets.value, mask.value, options), saved


def _backward(
    options: _Options, saved: _Saved, cotangents: tuple[Array | SymbolicZero, TokenScores]
) -> tuple[Array | None, Array | None, None, None]:
    """Differentiates the cross-entropy whose weights are the negated cotangent."""
    cotangent, _ = cotangents
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    weights = jnp.where(saved.mask == 0, 0, -cotangent)

    def weighted_sum(x: Array, trained_table: Array | None) -> Array:
        table = saved.frozen_table if trained_table is None else trained_table
        assert table is not None
        total, _ = linear_cross_entropy(x, table, saved.targets, weights, **options._asdict())
        return total

    d_x, d_table = jax.grad(weighted_sum, argnums=(0, 1))(saved.x, saved.trained_table)
    return d_x, d_table, None, None


_log_probs.defvjp(_forward, _backward, symbolic_zeros=True)

"""Each target token's log-probability, with a gradient, and without ever forming the logits."""

from functools import partial
from typing import NamedTuple, TypeAlias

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
    """What the backward pass needs to project the tokens again, for a trained table."""

    x: Float[Array, "batch length width"]
    table: Float[Array, "vocabulary width"]
    targets: Int[Array, "batch length"]
    mask: Float[Array, "batch length"]


# For a frozen table, the gradient of each token's cross-entropy is saved in their place.
_TokenGradients: TypeAlias = Float[Array, "batch length width"]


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

    The loss may be any function of the result. With a frozen table, that costs the same as
    `linear_cross_entropy`. For a trained one, the backward pass projects each chunk again.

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
) -> tuple[tuple[Array, TokenScores], _Saved | _TokenGradients]:
    inputs = _Saved(x.value, table.value, targets.value, mask.value)
    if table.perturbed:
        return _log_probs(*inputs, options), inputs
    cross_entropy = partial(linear_cross_entropy, **options._asdict())
    gradients, scores = jax.grad(cross_entropy, has_aux=True)(*inputs)
    return (-scores.cross_entropy, scores), gradients


def _backward(
    options: _Options,
    saved: _Saved | _TokenGradients,
    cotangents: tuple[Array | SymbolicZero, TokenScores],
) -> tuple[Array | None, Array | None, None, None]:
    """Differentiates the cross-entropy whose weights are the negated cotangent."""
    cotangent, _ = cotangents
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    if not isinstance(saved, _Saved):
        # A skipped token's gradient is 0, whatever its cotangent.
        d_x = jnp.where(saved == 0, 0, -cotangent[..., None] * saved)
        return d_x.astype(saved.dtype), None, None, None
    weights = jnp.where(saved.mask == 0, 0, -cotangent)
    cross_entropy = partial(linear_cross_entropy, **options._asdict())
    gradient = jax.grad(cross_entropy, argnums=(0, 1), has_aux=True)
    (d_x, d_table), _ = gradient(saved.x, saved.table, saved.targets, weights)
    return d_x, d_table, None, None


_log_probs.defvjp(_forward, _backward, symbolic_zeros=True)

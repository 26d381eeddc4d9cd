"""The output projection and the loss together, so that the logits never exist all at once.

This file has the public function and its gradient rule. `sharded_loss` does the work, and makes
the gradients in the forward pass. The backward pass only scales them.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jaxtyping import Array, Float, Int

from easydel_core.errors import UserError
from easydel_core.kernels.common import LANES
from easydel_core.loss import TokenLoss, TokenScores
from easydel_core.mesh import pad_axis
from easydel_core.sharded_loss import Settings, scores_and_gradients


class _Gradients(NamedTuple):
    """The gradients of the weighted sum. One that was not asked for is None."""

    x: Float[Array, "batch length width"] | None
    table: Float[Array, "vocabulary width"] | None


def linear_cross_entropy(
    x: Float[Array, "batch length width"],
    table: Float[Array, "vocabulary width"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    token_loss: TokenLoss = TokenLoss(),  # noqa: B008 (it is frozen)
    *,
    soft_cap: float | None = None,
    pallas: bool = False,
    chunk_tokens: int | None = None,
) -> tuple[Float[Array, ""], TokenScores]:
    """Computes the weighted cross-entropy of the logits `x @ table.T`, a chunk of tokens at a time.

    By default, that is `sum(weights * (logsumexp(logits) - logits[targets]))`.
    The work is split over the mesh that `jax.set_mesh` has set, if there is one.

    Args:
      x: The final hidden states.
      table: The output head, with a row for each token of the vocabulary.
      targets: The token to predict at each position. They are not shifted here.
      weights: Each position's weight. Positions of weight 0 are skipped.
      token_loss: The label smoothing and the z-loss.
      soft_cap: If given, logits are `soft_cap * tanh(logits / soft_cap)`.
      pallas: Whether to use the fused Pallas kernel, which is interpreted off a TPU.
      chunk_tokens: How many tokens' logits exist at once. By default it follows the vocabulary.

    Returns:
      The weighted sum of the loss, and each token's scores, which are 0 where its weight is 0.
      Only the sum has a gradient, which flows to `x` and `table`.

    Raises:
      UserError: If the shapes do not fit together.

    Example:
      >>> import jax.numpy as jnp
      >>> x, table = jnp.ones((1, 3, 8)), jnp.zeros((4, 8))
      >>> targets, weights = jnp.array([[0, 1, 2]]), jnp.array([[1.0, 1.0, 0.0]])
      >>> total, scores = linear_cross_entropy(x, table, targets, weights)
      >>> print(f"{total / weights.sum():.3f}")  # four equal logits give log(4)
      1.386
    """
    x, table, targets, weights = map(jnp.asarray, (x, table, targets, weights))
    widths_match = x.ndim == 3 and table.shape[1:] == x.shape[2:]
    if not (widths_match and targets.shape == weights.shape == x.shape[:2]):
        raise UserError(
            f"x {x.shape}, table {table.shape}, targets {targets.shape} and weights "
            f"{weights.shape} must be [batch, length, width], [vocabulary, width], "
            "[batch, length] and [batch, length]."
        )
    if pallas:
        x = pad_axis(x, 2, LANES)
        table = pad_axis(table, 1, LANES)
    settings = Settings(token_loss, soft_cap, pallas, chunk_tokens)
    total, scores = _loss(x, table, targets, weights, settings)
    return total, lax.stop_gradient(scores)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _loss(
    x: Array, table: Array, targets: Array, weights: Array, settings: Settings
) -> tuple[Array, TokenScores]:
    loss, _ = _loss_and_gradients(x, table, targets, weights, settings)
    return loss


def _forward(
    x: CustomVJPPrimal,
    table: CustomVJPPrimal,
    targets: CustomVJPPrimal,
    weights: CustomVJPPrimal,
    settings: Settings,
) -> tuple[tuple[Array, TokenScores], _Gradients]:
    # A frozen table is not perturbed, and its gradient's matmul is left out.
    settings = settings._replace(needs_d_x=True, needs_d_table=table.perturbed)
    return _loss_and_gradients(x.value, table.value, targets.value, weights.value, settings)


def _backward(
    _settings: Settings, gradients: _Gradients, cotangents: tuple[Array | SymbolicZero, TokenScores]
) -> tuple[Array | None, Array | None, None, None]:
    d_total, _ = cotangents
    if isinstance(d_total, SymbolicZero):
        return None, None, None, None
    scaled = jax.tree.map(lambda gradient: (gradient * d_total).astype(gradient.dtype), gradients)
    return scaled.x, scaled.table, None, None


_loss.defvjp(_forward, _backward, symbolic_zeros=True)


def _loss_and_gradients(
    x: Array, table: Array, targets: Array, weights: Array, settings: Settings
) -> tuple[tuple[Array, TokenScores], _Gradients]:
    scores, d_x, d_table = scores_and_gradients(x, table, targets, weights, settings)
    total = (weights * settings.token_loss(scores)).sum()
    if d_table is not None:
        d_table = d_table[: len(table)].astype(table.dtype)
    return (total, scores), _Gradients(d_x, d_table)

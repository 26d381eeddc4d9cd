"""Weighted cross-entropy with label smoothing and z-loss: the definition, shared by every way to compute it."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from easydel_core.errors import UserError

IGNORED = -100


class TokenScores(NamedTuple):
    """What the loss needs to know of each token's logits."""

    lse: jax.Array
    target_logit: jax.Array
    mean_logit: jax.Array
    correct: jax.Array
    entropy: jax.Array

    @property
    def cross_entropy(self) -> jax.Array:
        return self.lse - self.target_logit


@dataclasses.dataclass(frozen=True)
class Objective:
    """Per token: `(1 - smoothing) * nll + smoothing * (lse - mean logit) + z_loss * lse**2 - offset`, as in PyTorch."""

    smoothing: float = 0.0
    z_loss: float = 0.0
    offset: float = 0.0

    @classmethod
    def t5x(cls, smoothing: float, z_loss: float, vocab_size: int) -> "Objective":
        """T5X spreads the smoothing over the other classes only, and subtracts the smoothed target's entropy."""
        entropy = -(1 - smoothing) * math.log(1 - smoothing) - smoothing * math.log(
            smoothing / (vocab_size - 1) + 1e-20
        )
        return cls(smoothing * vocab_size / (vocab_size - 1), z_loss, entropy)

    def z_term(self, scores: TokenScores) -> jax.Array:
        return self.z_loss * jnp.square(scores.lse)

    def __call__(self, scores: TokenScores) -> jax.Array:
        smoothed = scores.cross_entropy + self.smoothing * (scores.target_logit - scores.mean_logit)
        return smoothed + self.z_term(scores) - self.offset


def next_token_targets(labels: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Position t predicts token t+1, with the weight of token t+1: its label, its mask and the same example."""

    def following(x: jax.Array, fill: int) -> jax.Array:
        return jnp.concatenate([x[..., 1:], jnp.full_like(x[..., :1], fill)], axis=-1)

    targets, next_segment = following(labels, IGNORED), following(segment_ids, 0)
    counted = (targets != IGNORED) & (next_segment != 0) & (next_segment == segment_ids)
    return jnp.where(counted, targets, 0), counted.astype(jnp.float32)


def compute_weighted_cross_entropy_and_accuracy(
    logits: jax.Array,
    targets: jax.Array,
    weights: jax.Array | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    loss_normalizing_factor: float | jax.Array | str | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """T5X's loss on logits that exist already: `(loss, z_loss, weight_sum, accuracy)`. It does not shift.

    Sums are divided by `loss_normalizing_factor`: a number, "NUM_REAL_TARGET_TOKENS", "NUM_TOTAL_TARGET_TOKENS" or
    "AVERAGE_PER_SEQUENCE". Negative targets have no weight.
    """
    if logits.shape[:-1] != targets.shape:
        raise UserError(f"Logits of shape {logits.shape} need targets of shape {logits.shape[:-1]}: {targets.shape}.")
    logits = jnp.asarray(logits, jnp.float32)
    weights = jnp.where(targets < 0, 0.0, 1.0 if weights is None else jnp.asarray(weights, jnp.float32))
    shares, divisor = weights, 1.0 if loss_normalizing_factor is None else loss_normalizing_factor
    if isinstance(divisor, str):
        if divisor.upper() == "AVERAGE_PER_SEQUENCE":
            shares = ratio(weights, weights.sum(-1, keepdims=True))
        elif divisor.upper() not in ("NUM_REAL_TARGET_TOKENS", "NUM_TOTAL_TARGET_TOKENS"):
            raise UserError(f"Unknown loss_normalizing_factor {divisor!r}. The docstring lists the choices.")
        divisor = targets.size if "TOTAL" in divisor.upper() else shares.sum()
    lse = jax.nn.logsumexp(logits, axis=-1)
    target_logit = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[..., None], axis=-1)[..., 0]
    entropy = lse - (jax.nn.softmax(logits) * logits).sum(-1)
    mean_logit = logits.mean(-1) if label_smoothing else target_logit  # masked logits of -inf have no mean
    scores = TokenScores(lse, target_logit, mean_logit, logits.argmax(-1) == targets, entropy)
    objective = Objective.t5x(label_smoothing, z_loss, logits.shape[-1])
    return (
        ratio((shares * objective(scores)).sum(), divisor),
        ratio((shares * objective.z_term(scores)).sum(), divisor),
        weights.sum(),
        ratio((weights * scores.correct).sum(), weights.sum()),
    )


def ratio(total: jax.Array, weight: jax.Array | float) -> jax.Array:
    """A weighted mean, which is 0 when nothing has weight."""
    return total / jnp.where(weight == 0, 1, weight)

"""The definition of the loss: weighted cross-entropy with label smoothing and z-loss."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from easydel_core.errors import UserError

IGNORED = -100  # the label of a token that is not trained on


class TokenScores(NamedTuple):
    """What the loss and the metrics need to know of each token's logits."""

    lse: Float[Array, "*tokens"]  # their log-sum-exp
    target_logit: Float[Array, "*tokens"]
    mean_logit: Float[Array, "*tokens"]
    correct: Float[Array, "*tokens"]  # 1 where the argmax is the target
    entropy: Float[Array, "*tokens"]  # of their softmax

    @property
    def cross_entropy(self) -> Float[Array, "*tokens"]:
        """The negative log-probability of the target."""
        return self.lse - self.target_logit


@dataclasses.dataclass(frozen=True)
class TokenLoss:
    """The loss of one token: cross-entropy with PyTorch's label smoothing, and a z-loss.

    With `lse` the log-sum-exp of the token's logits, the loss is::

      (1 - smoothing) * (lse - target_logit) + smoothing * (lse - mean_logit)
          + z_loss * lse**2 - offset

    Args:
      smoothing: The share of the target's probability that is spread over the whole vocabulary.
      z_loss: The weight of the term that keeps `lse` near 0.
      offset: A constant that is subtracted from the loss.

    Example:
      >>> from easydel_core.loss import TokenScores
      >>> scores = TokenScores(lse=3.0, target_logit=2.0, mean_logit=0.0, correct=1.0, entropy=1.0)
      >>> print(f"{TokenLoss(smoothing=0.1)(scores):.2f}")
      1.20
    """

    smoothing: float = 0.0
    z_loss: float = 0.0
    offset: float = 0.0

    @classmethod
    def t5x(cls, smoothing: float, z_loss: float, vocab_size: int) -> "TokenLoss":
        """Makes the loss that equals T5X's.

        T5X spreads the smoothing over the other classes only, and subtracts the entropy of the
        smoothed target, so that the least cross-entropy is 0.

        Args:
          smoothing: The probability that the other classes share.
          z_loss: The weight of `lse**2`.
          vocab_size: The number of classes.

        Returns:
          A loss with the equivalent smoothing and offset.

        Example:
          >>> print(f"{TokenLoss.t5x(0.1, 0.0, vocab_size=5).smoothing:.3f}")
          0.125
        """
        confidence = 1 - smoothing
        each_other = smoothing / (vocab_size - 1)
        entropy = -confidence * math.log(confidence) - smoothing * math.log(each_other + 1e-20)
        return cls(smoothing * vocab_size / (vocab_size - 1), z_loss, offset=entropy)

    def z_term(self, scores: TokenScores) -> Float[Array, "*tokens"]:
        """Computes the z-loss alone, `z_loss * lse**2`.

        Args:
          scores: The tokens' scores, as `linear_cross_entropy` returns them.

        Returns:
          Each token's z-loss, without its weight.

        Example:
          >>> from easydel_core.loss import TokenScores
          >>> print(TokenLoss(z_loss=0.5).z_term(TokenScores(3.0, 2.0, 0.0, 1.0, 1.0)))
          4.5
        """
        return self.z_loss * jnp.square(scores.lse)

    def __call__(self, scores: TokenScores) -> Float[Array, "*tokens"]:
        """Computes each token's loss from its scores, without its weight."""
        smoothed = scores.cross_entropy + self.smoothing * (scores.target_logit - scores.mean_logit)
        return smoothed + self.z_term(scores) - self.offset


def next_token_targets(
    labels: Int[Array, "*batch length"], segment_ids: Int[Array, "*batch length"]
) -> tuple[Int[Array, "*batch length"], Float[Array, "*batch length"]]:
    """Shifts labels into targets and weights, so that position t predicts token t + 1.

    The weight is 1 if that token has a label, is not padding, and is in the same example.
    """

    def following(x: Array, fill: int) -> Array:
        return jnp.concatenate([x[..., 1:], jnp.full_like(x[..., :1], fill)], axis=-1)

    targets = following(labels, IGNORED)
    next_segment = following(segment_ids, 0)
    counted = (targets != IGNORED) & (next_segment != 0) & (next_segment == segment_ids)
    return jnp.where(counted, targets, 0), counted.astype(jnp.float32)


def compute_weighted_cross_entropy_and_accuracy(
    logits: Float[Array, "*tokens vocabulary"],
    targets: Int[Array, "*tokens"],
    weights: Float[Array, "*tokens"] | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    loss_normalizing_factor: float | Float[Array, ""] | str | None = None,
) -> tuple[Float[Array, ""], Float[Array, ""], Float[Array, ""], Float[Array, ""]]:
    """Computes T5X's loss and the accuracy from logits that exist already.

    The loss is `sum(weights * token_loss) / loss_normalizing_factor`, with the token loss of
    `TokenLoss.t5x`.

    Args:
      logits: Each position's logits.
      targets: Each position's class. They are not shifted here. A negative one has no weight.
      weights: Each position's weight, 1 by default.
      label_smoothing: The probability that the classes other than the target share.
      z_loss: The weight of the squared log-sum-exp.
      loss_normalizing_factor: A number to divide by, or None for a plain sum, or a name:
        "NUM_REAL_TARGET_TOKENS" divides by the sum of the weights, "NUM_TOTAL_TARGET_TOKENS" by
        the number of positions, and "AVERAGE_PER_SEQUENCE" takes the mean of the sequences' means.

    Returns:
      The loss, the z-loss that it includes, the sum of the weights, and the weighted accuracy.

    Raises:
      UserError: If the shapes do not fit together, or the factor's name is unknown.

    Example:
      >>> import jax.numpy as jnp
      >>> loss, _, weight, accuracy = compute_weighted_cross_entropy_and_accuracy(
      ...     jnp.zeros((2, 4)), jnp.array([0, 3]), loss_normalizing_factor=2
      ... )
      >>> print(f"{loss:.3f} {weight} {accuracy}")
      1.386 2.0 0.5
    """
    if logits.shape[:-1] != targets.shape:
        raise UserError(
            f"Logits of shape {logits.shape} need targets of shape {logits.shape[:-1]}: "
            f"{targets.shape}."
        )
    logits = jnp.asarray(logits, jnp.float32)
    given_weights = 1.0 if weights is None else jnp.asarray(weights, jnp.float32)
    weights = jnp.where(targets < 0, 0.0, given_weights)
    loss_weights, divisor = _normalization(loss_normalizing_factor, weights, targets.size)
    lse = jax.nn.logsumexp(logits, axis=-1)
    target_logit = jnp.take_along_axis(logits, jnp.maximum(targets, 0)[..., None], axis=-1)[..., 0]
    scores = TokenScores(
        lse=lse,
        target_logit=target_logit,
        entropy=lse - (jax.nn.softmax(logits) * logits).sum(-1),
        # Only smoothing needs the mean, which is not finite if a logit is masked with -inf.
        mean_logit=logits.mean(-1) if label_smoothing else target_logit,
        correct=logits.argmax(-1) == targets,
    )
    token_loss = TokenLoss.t5x(label_smoothing, z_loss, logits.shape[-1])
    return (
        ratio((loss_weights * token_loss(scores)).sum(), divisor),
        ratio((loss_weights * token_loss.z_term(scores)).sum(), divisor),
        weights.sum(),
        ratio((weights * scores.correct).sum(), weights.sum()),
    )


def _normalization(
    factor: float | Array | str | None, weights: Float[Array, "*tokens"], positions: int
) -> tuple[Float[Array, "*tokens"], Array | float]:
    """Returns the weights and the divisor that a `loss_normalizing_factor` stands for."""
    if factor is None:
        return weights, 1.0
    if not isinstance(factor, str):
        return weights, factor
    match factor.upper():
        case "NUM_REAL_TARGET_TOKENS":
            return weights, weights.sum()
        case "NUM_TOTAL_TARGET_TOKENS":
            return weights, positions
        case "AVERAGE_PER_SEQUENCE":
            within_sequence = ratio(weights, weights.sum(-1, keepdims=True))
            return within_sequence, within_sequence.sum()
    raise UserError(f"Unknown loss_normalizing_factor {factor!r}. The docstring lists the choices.")


def ratio(total: Array, weight: Array | float) -> Array:
    """Divides a weighted sum by its weight. The result is 0 when nothing has weight."""
    return total / jnp.where(weight == 0, 1, weight)

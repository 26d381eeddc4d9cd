"""Supervised fine-tuning: the mean cross-entropy of the supervised tokens."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Self

from jax.typing import ArrayLike

from easydel_core.loss import TokenLoss, TokenScores
from easydel_like.config import RunConfig
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.protocol import Mean, Method

LARGEST_EXPONENT = 700  # whose exponential a float still holds


@dataclasses.dataclass(frozen=True)
class SupervisedFineTuning(Method):
    """Cross-entropy, with label smoothing and z-loss as `form` says."""

    has_dropout = True

    form: TokenLoss

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> Self:
        if config.label_smoothing_style == "t5x":
            return cls(TokenLoss.t5x(config.label_smoothing_factor, config.z_loss, vocab_size))
        return cls(TokenLoss(config.label_smoothing_factor, config.z_loss))

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": batch.weights.sum()}

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        total, scores = models.policy(batch).cross_entropy(batch.weights, self.form)
        return {"loss": Mean(total, batch.weights.sum())} | self.token_metrics(scores, batch)

    def token_metrics(self, scores: TokenScores, batch: TokenBatch) -> dict[str, Mean]:
        """Returns the figures beside the loss. They weigh every supervised token alike."""
        supervised = batch.mask.sum()
        per_token = {
            "cross_entropy": scores.cross_entropy,
            "z_loss": self.form.z_term(scores),
            "accuracy": scores.correct,
            "entropy": scores.entropy,
        }
        return {name: Mean((batch.mask * x).sum(), supervised) for name, x in per_token.items()}

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(means["cross_entropy"], LARGEST_EXPONENT))}

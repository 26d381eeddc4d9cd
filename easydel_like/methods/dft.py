"""Dynamic fine-tuning (DFT): each token's cross-entropy, weighted by that token's probability."""

import dataclasses

import jax.numpy as jnp

from easydel_like.methods.sft import SupervisedFineTuning
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.protocol import Mean


@dataclasses.dataclass(frozen=True)
class DynamicFineTuning(SupervisedFineTuning):
    """The mean of `-p * log p`, with no gradient through the first factor."""

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        log_probs, scores = models.policy(batch).log_probs_and_scores()
        probs = jnp.exp(-scores.cross_entropy)  # scores have no gradient
        total = -(batch.weights * probs * log_probs).sum()
        return {"loss": Mean(total, batch.weights.sum())} | self.token_metrics(scores, batch)

"""REINFORCE with a leave-one-out baseline."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import ArrayLike

from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import mean_of_groups, mean_of_tokens
from easydel_like.objectives.protocol import Mean, TrainingObjective
from easydel_like.objectives.ratios import ADVANTAGE, Clipping, log_ratios_of


@dataclasses.dataclass(frozen=True)
class LeaveOneOut(TrainingObjective):
    """Makes each whole completion likelier by its advantage, which has its KL penalty in it."""

    clipping: Clipping
    temperature: float
    uses_reference: bool  # for that penalty

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": batch.group_mask.sum()}

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        policy = models.policy(batch).at_temperature(self.temperature)
        log_probs, scores = policy.log_probs_and_scores()
        ratios = jnp.exp(batch.sum_per_sequence(log_ratios_of(log_probs, batch)))
        losses = self.clipping.loss(ratios[..., 0], batch.group_number(ADVANTAGE))
        return {
            "loss": mean_of_groups(batch, losses),
            **self.clipping.metrics(batch, batch.sequence_starts, batch.at_positions(ratios)),
            "entropy": mean_of_tokens(batch.mask, scores.entropy),
        }

"""A reward model's loss on pairs, after Bradley and Terry."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax.typing import ArrayLike

from easydel_like.data.answers import layout
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.metrics import Greatest, Least
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import (
    lead_of,
    logistic_loss,
    mean_of_groups,
)
from easydel_like.objectives.protocol import Mean, TrainingObjective


@dataclasses.dataclass(frozen=True)
class PairwiseReward(TrainingObjective):
    """Makes the chosen text score higher than the rejected one, by the row's margin."""

    centering: float = 0.0  # the weight of the square of a pair's summed scores

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": batch.group_mask.sum()}

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        scored_position = jnp.where(
            batch.place_in_group == 0,
            batch.numbers[layout.CHOSEN_POSITION],
            batch.numbers[layout.REJECTED_POSITION],
        )
        is_scored = batch.tokens.position == scored_position
        rewards = batch.sum_per_sequence(models.policy(batch).rewards() * is_scored)
        lead = lead_of(rewards)
        losses = logistic_loss(lead - batch.group_number(layout.MARGIN))
        losses += self.centering * jnp.square(rewards.sum(-1))
        is_real = batch.group_mask[..., None] > 0
        return {
            "loss": mean_of_groups(batch, losses),
            "accuracy": mean_of_groups(batch, lead > 0),
            "margin": mean_of_groups(batch, lead),
            "min_reward": Least(rewards.min(where=is_real, initial=jnp.inf), 1.0),
            "mean_reward": mean_of_groups(batch, rewards.mean(-1)),
            "max_reward": Greatest(rewards.max(where=is_real, initial=-jnp.inf), 1.0),
        }

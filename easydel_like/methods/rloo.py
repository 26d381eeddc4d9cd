"""REINFORCE with a leave-one-out baseline."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from easydel_like.config import RunConfig
from easydel_like.objectives.advantages import (
    Advantages,
    PerSample,
    RewardMethod,
    Rewards,
    count,
    deviation,
    standardised,
    total_rewards,
)
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import mean_of_groups, mean_of_tokens
from easydel_like.objectives.protocol import Mean
from easydel_like.objectives.ratios import ADVANTAGE, Clipping, log_ratios_of


@dataclasses.dataclass(frozen=True)
class LeaveOneOut(RewardMethod):
    """Makes each whole completion likelier by its advantage, which has its KL penalty in it."""

    clipping: Clipping
    temperature: float
    beta: float

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> Self:
        return cls(Clipping.of(config), config.temperature, config.beta)

    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        return self.beta > 0

    @property
    def penalises_kl(self) -> bool:
        return self.uses_reference

    def advantages(self, rewards: Rewards, kl: PerSample, config: RunConfig) -> Advantages:
        """Returns each reward, less its KL penalty, over the mean of the others."""
        totals = total_rewards(rewards, config)
        if config.reward_clip_range:
            totals = totals.clip(*config.reward_clip_range)
        totals = totals - self.beta * kl
        others = count(totals, axis=1) - 1
        sum_of_others = np.nansum(totals, 1, keepdims=True) - totals
        values = totals - sum_of_others / np.where(others > 0, others, np.nan)
        if config.normalize_advantages:
            values = standardised(values)
        return Advantages(np.nan_to_num(values), deviation(totals, axis=1))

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

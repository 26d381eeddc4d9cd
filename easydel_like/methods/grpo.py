"""Group relative policy optimisation, and its variants."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from easydel_like.config import RunConfig
from easydel_like.objectives.advantages import (
    SMALLEST_DEVIATION,
    Advantages,
    PerSample,
    RewardMethod,
    Rewards,
    deviation,
    mean,
    standardised,
    total_rewards,
)
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import mean_of_tokens
from easydel_like.objectives.protocol import Mean
from easydel_like.objectives.ratios import ADVANTAGE, MEAN_LENGTH, Clipping, log_ratios_of

CISPO_LIMIT = 5.0


@dataclasses.dataclass(frozen=True)
class GroupRelativePolicy(RewardMethod):
    """Makes each completion's tokens likelier by its advantage.

    docs/guides/grpo.md has the formulas.
    """

    dials = ("beta",)

    loss_type: str
    clipping: Clipping
    temperature: float
    max_length: int
    beta: float = 0.0
    by_sequence: bool = False  # whether a completion's tokens share one ratio
    corrects_kl: bool = False

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> Self:
        clipping = Clipping.of(config)._replace(cap=config.clip_delta)
        if config.grpo_loss_type == "cispo":
            limit = config.clip_epsilon_high
            clipping = Clipping(0.0, CISPO_LIMIT if limit is None else limit)
        return cls(
            loss_type=config.grpo_loss_type,
            clipping=clipping,
            temperature=config.temperature,
            max_length=config.max_completion_length,
            beta=config.beta,
            by_sequence=config.importance_sampling_level == "sequence",
            corrects_kl=config.use_bias_correction_kl,
        )

    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        return isinstance(self.beta, jax.Array) or self.beta > 0  # a dial is never 0

    def advantages(self, rewards: Rewards, kl: PerSample, config: RunConfig) -> Advantages:
        """Returns how far each reward lies from the mean of its group."""
        totals = total_rewards(rewards, config)
        if config.multi_objective_aggregation == "normalize_then_sum":
            summed = np.nan_to_num(total_rewards(standardised(rewards, axis=1), config))
            totals = np.where(np.isnan(totals), np.nan, summed)
            return Advantages(np.nan_to_num(standardised(totals)), deviation(totals))
        values = totals - mean(totals, axis=1)
        deviations = deviation(totals, axis=None if config.scale_rewards == "batch" else 1)
        if config.scale_rewards != "none":
            values /= deviations + SMALLEST_DEVIATION
        return Advantages(np.nan_to_num(values), deviations)

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": self._denominator(batch)}

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        policy = models.policy(batch).at_temperature(self.temperature)
        log_probs, scores = policy.log_probs_and_scores()
        log_ratios = log_ratios_of(log_probs, batch)
        shares = batch.mask / batch.at_positions(jnp.maximum(batch.sum_per_sequence(batch.mask), 1))
        if self.by_sequence:
            ratios = jnp.exp(batch.at_positions(batch.sum_per_sequence(log_ratios * shares)))
        else:
            ratios = jnp.exp(log_ratios)

        advantages = batch.numbers[ADVANTAGE]
        counted = shares if self.by_sequence else batch.mask
        if self.loss_type == "cispo":
            capped = jax.lax.stop_gradient(jnp.minimum(ratios, self.clipping.high))
            losses = -capped * advantages * log_probs
            is_capped = (ratios > self.clipping.high) & (advantages > 0)
            metrics = {"cispo_clip_ratio": mean_of_tokens(counted, is_capped)}
        else:
            losses = self.clipping.loss(ratios, advantages)
            metrics = self.clipping.metrics(batch, counted, ratios)

        if self.uses_reference:
            gap = models.reference(batch).at_temperature(self.temperature).log_probs() - log_probs
            kl = jnp.expm1(gap) - gap
            if self.corrects_kl:
                kl *= jnp.exp(log_ratios)
            losses += self.beta * kl
            metrics["kl"] = mean_of_tokens(batch.mask, kl)

        weights = shares if self.loss_type == "grpo" else batch.mask
        loss = Mean((losses * weights).sum(), self._denominator(batch))
        return {"loss": loss, **metrics, "entropy": mean_of_tokens(batch.mask, scores.entropy)}

    def _denominator(self, batch: TokenBatch) -> Float[Array, ""]:
        completions = batch.group_mask.sum()
        match self.loss_type:
            case "grpo":
                return completions
            case "bnpo":
                return batch.mask.sum()
            case "dr_grpo":
                return completions * self.max_length
        return batch.group_number(MEAN_LENGTH).sum()  # the update's share of its round's tokens

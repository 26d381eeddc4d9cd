"""Group relative policy optimisation, and its variants."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import mean_of_tokens
from easydel_like.objectives.protocol import Mean, TrainingObjective
from easydel_like.objectives.ratios import ADVANTAGE, MEAN_LENGTH, Clipping, log_ratios_of


@dataclasses.dataclass(frozen=True)
class GroupRelativePolicy(TrainingObjective):
    """Makes each completion's tokens likelier by its advantage. docs/grpo.md has the formulas."""

    loss_type: str
    clipping: Clipping
    temperature: float
    max_length: int
    beta: float = 0.0
    by_sequence: bool = False  # whether a completion's tokens share one ratio
    corrects_kl: bool = False

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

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

        if self.beta:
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

"""Kahneman-Tversky optimisation, which needs a label on each answer and no pairs."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from easydel_like.data.answers import layout
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.metrics import Occasional
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import (
    mean_of_groups,
    mean_of_tokens,
)
from easydel_like.objectives.protocol import Mean, TrainingObjective


@dataclasses.dataclass(frozen=True)
class KahnemanTversky(TrainingObjective):
    """Raises desirable answers above the reference, and lowers the others below it.

    Gains and losses count from `kl`, which is how far the policy has moved on answers that do not
    belong to their prompts. It is measured over the whole update, before any gradient.
    """

    uses_reference: ClassVar[bool] = True

    beta: float
    desirable_weight: float
    undesirable_weight: float
    uses_mismatches: bool = True  # without them `kl` is 0, which is the loss apo_zero_unpaired

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": batch.group_mask.sum()}

    def mismatch_metrics(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        log_probs = batch.sum_per_sequence(models.policy(batch).log_probs())
        log_ratios = log_probs - models.reference_log_probs(batch)
        return {"kl": mean_of_groups(batch, log_ratios[..., 0])}

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        reference = models.reference_log_probs(batch)[..., 0]
        token_log_probs, scores = models.policy(batch).log_probs_and_scores()
        log_probs = batch.sum_per_sequence(token_log_probs)[..., 0]
        log_ratios = log_probs - reference
        kl = jnp.zeros_like(log_ratios)
        if self.uses_mismatches:
            kl = jnp.maximum(batch.group_number("kl"), 0)
        gain = self.beta * (log_ratios - kl)
        is_desirable = batch.group_number(layout.LABEL)
        losses = jnp.where(
            is_desirable,
            self.desirable_weight * jax.nn.sigmoid(-gain),
            self.undesirable_weight * jax.nn.sigmoid(gain),
        )

        metrics = {"loss": mean_of_groups(batch, losses), "kl": mean_of_groups(batch, kl)}
        for side, label in (("chosen", 1), ("rejected", 0)):
            rows = batch.group_mask * (is_desirable == label)
            tokens = batch.mask * (batch.numbers[layout.LABEL] == label)
            metrics[f"rewards/{side}"] = _mean_where(rows, self.beta * log_ratios)
            metrics[f"logps/{side}"] = _mean_where(rows, log_probs)
            metrics[f"logits/{side}"] = _mean_where(tokens, scores.mean_logit)
        return metrics | {"entropy": mean_of_tokens(batch.mask, scores.entropy)}

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        if "rewards/chosen" not in means or "rewards/rejected" not in means:
            return {}
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}


def _mean_where(mask: Array, values: Array) -> Occasional:
    return Occasional((values * mask).sum(), mask.sum())

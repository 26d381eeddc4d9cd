"""Direct preference optimisation, and its variants."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import (
    NLL,
    PerAnswer,
    PerPair,
    chosen_mask,
    lead_of,
    logistic_loss,
    mean_of_groups,
    mean_of_tokens,
    pair_metrics,
    pair_normalizers,
)
from easydel_like.objectives.protocol import Mean, TrainingObjective


@dataclasses.dataclass(frozen=True)
class DirectPreference(TrainingObjective):
    """Makes the chosen answer gain more on the reference than the rejected one does.

    The loss is a weighted sum of those that `losses` names. docs/preferences.md has their formulas.
    """

    uses_reference: ClassVar[bool] = True

    beta: float
    losses: tuple[tuple[str, float], ...]  # each name, with its weight
    smoothing: float = 0.0

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return pair_normalizers(batch)

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        reference = models.reference_log_probs(batch)
        token_log_probs, scores = models.policy(batch).log_probs_and_scores()
        log_probs = batch.sum_per_sequence(token_log_probs)
        log_ratios = log_probs - reference
        lengths = jnp.maximum(batch.sum_per_sequence(batch.mask), 1)

        per_pair = jnp.zeros_like(batch.group_mask)
        nll_weight = 0.0
        for name, weight in self.losses:
            if name == "sft":  # a mean over tokens, and so a term of its own
                nll_weight += weight
            else:
                per_pair += weight * self.pair_loss(name, log_ratios, lengths)

        metrics = {"loss": mean_of_groups(batch, per_pair)}
        if nll_weight:
            metrics[NLL] = mean_of_tokens(chosen_mask(batch), -token_log_probs, nll_weight)
        metrics |= pair_metrics(batch, self.beta * log_ratios, log_probs, scores)
        metrics["entropy"] = mean_of_tokens(batch.mask, scores.entropy)
        metrics["mean_token_accuracy"] = mean_of_tokens(chosen_mask(batch), scores.correct)
        return metrics

    def pair_loss(self, name: str, log_ratios: PerAnswer, lengths: PerAnswer) -> PerPair:
        """Returns each pair's loss, from its answers' log-ratios to the reference."""
        beta = self.beta
        rewards = beta * log_ratios
        margin = lead_of(rewards)
        match name:
            case "sigmoid":
                return logistic_loss(margin)
            case "sigmoid_norm":
                return logistic_loss(lead_of(rewards / lengths))
            case "sigmoid_smoothed":
                return logistic_loss(margin, self.smoothing)
            case "hinge":
                return jax.nn.relu(1 - margin)
            case "ipo":
                return jnp.square(lead_of(log_ratios / lengths) - 1 / (2 * beta))
            case "ipo_summed":
                return jnp.square(lead_of(log_ratios) - 1 / (2 * beta))
            case "robust":
                as_labelled = (1 - self.smoothing) * logistic_loss(margin)
                flipped = self.smoothing * logistic_loss(-margin)
                return (as_labelled - flipped) / (1 - 2 * self.smoothing)
            case "apo_zero":
                return 1 - lead_of(jax.nn.sigmoid(rewards))
            case "apo_down":
                return jax.nn.sigmoid(rewards[..., 0]) + 1 - jax.nn.sigmoid(margin)
        raise ValueError(f"DPO has no loss {name!r}.")

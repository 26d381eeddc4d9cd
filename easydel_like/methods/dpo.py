"""Direct preference optimisation, and its variants."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from easydel_like.config import RunConfig
from easydel_like.data import ExampleGroup
from easydel_like.data.fitting import Fitter
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import (
    NLL,
    PairMethod,
    PerAnswer,
    PerPair,
    chosen_mask,
    lead_of,
    logistic_loss,
    mean_of_groups,
    mean_of_tokens,
    pair_metrics,
)
from easydel_like.objectives.protocol import Mean


@dataclasses.dataclass(frozen=True)
class DirectPreference(PairMethod):
    """Makes the chosen answer gain more on the reference than the rejected one does.

    The loss is a weighted sum of those that `losses` names. docs/guides/preferences.md has their
    formulas.
    """

    uses_reference = True
    dials = ("beta",)

    beta: float
    losses: tuple[tuple[str, float], ...]  # each name, with its weight
    smoothing: float = 0.0

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> Self:
        if config.rl == "ipo":
            return cls(config.beta, (("ipo", 1.0),))
        weights = config.dpo_loss_weights or [1.0] * len(config.dpo_loss_type)
        losses = tuple(zip(config.dpo_loss_type, weights, strict=True))
        return cls(config.beta, losses, config.dpo_label_smoothing)

    def fit(self, group: ExampleGroup, fitter: Fitter) -> Sequence[ExampleGroup]:
        """Both answers start at the same token, though one may merge with the prompt's end."""
        start = min(len(example.prompt) for example in group.examples)
        for example in group.examples:
            example.supervised[max(start, 1) : len(example.prompt)] = True
        examples = [example._replace(prompt_length=start) for example in group.examples]
        return fitter.cut(group._replace(examples=examples))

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

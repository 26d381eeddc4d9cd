"""Contrastive preference optimisation, and SimPO."""

import dataclasses
from typing import Self

import jax.numpy as jnp

from easydel_like.config import RunConfig
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import (
    NLL,
    PairMethod,
    chosen_mask,
    lead_of,
    logistic_loss,
    mean_of_groups,
    mean_of_tokens,
    pair_metrics,
)
from easydel_like.objectives.protocol import Mean


@dataclasses.dataclass(frozen=True)
class ContrastivePreference(PairMethod):
    """Makes the chosen answer likelier than the rejected one, with no reference.

    With `simpo_gamma` it is SimPO: it compares the means over tokens, and asks for that margin.
    """

    adds_bos = True  # as in TRL
    dials = ("beta",)

    beta: float
    nll_weight: float
    smoothing: float = 0.0
    simpo_gamma: float | None = None

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> Self:
        gamma = config.simpo_gamma if config.rl == "simpo" else None
        return cls(config.beta, config.cpo_alpha, config.dpo_label_smoothing, gamma)

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        token_log_probs, scores = models.policy(batch).log_probs_and_scores()
        log_probs = batch.sum_per_sequence(token_log_probs)
        if self.simpo_gamma is not None:
            log_probs /= jnp.maximum(batch.sum_per_sequence(batch.mask), 1)
        rewards = self.beta * log_probs
        lead = lead_of(rewards) - (self.simpo_gamma or 0)
        metrics = {"loss": mean_of_groups(batch, logistic_loss(lead, self.smoothing))}
        if self.nll_weight:
            metrics[NLL] = mean_of_tokens(chosen_mask(batch), -token_log_probs, self.nll_weight)
        else:  # TRL logs 0 for it
            metrics[NLL] = Mean(0.0, 1.0)
        return metrics | pair_metrics(batch, rewards, log_probs, scores)

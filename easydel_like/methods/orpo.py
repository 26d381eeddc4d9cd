"""Odds ratio preference optimisation."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
from jaxtyping import Array

from easydel_like.config import RunConfig
from easydel_like.data import ExampleGroup, GroupLayout
from easydel_like.data.fitting import Fitter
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

PROMPT_LENGTH = "prompt_length"  # among the extras: the tokens before the chosen answer


@dataclasses.dataclass(frozen=True)
class OddsRatioPreference(PairMethod):
    """Fine-tunes on the prompt and the chosen answer, and raises that answer's odds."""

    layout = GroupLayout(2, (PROMPT_LENGTH,), has_prompt=True)
    adds_bos = True  # as in TRL
    dials = ("beta",)

    beta: float

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> Self:
        return cls(config.beta)

    def fit(self, group: ExampleGroup, fitter: Fitter) -> Sequence[ExampleGroup]:
        """The cross-entropy covers the chosen answer's prompt too."""
        fitted = []
        for kept in fitter.cut(group):
            chosen = kept.examples[0]
            chosen.supervised[1 : len(chosen.prompt)] = True
            fitted.append(kept._replace(extras={PROMPT_LENGTH: len(chosen.prompt)}))
        return fitted

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        token_log_probs, scores = models.policy(batch).log_probs_and_scores()
        # Here the mask of the chosen sequence covers its prompt too.
        predicts_prompt = batch.tokens.position + 1 < batch.numbers[PROMPT_LENGTH]
        answers = dataclasses.replace(batch, mask=batch.mask - chosen_mask(batch) * predicts_prompt)
        lengths = jnp.maximum(batch.sum_per_sequence(answers.mask), 1)
        means = batch.sum_per_sequence(token_log_probs * answers.mask) / lengths
        log_odds_ratio = lead_of(log_odds(means))
        per_pair = logistic_loss(log_odds_ratio)
        return {
            "loss": mean_of_groups(batch, self.beta * per_pair),
            NLL: mean_of_tokens(chosen_mask(batch), -token_log_probs, coefficient=1.0),
            **pair_metrics(answers, self.beta * means, means, scores),
            "log_odds_ratio": mean_of_groups(batch, -per_pair),
            "log_odds_chosen": mean_of_groups(batch, log_odds_ratio),
        }


def log_odds(log_probs: Array) -> Array:
    """Returns log(p / (1 - p)). It stays finite for a sure answer, and in unused places."""
    below_zero = jnp.minimum(log_probs, -jnp.finfo(jnp.float32).eps)
    return below_zero - jnp.log(-jnp.expm1(below_zero))

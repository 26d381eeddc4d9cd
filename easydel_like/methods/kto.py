"""Kahneman-Tversky optimisation, which needs a label on each answer and no pairs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from easydel_like.config import RunConfig
from easydel_like.data import ExampleGroup, Group, GroupLayout
from easydel_like.data.answer_rows import LABEL_COLUMNS, read_rated
from easydel_like.data.fitting import Fitter
from easydel_like.data.groups import Columns
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.metrics import Occasional
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import (
    mean_of_groups,
    mean_of_tokens,
)
from easydel_like.objectives.protocol import Mean, Method

LABEL = "label"  # among the extras: 1 for a desirable answer, and 0 for an undesirable one
LABELS = {"true": 1.0, "1": 1.0, "1.0": 1.0, "false": 0.0, "0": 0.0, "0.0": 0.0}


@dataclasses.dataclass(frozen=True)
class KahnemanTversky(Method):
    """Raises desirable answers above the reference, and lowers the others below it.

    Gains and losses count from `kl`, which is how far the policy has moved on answers that do not
    belong to their prompts. It is measured over the whole update, before any gradient.
    """

    layout = GroupLayout(1, (LABEL,), has_prompt=True)
    uses_reference = True
    dials = ("beta",)

    beta: float
    desirable_weight: float
    undesirable_weight: float
    uses_mismatches: bool = True  # without them `kl` is 0, which is the loss apo_zero_unpaired

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> Self:
        weights = (config.kto_desirable_weight, config.kto_undesirable_weight)
        return cls(config.beta, *weights, uses_mismatches=config.kto_loss_type == "kto")

    def examples(self, row: Columns) -> Group:
        group = read_rated(row)
        if len(group.sequences) == 2:
            return group
        mapping = row.entry.spec.type if isinstance(row.entry.spec.type, dict) else {}
        column = mapping.get("field_label") or row.row.first_of(LABEL_COLUMNS) or LABEL
        label = row.row.required(column)
        if (number := LABELS.get(str(label).strip().lower())) is None:
            raise row.row.error(f"{column} is {label!r:.60}. Expected true or false.")
        return dataclasses.replace(group, numbers={LABEL: number})

    def fit(self, group: ExampleGroup, fitter: Fitter) -> Sequence[ExampleGroup]:
        """A pair gives a desirable and an undesirable answer, which are fitted apart."""
        labels = [group.extras[LABEL]] if group.extras else [1.0, 0.0]
        fitted = []
        for whole, label in zip(group.examples, labels, strict=True):
            for kept in fitter.cut(group._replace(examples=[whole], extras={LABEL: label})):
                # What was cut from the answer may fit again after another row's shorter prompt.
                answer = whole.input_ids[len(whole.prompt) :]
                rest = answer[kept.length - len(kept.examples[0].prompt) : kept.length]
                fitted.append(kept._replace(overflow=rest))
        return fitted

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
        is_desirable = batch.group_number(LABEL)
        losses = jnp.where(
            is_desirable,
            self.desirable_weight * jax.nn.sigmoid(-gain),
            self.undesirable_weight * jax.nn.sigmoid(gain),
        )

        metrics = {"loss": mean_of_groups(batch, losses), "kl": mean_of_groups(batch, kl)}
        for side, label in (("chosen", 1), ("rejected", 0)):
            rows = batch.group_mask * (is_desirable == label)
            tokens = batch.mask * (batch.numbers[LABEL] == label)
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

"""What the objectives on pairs of a chosen and a rejected answer share."""

from collections.abc import Mapping

import jax
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from easydel_core.loss import TokenScores
from easydel_like.data import Group, GroupLayout
from easydel_like.data.answer_rows import read_pair
from easydel_like.data.groups import Columns
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.protocol import Mean, Method

PerPair = Float[Array, "rows groups"]
PerAnswer = Float[Array, "rows groups 2"]  # the chosen answer's first
NLL = "nll_loss"


class PairMethod(Method):
    """Reads each row as a prompt with a chosen and a rejected answer, and averages over pairs."""

    layout = GroupLayout(2, has_prompt=True)

    def examples(self, row: Columns) -> Group:
        return read_pair(row)

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": batch.group_mask.sum(), NLL: chosen_mask(batch).sum()}


def logistic_loss(lead: Array, smoothing: float = 0.0) -> Array:
    """Returns -log σ(lead), where the other answer is the better one at the rate `smoothing`."""
    return (1 - smoothing) * jax.nn.softplus(-lead) + smoothing * jax.nn.softplus(lead)


def lead_of(values: PerAnswer) -> PerPair:
    """Returns by how much the chosen answer's value exceeds the rejected one's."""
    return values[..., 0] - values[..., 1]


def mean_of_groups(batch: TokenBatch, values: Array) -> Mean:
    return Mean((values * batch.group_mask).sum(), batch.group_mask.sum())


def mean_of_tokens(mask: Array, values: Array, coefficient: float = 0.0) -> Mean:
    return Mean((values * mask).sum(), mask.sum(), coefficient)


def chosen_mask(batch: TokenBatch) -> Float[Array, "*rows length"]:
    """Returns `batch.mask` for the chosen sequences alone."""
    return batch.mask * (batch.place_in_group == 0)


def pair_metrics(
    batch: TokenBatch, rewards: PerAnswer, log_probs: PerAnswer, scores: TokenScores
) -> dict[str, Mean]:
    """Returns the figures that TRL logs for every method on pairs."""
    is_chosen = chosen_mask(batch)
    return {
        "rewards/chosen": mean_of_groups(batch, rewards[..., 0]),
        "rewards/rejected": mean_of_groups(batch, rewards[..., 1]),
        "rewards/margins": mean_of_groups(batch, lead_of(rewards)),
        "rewards/accuracies": mean_of_groups(batch, lead_of(rewards) > 0),
        "logps/chosen": mean_of_groups(batch, log_probs[..., 0]),
        "logps/rejected": mean_of_groups(batch, log_probs[..., 1]),
        "logits/chosen": mean_of_tokens(is_chosen, scores.mean_logit),
        "logits/rejected": mean_of_tokens(batch.mask - is_chosen, scores.mean_logit),
    }

"""A reward model's loss on pairs, after Bradley and Terry."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from easydel_like.config import RunConfig
from easydel_like.data import Example, ExampleGroup, Group, GroupLayout
from easydel_like.data.answer_rows import read_pair
from easydel_like.data.fitting import Fitter
from easydel_like.data.groups import Columns
from easydel_like.data.tokenizer import scoring_pad_id
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.metrics import Greatest, Least
from easydel_like.objectives.models import Models
from easydel_like.objectives.pairs import (
    lead_of,
    logistic_loss,
    mean_of_groups,
)
from easydel_like.objectives.protocol import Mean, Method

# The names of the extras.
MARGIN = "margin"
CHOSEN_POSITION = "chosen_position"  # of the token at which the score is read
REJECTED_POSITION = "rejected_position"


@dataclasses.dataclass(frozen=True)
class PairwiseReward(Method):
    """Makes the chosen text score higher than the rejected one, by the row's margin."""

    layout = GroupLayout(2, (CHOSEN_POSITION, MARGIN, REJECTED_POSITION), has_prompt=True)

    centering: float = 0.0  # the weight of the square of a pair's summed scores

    @classmethod
    def of(cls, config: RunConfig, vocab_size: int) -> Self:
        return cls(config.center_rewards_coefficient)

    def examples(self, row: Columns) -> Group:
        given = row.get(MARGIN)
        try:
            margin = float(given or 0)
        except (TypeError, ValueError):
            margin = math.nan
        if not math.isfinite(margin):
            raise row.row.error(f"{MARGIN} is {given!r:.60}. Expected a finite number.")
        return dataclasses.replace(read_pair(row), numbers={MARGIN: margin})

    def fit(self, group: ExampleGroup, fitter: Fitter) -> Sequence[ExampleGroup]:
        """A text is scored as a whole, wherever its prompt ends."""
        texts = [Example.of_answer([], example.input_ids) for example in group.examples]
        fitted = []
        for kept in fitter.cut(group._replace(examples=texts)):
            pad_id = scoring_pad_id(fitter.tokenizer)
            chosen, rejected = (_with_scored_token(text, pad_id) for text in kept.examples)
            positions = {
                CHOSEN_POSITION: len(chosen.prompt),
                REJECTED_POSITION: len(rejected.prompt),
            }
            fitted.append(
                kept._replace(examples=[chosen, rejected], extras={**kept.extras, **positions})
            )
        return fitted

    def normalizers(self, batch: TokenBatch) -> Mapping[str, ArrayLike]:
        return {"loss": batch.group_mask.sum()}

    def loss(self, models: Models, batch: TokenBatch) -> dict[str, Mean]:
        scored_position = jnp.where(
            batch.place_in_group == 0,
            batch.numbers[CHOSEN_POSITION],
            batch.numbers[REJECTED_POSITION],
        )
        is_scored = batch.tokens.position == scored_position
        rewards = batch.sum_per_sequence(models.policy(batch).rewards() * is_scored)
        lead = lead_of(rewards)
        losses = logistic_loss(lead - batch.group_number(MARGIN))
        losses += self.centering * jnp.square(rewards.sum(-1))
        is_real = batch.group_mask[..., None] > 0
        return {
            "loss": mean_of_groups(batch, losses),
            "accuracy": mean_of_groups(batch, lead > 0),
            "margin": mean_of_groups(batch, lead),
            "min_reward": Least(rewards.min(where=is_real, initial=jnp.inf), 1.0),
            "mean_reward": mean_of_groups(batch, rewards.mean(-1)),
            "max_reward": Greatest(rewards.max(where=is_real, initial=-jnp.inf), 1.0),
        }


def _with_scored_token(text: Example, pad_id: int | None) -> Example:
    """Marks the last token that is not the pad token, at which transformers reads the score."""
    position = int(np.flatnonzero(text.input_ids != pad_id).max(initial=0))
    places = np.arange(len(text.input_ids))
    return Example(text.input_ids, (places == position) & (places > 0), position)

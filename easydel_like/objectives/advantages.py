"""What the methods that learn from rewards share. NaN stands for a reward that was not given."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from easydel_like.config import RunConfig
from easydel_like.data import Group
from easydel_like.data.groups import Columns
from easydel_like.data.prompt_rows import read_prompt
from easydel_like.objectives.protocol import Method

SMALLEST_DEVIATION = 1e-4
Rewards = Float[np.ndarray, "prompts samples functions"]
PerSample = Float[np.ndarray, "prompts samples"]


class Advantages(NamedTuple):
    values: PerSample
    deviations: np.ndarray  # of each group's rewards, or of the round's where that divides them


def mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Returns the mean of the values that are not NaN, or NaN if there are none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis, keepdims=True) / count(values, axis)


def deviation(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Returns the sample standard deviation of the same values, or NaN if there are not two."""
    squares = np.nansum(np.square(values - mean(values, axis)), axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.sqrt(squares / np.maximum(count(values, axis) - 1, 0))


def count(values: np.ndarray, axis: int | None) -> np.ndarray:
    """Counts the values that are not NaN."""
    return (~np.isnan(values)).sum(axis, keepdims=True)


def standardised(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return (values - mean(values, axis)) / (deviation(values, axis) + SMALLEST_DEVIATION)


def total_rewards(rewards: Rewards, config: RunConfig) -> PerSample:
    """Returns each sample's weighted sum, or NaN if no function scored it."""
    weights = np.ones(rewards.shape[-1])  # an environment's own rewards come last
    weights[: len(config.reward_weights or ())] = config.reward_weights or ()
    weighted = rewards * weights
    return np.where(np.isnan(rewards).all(-1), np.nan, np.nansum(weighted, -1))


class RewardMethod(Method):
    """A method that reads prompts, and trains on the model's own answers by their rewards."""

    has_dropout = True

    @property
    def penalises_kl(self) -> bool:
        """Whether `advantages` needs each completion's log-ratio to the reference."""
        return False

    def examples(self, row: Columns) -> Group:
        return read_prompt(row)

    def advantages(self, rewards: Rewards, kl: PerSample, config: RunConfig) -> Advantages:
        """Returns a round's advantages. It runs on the host."""
        raise NotImplementedError

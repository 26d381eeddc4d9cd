"""From a round's rewards to its advantages. NaN stands for a reward that was not given."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from easydel_like.config import RunConfig

SMALLEST_DEVIATION = 1e-4
Rewards = Float[np.ndarray, "prompts samples functions"]
PerSample = Float[np.ndarray, "prompts samples"]


class Advantages(NamedTuple):
    values: PerSample
    deviations: np.ndarray  # of each group's rewards, or of the round's where that divides them


def mean(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Returns the mean of the values that are not NaN, or NaN if there are none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis, keepdims=True) / _count(values, axis)


def deviation(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    """Returns the sample standard deviation of the same values, or NaN if there are not two."""
    squares = np.nansum(np.square(values - mean(values, axis)), axis, keepdims=True)
    with np.errstate(invalid="ignore"):
        return np.sqrt(squares / np.maximum(_count(values, axis) - 1, 0))


def _count(values: np.ndarray, axis: int | None) -> np.ndarray:
    return (~np.isnan(values)).sum(axis, keepdims=True)


def _standardised(values: np.ndarray, axis: int | None = None) -> np.ndarray:
    return (values - mean(values, axis)) / (deviation(values, axis) + SMALLEST_DEVIATION)


def total_rewards(rewards: Rewards, config: RunConfig) -> PerSample:
    """Returns each sample's weighted sum, or NaN if no function scored it."""
    weighted = rewards * np.array(config.reward_weights or 1.0)
    return np.where(np.isnan(rewards).all(-1), np.nan, np.nansum(weighted, -1))


def group_relative(rewards: Rewards, config: RunConfig) -> Advantages:
    """Returns GRPO's advantages: how far each reward lies from the mean of its group."""
    totals = total_rewards(rewards, config)
    if config.multi_objective_aggregation == "normalize_then_sum":
        summed = np.nan_to_num(total_rewards(_standardised(rewards, axis=1), config))
        totals = np.where(np.isnan(totals), np.nan, summed)
        return Advantages(np.nan_to_num(_standardised(totals)), deviation(totals))
    values = totals - mean(totals, axis=1)
    deviations = deviation(totals, axis=None if config.scale_rewards == "batch" else 1)
    if config.scale_rewards != "none":
        values /= deviations + SMALLEST_DEVIATION
    return Advantages(np.nan_to_num(values), deviations)


def leave_one_out(rewards: Rewards, kl: PerSample, config: RunConfig) -> Advantages:
    """Returns RLOO's advantages: each reward, less its KL penalty, over the mean of the others."""
    totals = total_rewards(rewards, config)
    if config.reward_clip_range:
        totals = totals.clip(*config.reward_clip_range)
    totals = totals - config.beta * kl
    others = _count(totals, axis=1) - 1
    sum_of_others = np.nansum(totals, 1, keepdims=True) - totals
    values = totals - sum_of_others / np.where(others > 0, others, np.nan)
    if config.normalize_advantages:
        values = _standardised(values)
    return Advantages(np.nan_to_num(values), deviation(totals, axis=1))

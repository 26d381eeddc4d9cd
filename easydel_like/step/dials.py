"""The settings that a step takes as arguments, so that other values need no compilation."""

import math
from typing import NamedTuple, Self

import numpy as np
import optax
from jax.typing import ArrayLike

from easydel_core.schedules import Schedule, make_schedule
from easydel_like.config import RunConfig
from easydel_like.step.job import Job

DEFAULT_WARMUP_SHARE = 0.03
LONGEST_DEFAULT_WARMUP = 100


class Dials(NamedTuple):
    """They are Python's numbers, which JAX types weakly, so none widens a tensor's dtype."""

    schedule: optax.Schedule
    weight_decay: ArrayLike
    max_grad_norm: ArrayLike
    seed: ArrayLike  # of the dropout
    objective: dict[str, ArrayLike]  # by the name of its field

    @classmethod
    def of(cls, job: Job, total_steps: int) -> Self:
        config = job.config
        return cls(
            schedule_for(config, total_steps),
            float(config.weight_decay),
            float(config.max_grad_norm or math.inf),
            seed_of(config),
            job.objective_dials,
        )


def seed_of(config: RunConfig) -> np.int32:
    return np.uint32(config.seed).view(np.int32)


def warmup_steps(config: RunConfig, steps: int) -> int:
    if config.warmup_ratio:
        return math.ceil(round(config.warmup_ratio * steps, 6))
    is_unset = config.warmup_steps is None and config.warmup_ratio is None
    if is_unset and config.lr_scheduler != "constant":
        return min(LONGEST_DEFAULT_WARMUP, int(DEFAULT_WARMUP_SHARE * steps))
    return config.warmup_steps or 0


def schedule_for(config: RunConfig, steps: int) -> Schedule:
    """Returns the learning rate's schedule for a run of `steps` updates."""
    decay = config.lr_scheduler.removesuffix("_with_warmup")
    decay_steps = None
    if config.lr_scheduler == "warmup_stable_decay":
        decay = config.decay_type
        decay_steps = config.decay_steps or math.ceil(steps / 10)
    return make_schedule(
        config.learning_rate,
        steps,
        decay,
        warmup_steps=warmup_steps(config, steps),
        decay_steps=decay_steps,
        floor=config.min_lr_ratio,
    )

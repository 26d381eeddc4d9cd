"""How a run's examples become updates, and how many there are."""

import math

from easydel_core.errors import UserError
from easydel_like.batching.batches import Batches
from easydel_like.config import RunConfig
from easydel_like.config.section import MOST_STEPS
from easydel_like.data import Examples
from easydel_like.step.job import Job
from easydel_like.step.rounds import PromptBatches


def batches_of(job: Job, examples: Examples) -> Batches:
    """Returns the examples in the job's updates."""
    config = job.config
    if config.is_online:
        return PromptBatches(examples, job.round_size, config)
    return Batches(
        examples,
        sequence_len=config.sequence_len,
        rows_per_update=job.rows_per_update,
        packing=config.sample_packing,
        pad_to_sequence_len=config.pad_to_sequence_len,
        shuffle=config.shuffle,
        seed=config.seed,
        share_prompts=job.shares_prompts,
        reshuffle=not job.uses_mismatches,
        data_shards=job.data_shards,
        rows_per_micro_batch=job.rows_per_micro_batch,
    )


def total_steps(config: RunConfig, steps_per_epoch: int) -> int:
    """Counts a run's updates."""
    steps = config.max_steps or max(whole_steps(config.num_epochs * steps_per_epoch), 1)
    if steps > MOST_STEPS:
        raise UserError(
            f"The run would make {steps:,} updates, and the limit is {MOST_STEPS:,}. Lower "
            "num_epochs."
        )
    return steps


def whole_steps(steps: float) -> int:
    """Rounds up, but not for the error of a float: 0.1 * 30 is 3."""
    return math.ceil(round(steps, 6))

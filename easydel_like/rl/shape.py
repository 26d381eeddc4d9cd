"""The shape that holds any update of completions. Those of a prompt follow it, and share it."""

import dataclasses
import math

import numpy as np

from easydel_like.batching.batch import BatchShape
from easydel_like.batching.packing import row_length_for
from easydel_like.objectives.ratios import ADVANTAGE, MEAN_LENGTH, OLD_LOG_PROB
from easydel_like.step.job import Job
from easydel_like.step.rounds import RoundSize

# A device's tokens in a micro-batch, unless one completion has more. It is enough to hide the
# gathering of weights, and no more: micro-batches that short completions leave empty are skipped.
TOKENS_ON_A_DEVICE = 4096


def shape_for(job: Job, size: RoundSize, longest_prompt: int, longest: int) -> BatchShape:
    """Returns the shape that holds any update, for sequences of at most `longest` tokens."""
    per_device = math.ceil(job.rows_per_micro_batch / job.data_shards)
    shared = longest_prompt - 1 if job.shares_prompts and not job.config.has_own_prompts else 0
    fitting = max((TOKENS_ON_A_DEVICE - shared) // (longest - shared), 1)
    rows_of_a_prompt = math.ceil(size.samples / min(fitting, per_device))
    in_a_row = math.ceil(size.samples / rows_of_a_prompt)
    length = row_length_for(shared + in_a_row * (longest - shared))

    def rows_needed(first: int) -> int:
        prompts = np.arange(first, first + size.per_update) // size.samples
        return int(np.ceil(np.bincount(prompts) / in_a_row).sum())

    rows = max(rows_needed(update * size.per_update) for update in range(size.samples))
    if job.config.has_own_prompts:
        # Equal prompts are packed together all the same, and any two rows hold more than one could.
        rows = min(2 * size.per_update // (in_a_row + 1) + 1, size.per_update)
    rows_on_a_device = max(min(per_device // in_a_row, TOKENS_ON_A_DEVICE // length), 1)
    names = [ADVANTAGE, MEAN_LENGTH] if job.config.has_rewards else []
    if size.steps > 1:
        names.append(OLD_LOG_PROB)
    shape = dataclasses.replace(
        BatchShape.holding(rows, length, job.mesh, rows_on_a_device * job.data_shards),
        extra_names=tuple(sorted(names)),
        shares_prompts=job.shares_prompts,
        has_spare_rows=True,
    )
    return job.with_room_for_any_images(shape)

"""A job's updates from a stream. Their shape follows from the configuration, not from the data."""

import array
import dataclasses
import itertools
import math
from typing import Any

from easydel_core.errors import UserError
from easydel_like.batching.batch import BatchShape
from easydel_like.batching.batches import Batches
from easydel_like.batching.mismatches import mismatched_update
from easydel_like.batching.rows import Update, packed
from easydel_like.batching.streamed import StreamedUnits
from easydel_like.data import Examples
from easydel_like.data.streams import Stream
from easydel_like.step.job import Job
from easydel_like.step.source import Policy, extra_names


class StreamedBatches:
    """Is `Batches` for a stream, whose steps must be asked for in order. It is all one epoch.

    In an online run, an update holds the prompts of the step's round.
    """

    common_prefix = 0

    def __init__(self, job: Job, stream: Stream) -> None:
        config = job.config
        assert config.max_steps
        self.steps_per_epoch = config.max_steps
        self._job = job
        self._packs_blocks = config.sample_packing and not config.is_online
        self.length = config.sequence_len * job.layout.size
        per_draw, self._steps_a_draw = job.rows_per_update, 1
        if config.is_online:
            per_draw, self._steps_a_draw = job.round_size.prompts, job.round_size.steps
        self._units = StreamedUnits(stream, self._units_of, per_draw, self._draws(config.max_steps))
        self.efficiency = self._units.first.efficiency
        self._first_step = 0
        self._sizes = array.array("i")  # the groups in each draw since then

    def update(self, step: int) -> Update:
        number = step // self._steps_a_draw
        units = self._units.draw(number)
        groups = [group for unit in units for group in unit]
        self._sizes.append(len(groups))
        if self._packs_blocks or self._job.config.is_online:
            ends = itertools.accumulate(map(len, units), initial=0)
            update = Update(groups.__getitem__, [range(*x) for x in itertools.pairwise(ends)])
        else:
            update = packed(groups, self.length, self._job.shares_prompts)
        return update._replace(metrics=self._units.counts(number + 1))

    def examples_in(self, step: int) -> int:
        """Returns how many groups or completions a step of this attempt took."""
        if self._job.config.is_online:
            return self._job.rows_per_update
        return self._sizes[step - self._first_step]

    def place(self, step: int) -> dict[str, Any]:
        """Returns what the checkpoint of a step must hold for `go_to`."""
        return self._units.place(self._draws(step))

    def go_to(self, step: int, place: dict[str, Any] | None) -> None:
        self._units.go_to(self._draws(step), place)
        self._first_step = step
        del self._sizes[:]

    def _draws(self, steps: int) -> int:
        return math.ceil(steps / self._steps_a_draw)

    def _units_of(self, examples: Examples) -> Batches:
        config = self._job.config
        return Batches(
            examples,
            sequence_len=self.length,
            rows_per_update=1,
            packing=self._packs_blocks,
            pad_to_sequence_len=True,
            shuffle=config.shuffle,
            seed=config.seed,
            share_prompts=self._job.shares_prompts,
        )


class StreamedSource:
    """The updates of a streamed run that is not online."""

    reads_weights = False

    def __init__(self, job: Job, batches: StreamedBatches) -> None:
        _refuse_what_needs_all_rows(job)
        self._job = job
        self._batches = batches
        rows = job.rows_per_update
        shape = dataclasses.replace(
            BatchShape.holding(rows, batches.length, job.mesh, job.rows_per_micro_batch),
            group_size=job.layout.size,
            extra_names=extra_names(job, job.layout, has_weights=True),  # a late row may have some
            shares_prompts=job.shares_prompts,
            has_spare_rows=not job.config.sample_packing and not job.uses_mismatches,
        )
        shape = job.with_room_for_any_images(shape)
        apart = dataclasses.replace(shape, shares_prompts=False)
        self.shape = dataclasses.replace(shape, mismatched=apart if job.uses_mismatches else None)

    def update(self, step: int, policy: Policy) -> Update:
        update = self._batches.update(step)
        if not self._job.uses_mismatches:
            return update
        groups = [update.group_at(index) for index in range(self._job.rows_per_update)]
        return update._replace(mismatched=mismatched_update(groups, self._batches.length))

    def state(self, step: int) -> None:
        return None


def _refuse_what_needs_all_rows(job: Job) -> None:
    if job.precomputes_reference:
        raise UserError(
            "precompute_ref_log_probs scores all rows before training, and a stream's are not "
            "known by then. Remove it, or store the data."
        )
    if job.uses_mismatches and job.config.sample_packing:
        raise UserError(
            "On a stream, the KL term pairs each prompt with another answer of its update. Set "
            "sample_packing: false, or store the data."
        )

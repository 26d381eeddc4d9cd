"""Where a run's updates come from, and the source whose groups are stored."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from easydel_core.lora import Tree
from easydel_like.batching.batch import BatchShape
from easydel_like.batching.batches import Batches
from easydel_like.batching.mismatches import MismatchedBatches
from easydel_like.batching.rows import Update
from easydel_like.console import progress
from easydel_like.data.example import WEIGHT, ExampleGroup, GroupLayout
from easydel_like.objectives.models import precomputed_names
from easydel_like.step.job import Job
from easydel_like.step.other_models import OtherModels
from easydel_like.step.other_weights import OtherWeights
from easydel_like.step.scoring import Scorer

MOST_ROWS_SEARCHED = 10**6


class Policy(Protocol):
    """The arrays that a source may read. A learner is one."""

    @property
    def params(self) -> Tree: ...

    @property
    def others(self) -> OtherModels: ...


class Source(Protocol):
    """A run's updates, stored or sampled. Every host calls it together."""

    shape: BatchShape
    reads_weights: bool  # so an update cannot be made before the last one is over

    def update(self, step: int, policy: Policy) -> Update:
        """Returns the groups that follow so many steps."""

    def state(self, step: int) -> str | None:
        """Returns what that step's checkpoint must hold for the source to go on."""


class StoredSource:
    """The first `steps` updates of stored groups, which depend on the step alone."""

    shape: BatchShape
    reads_weights = False

    def __init__(
        self, job: Job, batches: Batches | MismatchedBatches, steps: int, rows_per_micro_batch: int
    ) -> None:
        self.batches = batches
        self.steps = steps
        self._job = job
        self._mismatched = None
        if job.uses_mismatches and isinstance(batches, Batches):
            mismatched = MismatchedBatches(batches, job.config.sequence_len)
            self._mismatched = StoredSource(job, mismatched, steps, rows_per_micro_batch)
        examples = batches.examples
        self.shape = dataclasses.replace(
            BatchShape.holding(*batches.shape(steps), job.mesh, rows_per_micro_batch),
            group_size=examples.layout.size,
            extra_names=extra_names(job, examples.layout, examples.has_weights),
            shares_prompts=batches.shares_prompts,
            shares_prefix=bool(batches.common_prefix),
            mismatched=self._mismatched.shape if self._mismatched else None,
            has_spare_rows=batches.has_spare_rows,
        )
        if examples.has_images:
            most = most_image_tokens(batches, steps, self.shape, job.data_shards)
            self.shape = self.shape.with_room_for_images(job.arch.tower, job.mesh, most)
        self._reference_scores: Mapping[str, np.ndarray] = {}

    def update(self, step: int, policy: Policy) -> Update:
        precompute_reference([self], policy)
        update = self.batches.update(step)

        def with_scores(index: int) -> ExampleGroup:
            group = update.group_at(index)
            scores = {name: each[index] for name, each in self._reference_scores.items()}
            return group._replace(extras={**group.extras, **scores})

        mismatched = self._mismatched.update(step, policy) if self._mismatched else None
        return update._replace(group_at=with_scores, mismatched=mismatched)

    def state(self, step: int) -> None:
        return None

    @property
    def needs_reference(self) -> bool:
        return self._job.precomputes_reference and not self._reference_scores

    def score_with(self, params: Tree, reference: OtherWeights) -> None:
        """Runs the reference on the first epoch, which has every group that the source gives."""
        score = Scorer(self._job, "reference")
        shape = dataclasses.replace(self.shape, extra_names=())
        sums = np.full((len(self.batches.examples), shape.group_size), np.nan, np.float32)
        steps = min(self.steps, self.batches.steps_per_epoch)
        with progress("Scoring with the reference", steps, " batches") as bar:
            for step in range(steps):
                for index, each in score(
                    params, reference, self.batches.update(step), shape
                ).items():
                    sums[index] = [log_probs.sum(dtype=np.float64) for log_probs in each]
                bar.update()
        self._reference_scores = dict(zip(precomputed_names(shape.group_size), sums.T, strict=True))
        if self._mismatched:
            self._mismatched.score_with(params, reference)


def precompute_reference(sources: Iterable[StoredSource], policy: Policy) -> None:
    """Scores the sources with the reference, if their job asks for that, and frees it again."""
    if pending := [source for source in sources if source.needs_reference]:
        reference = OtherWeights(reference=policy.others.load_reference())
        for source in pending:
            source.score_with(policy.params, reference)


def most_image_tokens(
    batches: Batches | MismatchedBatches, steps: int, shape: BatchShape, shards: int
) -> int | None:
    """Returns the most placeholders in a micro-batch's data shard, unless the run is too long."""
    if steps * shape.micro_batches * shape.rows > MOST_ROWS_SEARCHED:
        return None
    # A group's answers follow one copy of its images, if they share their prompt.
    tokens = batches.examples.image_tokens // (shape.group_size if shape.shares_prompts else 1)
    most = 0
    for step in range(steps):
        by_row = [tokens[np.asarray(row)].sum() for row in batches.update(step).rows]
        by_shard = np.add.reduceat(by_row, range(0, len(by_row), shape.rows // shards))
        most = max(most, int(by_shard.max()))
    return most


def extra_names(job: Job, layout: GroupLayout, has_weights: bool = False) -> tuple[str, ...]:
    """Returns the keys of the extras in a batch of such groups, sorted."""
    precomputed = precomputed_names(layout.size) if job.precomputes_reference else []
    return tuple(sorted([*layout.extra_names, *precomputed, *([WEIGHT] if has_weights else [])]))


def longest_shape(job: Job) -> BatchShape:
    """Returns the shape of a job's stored updates, if all examples are as long as they may be."""
    config = job.config
    length = config.sequence_len * (1 if config.sample_packing else job.layout.size)
    shape = dataclasses.replace(
        BatchShape.holding(job.rows_per_update, length, job.mesh, job.rows_per_micro_batch),
        group_size=job.layout.size,
        extra_names=extra_names(job, job.layout),
        shares_prompts=job.shares_prompts,
    )
    shape = job.with_room_for_any_images(shape)
    return dataclasses.replace(shape, mismatched=shape if job.uses_mismatches else None)

"""Loading a job's reference and teacher, and scoring data with a reference that is then freed."""

import dataclasses
from collections.abc import Iterable
from functools import partial
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.assembly import first_weights
from easydel_like.assembly.source import ModelSource
from easydel_like.assembly.weights import Checksums
from easydel_like.console import progress
from easydel_like.data import Batch
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.models import precomputed_names
from easydel_like.runtime.chips import compiler_options
from easydel_like.step.feed import Feed, device_batch
from easydel_like.step.forward import token_batch
from easydel_like.step.job import Job
from easydel_like.step.other_weights import OtherWeights, bind

FIRST_WEIGHTS = "base_model or lora_model_dir"  # the keys that they come from


class OtherModels:
    """A job's models that never change. It reads each when it is first needed.

    Args:
      job: Says which there are.
      source: Where the trained model started from.
      checksums: What they must be, by the key that names each, as an earlier attempt recorded.

    Attributes:
      checksums: Those that were given, and those of the models that have been read since.
    """

    def __init__(self, job: Job, source: ModelSource, checksums: Checksums | None = None) -> None:
        self._job = job
        self._source = source
        self.checksums = dict(checksums or {})
        self._weights: OtherWeights | None = None
        self._scored: WeakKeyDictionary[Feed, Feed] = WeakKeyDictionary()

    @property
    def weights(self) -> OtherWeights:
        """What the step and the evaluator read. A precomputed reference is not among it."""
        if self._weights is None:
            job = self._job
            holds_reference = job.uses_reference and not job.precomputes_reference
            self._weights = OtherWeights(
                reference=self._load_reference() if holds_reference else None,
                teacher=self._load("teacher_model") if job.config.teacher_model else None,
            )
        return self._weights

    def precompute(self, feeds: Iterable[Feed], params: Tree) -> None:
        """Scores the feeds with the reference, if the job asks for that, and frees it again.

        Of `params`, which are the policy's, only the frozen weights are read.
        """
        pending = [feed for feed in feeds if feed not in self._scored]
        if self._job.precomputes_reference and pending:
            others = OtherWeights(reference=self._load_reference())
            for feed in pending:
                self._scored[feed] = _with_reference_scores(self._job, params, others, feed)

    def scored(self, feed: Feed, params: Tree) -> Feed:
        """Returns the feed with the reference's scores, if they are precomputed."""
        self.precompute([feed], params)
        return self._scored.get(feed, feed)

    def _load_reference(self) -> Tree:
        if "ref_model" in self._job.frozen_models:
            return self._load("ref_model")
        tensors, checksums = first_weights.load(self._job.spec, self._source)
        self._check(FIRST_WEIGHTS, checksums)
        return tensors

    def _load(self, key: str) -> Tree:
        weights = self._job.frozen_models[key].load()
        self._check(key, weights.base_checksums)
        return weights.frozen

    def _check(self, key: str, checksums: Checksums) -> None:
        found = sum(checksums.values())
        if self.checksums.setdefault(key, found) != found:
            raise UserError(
                f"The weights in {key} are not those that this run has been compared with so far. "
                "Put the originals back, or start in a new output_dir."
            )


def _reference_log_probs(
    job: Job, group_size: int, params: Tree, others: OtherWeights, batch: Batch
) -> Float[Array, "micro_batches rows groups group_size"]:
    def score(rows: TokenBatch) -> Float[Array, "rows groups group_size"]:
        return rows.sum_per_sequence(bind(job, params, others).reference(rows).log_probs())

    return jax.lax.map(score, token_batch(job, batch, group_size))


def _with_reference_scores(job: Job, params: Tree, others: OtherWeights, feed: Feed) -> Feed:
    """Runs the reference on the feed's first epoch, which has every example that it will give."""
    batches = feed.batches
    score = jax.jit(
        partial(_reference_log_probs, job, batches.group_size),
        out_shardings=NamedSharding(job.mesh, PartitionSpec()),
        compiler_options=compiler_options(job.mesh),
    )
    scores = np.full((len(batches.examples), batches.group_size), np.nan, np.float32)
    steps = min(feed.steps, batches.steps_per_epoch)
    with progress("Scoring with the reference", steps, " batches") as bar:
        for step in range(steps):
            batch = device_batch(batches, step, feed.shape, job.mesh)
            with jax.set_mesh(job.mesh):
                by_row = np.concatenate(jax.device_get(score(params, others, batch)))
            for members, groups in zip(batches.layout(step), by_row, strict=False):
                scores[members] = groups[: len(members)]
            bar.update()
    numbers = dict(zip(precomputed_names(batches.group_size), scores.T, strict=True))
    mismatched = feed.mismatched and _with_reference_scores(job, params, others, feed.mismatched)
    return dataclasses.replace(feed, batches=batches.with_numbers(numbers), mismatched=mismatched)

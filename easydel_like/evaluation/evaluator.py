"""Evaluation on held-out data and on tasks."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from easydel_core.errors import UserError
from easydel_core.lora import Tree, merge
from easydel_core.mesh import round_up
from easydel_like.console import progress
from easydel_like.data import Batch, Batches, Examples
from easydel_like.evaluation.answer_tasks import AnswerTask
from easydel_like.evaluation.tasks import Task
from easydel_like.objectives.models import BoundModel
from easydel_like.online.rewards import TrainerState
from easydel_like.online.rollouts import Current, Rollouts
from easydel_like.reporting.callback import Record
from easydel_like.runtime.chips import compiler_options
from easydel_like.runtime.interruption import heed_signals
from easydel_like.step.feed import BatchShape, Feed
from easydel_like.step.forward import (
    Totals,
    forward,
    only_micro_batch,
    token_batch,
    with_mismatch_means,
)
from easydel_like.step.job import Job
from easydel_like.step.other_models import OtherModels
from easydel_like.step.other_weights import OtherWeights, abstract_others
from easydel_like.step.records import totals_record

Result = TypeVar("Result")


def _totals(job: Job, group_size: int, params: Tree, others: OtherWeights, batch: Batch) -> Totals:
    rows = token_batch(job, batch, group_size)
    rows = with_mismatch_means(job, params, others, rows, batch.mismatched)
    if len(rows.mask) == 1:
        return forward(job, params, others, only_micro_batch(rows))
    return jax.lax.map(partial(forward, job, params, others), rows).joined()


def _row_log_probs(job: Job, params: Tree, batch: Batch) -> Float[Array, " rows"]:
    rows = only_micro_batch(token_batch(job, batch, group_size=1))
    return BoundModel(job.spec, params)(rows).log_probs().sum(-1)


class Evaluator:
    """Measures a job's objective on held-out examples, and its score on tasks.

    An online job's held-out examples are prompts, which `rollouts` answers.
    """

    def __init__(
        self,
        job: Job,
        examples: Examples | None,
        tasks: Sequence[Task | AnswerTask] = (),
        rollouts: Rollouts | None = None,
    ) -> None:
        names = Counter(task.metric_name for task in tasks)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise UserError(
                f"Two of eval_tasks would both be logged as {repeated[0]}. Give each a label."
            )
        self._job = job
        self._examples = examples
        self._rollouts = rollouts
        self._tasks = {task.metric_name: task for task in tasks}
        rows = (job.config.eval_batch_size or 0) * job.data_shards or job.rows_per_micro_batch
        self._rows = round_up(rows, job.data_shards)
        # Mismatches are measured over a batch, so it must be an update's size whatever the mesh.
        self._rows_per_batch = job.rows_per_update if job.uses_mismatches else self._rows
        jit = partial(
            jax.jit,
            out_shardings=NamedSharding(job.mesh, PartitionSpec()),
            compiler_options=compiler_options(job.mesh),
        )
        self._totals = jit(partial(_totals, job, examples.group_size if examples else 1))
        self._row_log_probs = jit(partial(_row_log_probs, job))

    @property
    def has_data(self) -> bool:
        return self._examples is not None or bool(self._tasks)

    def measures(self, metric: str) -> bool:
        """Whether an evaluation gives this metric."""
        if metric in self._tasks:
            return True
        return self._examples is not None and (metric == "eval_loss" or metric in self.metric_names)

    @cached_property
    def metric_names(self) -> list[str]:
        """All that an evaluation gives. The objective is traced to find its names."""
        source = self._rollouts or self.held_out
        if source is None:
            return list(self._tasks)
        job = self._job
        batch = source.shape.abstract(job.mesh)
        with jax.set_mesh(job.mesh):
            shapes = self._totals.eval_shape(merge(*job.spec.abstract), abstract_others(job), batch)
        record = totals_record(job, jax.tree.map(lambda _: 1.0, shapes))
        names = [*(self._rollouts.metric_names if self._rollouts else ()), *record]
        return [*(f"eval_{name}" for name in names), *self._tasks]

    def fingerprint(self, metric: str) -> str | None:
        """Returns a hash of what a metric is measured on, or None if there is nothing."""
        if task := self._tasks.get(metric):
            facts = task.facts
        elif self._examples is not None:
            most_rows = (self._job.config.max_eval_steps or 0) * self._rows_per_batch
            facts = f"{self._examples.fingerprint} {most_rows}"
        else:
            return None
        return hashlib.sha256(facts.encode()).hexdigest()[:32]

    def __call__(
        self,
        params: Tree,
        others: OtherModels,
        state: TrainerState = TrainerState(),  # noqa: B008
    ) -> Record:
        """Returns the `eval_` metrics."""
        record: Record = {}
        if self._examples is not None:
            measured = self._measure_held_out(params, others, state)
            record = {f"eval_{name}": value for name, value in measured.items()}
        for name, task in self._tasks.items():
            if isinstance(task, AnswerTask):
                record |= task.score(self._job, params, state)
                continue
            feed = self._task_feed(task.examples)
            score_rows = partial(self._row_log_probs, params)
            rows = self._run(score_rows, feed.batch, feed.steps)
            record[name] = task.score(np.concatenate(rows)[: len(task.examples)])
        return record

    def _measure_held_out(self, params: Tree, others: OtherModels, state: TrainerState) -> Record:
        record: Record = {}
        batch_at: Callable[[int], Batch]
        if self._rollouts is None:
            assert self.held_out is not None
            feed = others.scored(self.held_out, params)
            batch_at = feed.batch
            steps = feed.steps
        else:
            drawn = self._rollouts.draw_all(Current(params, others.weights, state))
            record = drawn.metrics
            batch_at = partial(self._rollouts.batch, drawn)
            steps = self._rollouts.updates_in(drawn)
        compute = partial(self._totals, params, others.weights)
        each = self._run(compute, batch_at, steps)
        totals = jax.tree.map(lambda *parts: np.array(parts, np.float64), *each).joined()
        return record | totals_record(self._job, totals)

    @cached_property
    def held_out(self) -> Feed | None:
        """The batches of the held-out examples, unless they have to be sampled."""
        if self._examples is None or self._rollouts:
            return None
        job = self._job
        config = job.config
        packing = config.eval_sample_packing
        batches = Batches(
            self._examples,
            sequence_len=config.sequence_len,
            rows_per_update=self._rows_per_batch,
            packing=config.sample_packing if packing is None else packing,
            pad_to_sequence_len=config.pad_to_sequence_len,
            shuffle=False,
            seed=0,
            share_prompts=job.shares_prompts,
            data_shards=job.data_shards,
        )
        steps = min(batches.steps_per_epoch, config.max_eval_steps or batches.steps_per_epoch)
        return Feed.of(job, batches, steps, self._rows)

    def _task_feed(self, examples: Examples) -> Feed:
        """Returns batches with one example in each row."""
        batches = Batches(
            examples,
            sequence_len=int(examples.lengths.max()),
            rows_per_update=self._rows,
            packing=False,
            pad_to_sequence_len=True,
            shuffle=False,
            seed=0,
        )
        mesh = self._job.mesh
        steps = batches.steps_per_epoch
        return Feed(batches, BatchShape.of(batches, steps, mesh, self._rows), steps, mesh)

    def _run(
        self,
        compute: Callable[[Batch], Result],
        batch_at: Callable[[int], Batch],
        steps: int,
    ) -> list[Result]:
        """Computes on each batch. Results are fetched one batch late, so the devices never wait."""
        mesh = self._job.mesh
        fetched: list[Result] = []
        pending: list[Result] = []
        with progress("Evaluating", steps, " batches") as bar:
            bar.leave = False
            for step in range(steps):
                heed_signals()
                batch = batch_at(step)
                with jax.set_mesh(mesh):
                    latest = compute(batch)
                fetched += jax.device_get(pending)
                pending = [latest]
                bar.update()
        return fetched + jax.device_get(pending)

"""Evaluation on held-out data and on tasks."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from easydel_core.errors import UserError
from easydel_core.lora import Tree, merge
from easydel_core.mesh import round_up
from easydel_like.batching.batch import Batch, BatchShape
from easydel_like.batching.batches import Batches
from easydel_like.batching.rows import Update, device_batch
from easydel_like.console import progress
from easydel_like.data import Examples
from easydel_like.evaluation.answer_tasks import AnswerTask
from easydel_like.evaluation.intervals import Estimate
from easydel_like.evaluation.outcome import Evaluation
from easydel_like.evaluation.tasks import Task
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.metrics import Greatest, Least
from easydel_like.objectives.protocol import Mean
from easydel_like.reporting.metric_names import EVALUATION
from easydel_like.rl.reward_functions import TrainerState
from easydel_like.rl.rollouts import Rollouts
from easydel_like.runtime.chips import compiler_options
from easydel_like.runtime.interruption import heed_signals
from easydel_like.runtime.reuse import reused
from easydel_like.step.forward import (
    Totals,
    forward,
    loss_terms,
    only_micro_batch,
    token_batch,
    with_mismatch_means,
)
from easydel_like.step.job import Job
from easydel_like.step.other_weights import OtherWeights, abstract_others, bind
from easydel_like.step.records import totals_record
from easydel_like.step.scoring import Scorer
from easydel_like.step.source import Policy, StoredSource


def _totals(
    job: Job,
    group_size: int,
    params: Tree,
    others: OtherWeights,
    batch: Batch,
    dials: Mapping[str, ArrayLike],
) -> Totals:
    job = job.with_dials(dials)

    def measure(rows: TokenBatch) -> Totals:
        return forward(job, bind(job, params, others), rows)

    rows = token_batch(job, batch, group_size)
    rows = with_mismatch_means(job, params, others, rows, batch.mismatched)
    if len(rows.mask) == 1:
        return measure(only_micro_batch(rows))
    return jax.lax.map(measure, rows).joined()


def _named(metrics: Mapping[str, Any]) -> dict[str, Any]:
    return {EVALUATION + name: value for name, value in metrics.items()}


def _estimates(by_batch: Mapping[str, Mean]) -> dict[str, Estimate]:
    """Returns the objective's means, with the batches as their units."""
    means = {
        name: Estimate.of_ratio(mean.total, mean.weight)
        for name, mean in by_batch.items()
        if not isinstance(mean, Greatest | Least)
    }
    terms = [(x, means[name]) for name, x in loss_terms(by_batch).items() if name in means]
    return means | {"loss": Estimate.of_sum(terms)}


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
        self._scorer = Scorer(job)

    @cached_property
    def _totals(self) -> jax.stages.Wrapped:
        job = self._job
        group_size = self._examples.layout.size if self._examples else 1
        return reused(
            ("evaluation", job.program_key, group_size),
            lambda: jax.jit(
                partial(_totals, job, group_size),
                out_shardings=NamedSharding(job.mesh, PartitionSpec()),
                compiler_options=compiler_options(job.mesh),
            ),
        )

    @property
    def has_data(self) -> bool:
        return self._examples is not None or bool(self._tasks)

    def require_data(self) -> None:
        if not self.has_data:
            raise UserError(
                "There is nothing to evaluate on. Set test_datasets, val_set_size or eval_tasks."
            )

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
        weights = (merge(*job.spec.abstract), abstract_others(job))
        with jax.set_mesh(job.mesh):
            shapes = jax.eval_shape(self._totals, *weights, batch, job.objective_dials)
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

    def __call__(self, policy: Policy, state: TrainerState) -> Evaluation:
        """Measures the weights. The metrics' names start with `eval_`."""
        parts = [self._measure_held_out(policy, state)] if self._examples is not None else []
        for task in self._tasks.values():
            if isinstance(task, AnswerTask):
                parts.append(task.score(self._job, policy.params, state))
            else:
                parts.append(task.score(self._log_probs(task.examples, policy.params)))
        return Evaluation.joined(parts, self.fingerprint("eval_loss"))

    def _measure_held_out(self, policy: Policy, state: TrainerState) -> Evaluation:
        if rollouts := self._rollouts:
            drawn = rollouts.draw_all(policy, state)
            updates = (rollouts.update(drawn, n) for n in range(rollouts.updates_in(drawn)))
            measured = self._measure(updates, rollouts.updates_in(drawn), rollouts.shape, policy)
            estimates = {}  # each model's batches hold its own answers, so only rewards pair up
            if drawn.rewards is not None:  # a prompt's completions are not independent
                sums = np.nansum(drawn.rewards, 1), np.isfinite(drawn.rewards).sum(1)
                estimates["reward"] = Estimate.of_ratio(*sums)
            return Evaluation(_named(drawn.metrics) | measured.record, _named(estimates), {})
        source = self.held_out
        assert source is not None
        updates = (source.update(step, policy) for step in range(source.steps))
        return self._measure(updates, source.steps, source.shape, policy)

    def _measure(
        self, updates: Iterable[Update], count: int, shape: BatchShape, policy: Policy
    ) -> Evaluation:
        """Totals are fetched one batch late, so the devices never wait."""
        mesh = self._job.mesh
        fetched: list[Totals] = []
        pending: list[Totals] = []
        with progress("Evaluating", count, " batches") as bar:
            bar.leave = False
            for update in updates:
                heed_signals()
                inputs = (policy.params, policy.others.weights, device_batch(update, shape, mesh))
                with jax.set_mesh(mesh):
                    latest = self._totals(*inputs, self._job.objective_dials)
                fetched += jax.device_get(pending)
                pending = [latest]
                bar.update()
        each = fetched + jax.device_get(pending)
        by_batch = jax.tree.map(lambda *parts: np.array(parts, np.float64), *each)
        record = totals_record(self._job, by_batch.joined())
        return Evaluation(_named(record), _named(_estimates(by_batch.metrics)), {})

    @cached_property
    def held_out(self) -> StoredSource | None:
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
        return StoredSource(job, batches, steps, self._rows)

    def _log_probs(self, examples: Examples, params: Tree) -> np.ndarray:
        """Returns the sum of each example's log-probabilities."""
        batches = Batches(
            examples,
            sequence_len=int(examples.lengths.max()),
            rows_per_update=self._rows,
            packing=False,
            pad_to_sequence_len=True,
            shuffle=False,
            seed=0,
        )
        shape = BatchShape.holding(*batches.shape(1), self._job.mesh, self._rows)
        sums = np.zeros(len(examples))
        with progress("Evaluating", batches.steps_per_epoch, " batches") as bar:
            bar.leave = False
            for step in range(batches.steps_per_epoch):
                scores = self._scorer(params, OtherWeights(), batches.update(step), shape)
                sums[list(scores)] = [log_probs.sum() for [log_probs] in scores.values()]
                bar.update()
        return sums

"""Evaluation on held-out data and on multiple-choice tasks."""

import dataclasses
import hashlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from easydel_core.errors import UserError, did_you_mean
from easydel_core.lora import Tree
from easydel_core.mesh import round_up
from easydel_like.config import RunConfig
from easydel_like.console import progress
from easydel_like.data import Batch, Batches, Examples
from easydel_like.reporting.callback import Record
from easydel_like.training.chips import compiler_options
from easydel_like.training.feed import BatchShape, device_batch
from easydel_like.training.job import Job
from easydel_like.training.objective import Sums, measure, passes_of
from easydel_like.training.records import loss_record
from easydel_like.training.tasks import Task

LOSS_METRICS = ("loss", "cross_entropy", "perplexity", "accuracy")


def _evaluation_step(job: Job, params: Tree, batch: Batch) -> tuple[Sums, jax.Array]:
    return measure(job, params, jax.tree.map(lambda x: x[0], passes_of(job, batch)))


class Evaluator:
    def __init__(self, job: Job, examples: Examples | None, tasks: list[Task]) -> None:
        self._job, self._examples, self._tasks = job, examples, tasks
        for name in filter(lambda name: self.metric_names.count(name) > 1, self.metric_names):
            raise UserError(f"Two of eval_tasks would both be logged as {name}. Give each a label.")
        self._rows = round_up((job.config.eval_batch_size or 0) * job.data_shards or job.rows_per_pass, job.data_shards)
        self._step = jax.jit(
            partial(_evaluation_step, job),
            out_shardings=NamedSharding(job.mesh, PartitionSpec()),
            compiler_options=compiler_options(job.mesh),
        )

    @property
    def metric_names(self) -> list[str]:
        names = [f"eval_{name}" for name in LOSS_METRICS] if self._examples is not None else []
        return names + [task.metric_name for task in self._tasks]

    def fingerprint(self, metric: str) -> str | None:
        """Returns a hash of what a metric is measured on, or None if it is not measured."""
        if metric not in self.metric_names:
            return None
        task = next((task for task in self._tasks if task.metric_name == metric), None)
        if task:
            facts = f"{task.examples.fingerprint} {task.answers}"
        else:
            assert self._examples is not None
            most_rows = (self._job.config.max_eval_steps or 0) * self._rows
            facts = f"{self._examples.fingerprint} {most_rows}"
        return hashlib.sha256(facts.encode()).hexdigest()[:32]

    def __call__(self, params: Tree, between_batches: Callable[[], None] = lambda: None) -> Record:
        """`between_batches` may raise, to abandon the evaluation."""
        config, record = self._job.config, {}
        if self._examples is not None:
            packing = config.sample_packing if config.eval_sample_packing is None else config.eval_sample_packing
            batches = self._batches(self._examples, config.sequence_len, packing, config.pad_to_sequence_len)
            results = self._run(
                params, between_batches, batches, min(batches.steps_per_epoch, config.max_eval_steps or 2**62)
            )
            totals = Sums(*np.array([sums for sums, _ in results], np.float64).sum(0))
            record = {f"eval_{name}": value for name, value in loss_record(self._job, totals).items()}
        for task in self._tasks:
            batches = self._batches(task.examples, int(task.examples.lengths.max()), False, True)
            per_row = np.concatenate(
                [rows for _, rows in self._run(params, between_batches, batches, batches.steps_per_epoch)]
            )
            record[task.metric_name] = task.score(-per_row[: len(task.examples)])
        return record

    def _batches(self, examples: Examples, length: int, packing: bool, padded: bool) -> Batches:
        return Batches(
            examples, sequence_len=length, rows_per_update=self._rows, packing=packing, pad_to_sequence_len=padded,
            shuffle=False, seed=0,
        )  # fmt: skip

    def _run(self, params: Tree, between_batches: Callable[[], None], batches: Batches, steps: int) -> list[Any]:
        mesh = self._job.mesh
        results: list[Any] = []
        pending: list[Any] = []
        shape = BatchShape.holding(*batches.shape(steps), mesh, self._rows)
        with progress("Evaluating", steps, " batches") as bar:
            bar.leave = False
            for step in range(steps):
                between_batches()
                batch = device_batch(batches, step, shape, mesh)
                with jax.set_mesh(mesh):
                    latest = self._step(params, batch)
                results += jax.device_get(pending)
                pending = [latest]
                bar.update()
        return results + jax.device_get(pending)


@dataclasses.dataclass
class Best:
    """The best evaluation so far. It is saved with each checkpoint."""

    value: float | None = None
    step: int | None = None
    evaluations_since: int = 0

    @staticmethod
    def metric(config: RunConfig) -> str:
        return "eval_" + config.metric_for_best_model.removeprefix("eval_")

    @classmethod
    def check(cls, config: RunConfig, names: list[str]) -> None:
        if (config.early_stopping_patience or config.load_best_model_at_end) and cls.metric(config) not in names:
            raise UserError(
                f"early_stopping_patience and load_best_model_at_end follow {cls.metric(config)}, which this run does "
                f"not measure.{did_you_mean(cls.metric(config), names)} Check metric_for_best_model, val_set_size "
                "and eval_strategy."
            )

    def update(self, config: RunConfig, record: Record) -> None:
        name = self.metric(config)
        if name not in record:
            return
        greater = config.greater_is_better
        sign = 1 if (not name.endswith(LOSS_METRICS[:3]) if greater is None else greater) else -1
        if math.isfinite(record[name]) and (self.value is None or sign * record[name] > sign * self.value):
            self.value, self.step, self.evaluations_since = record[name], record["step"], 0
        else:
            self.evaluations_since += 1

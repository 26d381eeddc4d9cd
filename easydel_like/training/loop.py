"""The loop around the step. The host runs one update ahead of the metrics that it reads, so the devices never wait."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax

from easydel_like.console import log, progress
from easydel_like.data import Batch
from easydel_like.reporting.callback import Record, Run
from easydel_like.reporting.dispatch import Callbacks
from easydel_like.training.evaluation import Best
from easydel_like.training.hosts import Votes
from easydel_like.training.interruption import Interruption, Stop
from easydel_like.training.records import Recorder
from easydel_like.training.step import StepMetrics
from easydel_like.training.timeline import Timeline


class TrainingDiverged(RuntimeError):
    """Several updates in a row had a gradient that was not finite."""


@dataclasses.dataclass
class Loop:
    run: Run
    timeline: Timeline
    best: Best
    callbacks: Callbacks
    votes: Votes
    recorder: Recorder
    batch_at: Callable[[int], Batch]
    update: Callable[[Batch], StepMetrics]
    evaluate: Callable[[], Record] | None
    save: Callable[[int], None]
    poll: Callable[[], None]
    write: Callable[[Record], None]

    def __post_init__(self) -> None:
        self._pending: tuple[int, StepMetrics] | None = None
        self._clock = self._saved_at = time.monotonic()

    def __call__(self, interruption: Interruption) -> Stop:
        run, stop = self.run, Stop.EARLY_STOPPING if self._has_lost_patience else Stop.NONE
        if run.step == 0 and run.config.eval_on_start:
            self._evaluate()
        batch = self.batch_at(run.step)
        with progress("Training", run.total_steps, " steps", initial=run.step) as self._bar:
            self._clock = time.monotonic()
            while run.step < run.total_steps and not stop:
                metrics = self.update(batch)
                run.step += 1
                batch = self.batch_at(run.step) if run.step < run.total_steps else batch
                self._report_pending()
                self._pending = run.step, metrics
                self.callbacks("on_step")
                self.poll()
                stop = self._between_updates(interruption)
            self._report_pending()
        return stop if run.step < run.total_steps else Stop.NONE

    def _between_updates(self, interruption: Interruption) -> Stop:
        run, config, timeline = self.run, self.run.config, self.timeline
        save_is_due = time.monotonic() - self._saved_at > (config.save_interval or math.inf)
        wishes = (interruption.reason or run.should_stop, run.should_save or save_is_due, run.should_evaluate)
        run.should_save = run.should_evaluate = False
        self._saved_at = time.monotonic() if save_is_due else self._saved_at
        reason, save, evaluate = self.votes([int(wish) for wish in wishes])
        stop = Stop(reason)
        if evaluate or (timeline.evaluates(run.step) and (not stop.leaves_unfinished or run.step == run.total_steps)):
            self._evaluate()
            save = save or (config.load_best_model_at_end and self.best.step == run.step)
            stop = max(
                stop, Stop.EARLY_STOPPING if self._has_lost_patience else Stop.CALLBACK if self._asked_alone else stop
            )
        if save or timeline.saves(run.step) or stop.leaves_unfinished or (stop and config.save_strategy != "no"):
            self._report_pending()
            self.save(run.step)
            self._clock = time.monotonic()
        return stop

    @property
    def _asked_alone(self) -> bool:
        """A single host needs no vote to follow a callback that has just seen an evaluation."""
        return self.run.should_stop and jax.process_count() == 1

    @property
    def _has_lost_patience(self) -> bool:
        return self.best.evaluations_since >= (self.run.config.early_stopping_patience or math.inf)

    def _position(self, step: int) -> Record:
        return {"step": step, "epoch": step / self.run.steps_per_epoch}

    def _evaluate(self) -> None:
        if self.evaluate is None:
            return
        self._report_pending()
        record = self._position(self.run.step) | self.evaluate()
        if self.run.step:  # the untrained model has no checkpoint to go back to
            self.best.update(self.run.config, record)
        shown = (name for name in record if name.endswith(("eval_loss", "accuracy", "_acc", "_len_norm")))
        log.info("Step %d: %s", self.run.step, ", ".join(f"{name} {record[name]:.4f}" for name in shown))
        self.write(record)
        self._clock = time.monotonic()

    def _report_pending(self) -> None:
        if self._pending is None:
            return
        (step, on_devices), self._pending = self._pending, None
        metrics: Any = jax.device_get(on_devices)
        started, self._clock = self._clock, time.monotonic()
        record = self._position(step) | self.recorder(metrics, self._clock - started)
        self.callbacks("on_update", record)
        if self.timeline.logs(step) or metrics.skipped_in_a_row:
            self.write(record)
        self._bar.set_postfix(
            loss=f"{record['loss']:.4f}", tokens_per_s=f"{record['tokens_per_second']:,.0f}", refresh=False
        )
        self._bar.update()
        if metrics.skipped_in_a_row:
            self._report_skip(record, int(metrics.skipped_in_a_row))

    def _report_skip(self, record: Record, in_a_row: int) -> None:
        bad = (key for key, value in record.items() if key.startswith("grad_norm/") and not math.isfinite(value))
        tensor = next(bad, "the global norm").removeprefix("grad_norm/")
        log.warning("Step %d was skipped: the gradient of %s is not finite.", record["step"], tensor)
        if in_a_row >= self.run.config.max_skipped_steps:
            raise TrainingDiverged(
                f"{in_a_row} steps in a row had a non-finite gradient, first in {tensor}. Checkpoints are intact. "
                "Lower learning_rate, or check the base model's weights."
            )

"""The loop around the step. The host runs one update ahead of the metrics that it reads, so the devices never wait."""

import math
import time
from collections.abc import Callable
from typing import Any

import jax

from easydel_like.console import log, progress
from easydel_like.reporting.callback import Record, Run
from easydel_like.reporting.dispatch import Callbacks
from easydel_like.training.hosts import Votes
from easydel_like.training.interruption import Interruption, Stop
from easydel_like.training.outputs import Outputs
from easydel_like.training.records import Recorder
from easydel_like.training.step import StepMetrics
from easydel_like.training.updates import Updates


class TrainingDiverged(RuntimeError):
    """Several updates in a row had a gradient that was not finite."""


class _Abandoned(Exception):
    """Carries the `Stop` that ended an evaluation."""


class Loop:
    def __init__(
        self,
        run: Run,
        updates: Updates,
        outputs: Outputs,
        notify: Callbacks,
        evaluate: Callable[[Callable[[], None]], Record] | None,
    ) -> None:
        self.run, self.updates, self.outputs, self.notify, self._measure = run, updates, outputs, notify, evaluate
        self._votes, self._recorder = Votes(updates.job.mesh), Recorder(updates.job)
        self._evaluation_votes = Votes(updates.job.mesh)
        self._pending: tuple[int, StepMetrics] | None = None
        self._clock = self._saved_at = time.monotonic()

    def __call__(self, interruption: Interruption) -> Stop:
        """Trains to the end, or to the step at which all hosts agree to stop."""
        run = self.run
        if self.outputs.owes_evaluation or (run.step == 0 and run.config.eval_on_start):
            self._evaluate()
        stop, batch = self._patience, self.updates.batch(run.step)
        with progress("Training", run.total_steps, " steps", initial=run.step) as self._bar:
            self._clock = time.monotonic()
            while run.step < run.total_steps and not stop:
                metrics = self.updates(batch)
                run.step += 1
                batch = self.updates.batch(run.step) if run.step < run.total_steps else batch
                self._report_pending()
                self._pending = run.step, metrics
                self.notify("on_step")
                self.outputs.poll()
                stop = self._between_updates(interruption)
            self._report_pending()
        self.outputs.wait()
        return stop if run.step < run.total_steps else Stop.NONE

    def write(self, record: Record) -> None:
        self.outputs.write(record)
        self.notify("on_log", record)

    def _between_updates(self, interruption: Interruption) -> Stop:
        run, outputs = self.run, self.outputs
        stop, save, evaluate = self._agree(interruption)
        if evaluate or outputs.timeline.evaluates(run.step):
            is_last = run.step == run.total_steps
            if is_last or not stop.leaves_unfinished:
                stop = max(stop, self._evaluate(None if is_last else interruption))
            if stop.leaves_unfinished and not is_last:
                outputs.owes_evaluation = True  # there may be only seconds left, so the resumed run does it
            else:
                save = save or (run.config.load_best_model_at_end and outputs.best.step == run.step)
                # A single host needs no vote to follow a callback that has just seen the evaluation.
                stop = max(stop, self._patience, Stop(bool(run.should_stop) and jax.process_count() == 1))
        saves_on_stop = stop.leaves_unfinished or (stop and run.config.save_strategy != "no")
        if outputs.is_shared and (save or saves_on_stop or outputs.timeline.saves(run.step)):
            self._save()
        return stop

    def _agree(self, interruption: Interruption) -> tuple[Stop, bool, bool]:
        """Whether any host wants to stop, to save and to evaluate."""
        run, now = self.run, time.monotonic()
        if run.is_main_host and now - self._saved_at > (run.config.save_interval or math.inf):
            run.should_save, self._saved_at = True, now
        wishes = interruption.reason or bool(run.should_stop), bool(run.should_save), bool(run.should_evaluate)
        run.should_save = run.should_evaluate = False
        reason, save, evaluate = self._votes([int(wish) for wish in wishes])
        return Stop(reason), bool(save), bool(evaluate)

    @property
    def _patience(self) -> Stop:
        is_lost = self.outputs.best.evaluations_since >= (self.run.config.early_stopping_patience or math.inf)
        return Stop.EARLY_STOPPING if is_lost else Stop.NONE

    def _position(self, step: int) -> Record:
        return {"step": step, "epoch": step / self.run.steps_per_epoch}

    def _save(self) -> None:
        self._report_pending()
        assert self.updates.state is not None
        self.outputs.save(self.run.step, self.updates.state)
        self.notify("on_checkpoint", str(self.outputs.newest))
        self._clock = self._saved_at = time.monotonic()

    def _evaluate(self, interruption: Interruption | None = None) -> Stop:
        """Returns the signal that cut it short, if one did."""
        self.outputs.owes_evaluation = False
        if self._measure is None:
            return Stop.NONE
        self._report_pending()

        def heed_signals() -> None:
            (reason,) = self._evaluation_votes([int(interruption.reason if interruption else 0)])
            if reason >= Stop.SIGINT:
                raise _Abandoned(Stop(reason))

        try:
            record = self._position(self.run.step) | self._measure(heed_signals if interruption else lambda: None)
        except _Abandoned as abandoned:
            return abandoned.args[0]
        if self.run.step:  # the untrained model has no checkpoint to go back to
            self.outputs.best.update(self.run.config, record)
        shown = (name for name in record if name.endswith(("eval_loss", "accuracy", "_acc", "_len_norm")))
        log.info("Step %d: %s", self.run.step, ", ".join(f"{name} {record[name]:.4f}" for name in shown))
        self.write(record)
        self._clock = time.monotonic()
        return Stop.NONE

    def _report_pending(self) -> None:
        if self._pending is None:
            return
        (step, on_devices), self._pending = self._pending, None
        metrics: Any = jax.device_get(on_devices)
        started, self._clock = self._clock, time.monotonic()
        record = self._position(step) | self._recorder(metrics, self._clock - started)
        self.notify("on_update", record)
        if self.outputs.timeline.logs(step) or metrics.skipped_in_a_row:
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

"""The loop around the step.

The host runs one update ahead of the metrics that it reads, so the devices never wait for it. An
online run cannot: it needs the last update's weights to make the next batch.
"""

import dataclasses
import math
import time
from collections.abc import Generator
from typing import NamedTuple, TypeVar

import jax

from easydel_like.batching.batch import Batch
from easydel_like.batching.rows import device_batch
from easydel_like.batching.streamed import StreamFailed
from easydel_like.console import Bar, log, progress
from easydel_like.errors import TrainingDiverged
from easydel_like.evaluation.best import follows_best
from easydel_like.reporting.callback import Record, Run
from easydel_like.reporting.dispatch import Callbacks
from easydel_like.reporting.metric_names import (
    is_evaluation_result,
    with_interval,
    without_per_tensor,
)
from easydel_like.rl.reward_functions import RewardFailed
from easydel_like.runtime.hosts import Votes
from easydel_like.runtime.interruption import Abandoned, Interruption, Stop
from easydel_like.step.records import Recorder
from easydel_like.step.state import resized
from easydel_like.step.streaming import StreamedBatches
from easydel_like.step.train_step import StepMetrics
from easydel_like.training.decisions import (
    Decision,
    Requests,
    decide,
    early_stop,
    evaluates_now,
)
from easydel_like.training.run_state import RunState
from easydel_like.training.starting import Attempt
from easydel_like.training.timeline import Timeline

SILENT_UPDATES = 10  # in a row without a gradient, before the run says so

Result = TypeVar("Result")
# It yields each update's batch. Its caller makes the update, and sends the metrics back.
Updates = Generator[Batch, StepMetrics, Result]


class _Pending(NamedTuple):
    """An update whose metrics are not fetched yet."""

    step: int
    metrics: StepMetrics
    of_batch: Record
    ended_at: float | None  # if its device had finished when the call returned, as a lone CPU has


class Loop:
    """Runs updates, and between them logs, evaluates, saves and stops as `decisions` says."""

    def __init__(self, state: RunState, attempt: Attempt, run: Run, notify: Callbacks) -> None:
        self._state = state
        self._attempt = attempt
        self._folder = attempt.folder
        self._run = run
        self._notify = notify
        self._timeline = Timeline(run.config, run.steps_per_epoch)
        self._recorder = Recorder(state.setup.job)
        self._votes = Votes(state.setup.job.mesh)
        self._is_evaluation_due = False
        self._updates_without_gradient = 0
        self._pending: _Pending | None = None
        self._bar: Bar | None = None
        self._timed_since = time.monotonic()
        self._saved_at = time.monotonic()
        self._saved_step = self._step
        self._pause_at = math.inf

    @property
    def _pause(self) -> Stop:
        return Stop.PAUSED if self._step >= self._pause_at else Stop.NONE

    @property
    def _step(self) -> int:
        return self._state.progress.step

    def __call__(self, interruption: Interruption, pause_at: int | None) -> Updates[Stop]:
        """Trains to the end, to `pause_at`, or to the step at which all hosts agree to stop."""
        self._pause_at = pause_at or math.inf
        try:
            stop = yield from self._train(interruption)
        except Abandoned as abandoned:
            stop = abandoned.stop
            self._save_what_is_new()
        except (RewardFailed, StreamFailed) as error:
            if not self._save_what_is_new():
                raise
            raise type(error)(
                f"{error} The run is saved in {self._state.progress.checkpoint}. To go on "
                "from there, set auto_resume_from_checkpoints: true."
            ) from error.__cause__
        return stop

    def _train(self, interruption: Interruption) -> Updates[Stop]:
        state = self._state
        config = self._run.config
        total_steps = self._run.total_steps
        if state.progress.owes_evaluation or (self._step == 0 and config.eval_on_start):
            self._evaluate()
        stop = max(early_stop(config, state.progress.best), self._pause)
        upcoming = None
        with progress(
            state.name or "Training", total_steps, " steps", initial=self._step
        ) as self._bar:
            self._timed_since = time.monotonic()
            while self._step < total_steps and not stop:
                if upcoming is None:
                    self._report_pending()
                batch, of_batch = upcoming or self._next_batch()
                metrics = yield batch
                ended_at = time.monotonic() if _is_ready(metrics) else None
                state.advance(step=self._step + 1)
                self._run.step = self._step
                self._is_evaluation_due = self._timeline.evaluates(self._step)
                try:
                    if self._step < total_steps and not self._attempt.source.reads_weights:
                        upcoming = self._next_batch()
                finally:  # a stream that fails must not cost this update its metrics
                    self._report_pending()
                    self._pending = _Pending(self._step, metrics, of_batch, ended_at)
                self._notify("on_step")
                self._folder.poll()
                stop = self._between_updates(interruption)
            self._report_pending()
        self._folder.wait()
        return stop if self._step < total_steps else Stop.NONE

    def write(self, record: Record) -> None:
        """Logs a line of metrics."""
        self._state.history.append(without_per_tensor(record))
        self._folder.append_metrics(record)
        self._notify("on_log", record)

    def _next_batch(self) -> tuple[Batch, Record]:
        source = self._attempt.source
        update = source.update(self._step, self._state.learner)
        return device_batch(update, source.shape, self._state.setup.job.mesh), dict(update.metrics)

    def _save_what_is_new(self) -> bool:
        """Saves a run that ends abruptly. Returns whether a checkpoint holds it now."""
        self._report_pending()
        if self._step == 0 or not self._folder.keeps_checkpoints:
            return False
        if self._step != self._saved_step:
            self._save(Decision(Stop.NONE, save=True, owes_evaluation=self._is_evaluation_due))
        self._folder.wait()
        return True

    def _between_updates(self, interruption: Interruption) -> Stop:
        requests = self._agree_on_requests(interruption)
        if evaluates_now(self._timeline, self._step, requests):
            self._evaluate()
        # A single host needs no vote to follow a callback that has just seen the evaluation.
        callback_stops = bool(self._run.should_stop) and jax.process_count() == 1
        decision = decide(
            self._timeline, self._state.progress, requests, callback_stops=callback_stops
        )
        if decision.save and self._folder.keeps_checkpoints:
            self._save(decision)
        return decision.stop

    def _agree_on_requests(self, interruption: Interruption) -> Requests:
        run = self._run
        waited = time.monotonic() - self._saved_at if run.is_main_host else 0
        is_time = waited > (run.config.save_interval or self._timeline.interim_seconds)
        if is_time:
            self._saved_at = time.monotonic()
        own = Requests(
            stop=interruption.reason or (Stop.CALLBACK if run.should_stop else Stop.NONE),
            save=bool(run.should_save or (is_time and run.config.save_interval)),
            evaluate=bool(run.should_evaluate),
            save_interim=is_time,
        )
        run.should_save = False
        run.should_evaluate = False
        stop, *wishes = self._votes([int(request) for request in own])
        return Requests(max(Stop(stop), self._pause), *map(bool, wishes))

    def _save(self, decision: Decision) -> None:
        self._report_pending()
        state = self._state
        best = state.progress.best
        manifest = {
            **self._attempt.facts,
            **state.learner.checksums,
            "best": dataclasses.asdict(best),
            "owes_evaluation": decision.owes_evaluation,
            "is_interim": decision.is_interim,
        }
        if unfinished_round := self._attempt.source.state(self._step):
            manifest["round"] = unfinished_round
        if isinstance(state.setup.batches, StreamedBatches):
            manifest["stream"] = state.setup.batches.place(self._step)
        assert state.learner.state is not None
        checkpoint = self._folder.save_checkpoint(
            self._step,
            resized(state.learner.state, state.setup.step.stored_state),
            manifest,
            state.setup.assembly.files,
            spared_step=best.step if follows_best(state.config) else None,
        )
        state.advance(checkpoint=checkpoint, owes_evaluation=decision.owes_evaluation)
        self._notify("on_checkpoint", str(checkpoint))
        self._saved_at = time.monotonic()
        self._saved_step = self._step
        self._timed_since = self._saved_at

    def _evaluate(self) -> None:
        self._report_pending()
        self._is_evaluation_due = True
        state = self._state
        state.advance(owes_evaluation=False)
        evaluator = state.setup.evaluator
        evaluation = evaluator(state.learner, state.position)
        measured = evaluation.record
        self._is_evaluation_due = False
        if evaluator.has_data:
            if self._step:  # the untrained model has no checkpoint to go back to
                best = state.progress.best.after(measured | {"step": self._step}, state.config)
                state.advance(best=best)
            results = filter(is_evaluation_result, measured)
            shown = (f"{name} {with_interval(measured, name)}" for name in results)
            log.info("Step %d: %s", self._step, ", ".join(shown))
            self.write(self._position(self._step) | measured)
            is_outdone = state.progress.best.step not in (self._step, None)
            if evaluation.answers and not (is_outdone and state.config.load_best_model_at_end):
                self._folder.write_answers(evaluation.answers_as_jsonl({"step": self._step}))
        self._timed_since = time.monotonic()

    def _position(self, step: int) -> Record:
        return {"step": step, "epoch": step / self._run.steps_per_epoch}

    def _report_pending(self) -> None:
        """Fetches and logs the metrics of the last update, if that is not done yet."""
        if self._pending is None:
            return
        step = self._pending.step
        metrics = jax.device_get(self._pending.metrics)
        of_batch = self._pending.of_batch
        now = self._pending.ended_at or time.monotonic()
        self._pending = None
        record = self._position(step) | of_batch | self._recorder(metrics, now - self._timed_since)
        self._timed_since = now

        self._notify("on_update", record)
        if self._timeline.logs(step) or metrics.update.skipped_in_a_row:
            self.write(record)
        assert self._bar is not None
        self._bar.set_postfix(
            {name: f"{record[name]:.4f}" for name in ("reward", "loss") if name in record},
            tokens_per_s=f"{record['tokens_per_second']:,.0f}",
            refresh=False,
        )
        self._bar.update()
        if metrics.update.skipped_in_a_row:
            self._report_skip(record, int(metrics.update.skipped_in_a_row))
        self._watch_for_no_gradient(record)

    def _watch_for_no_gradient(self, record: Record) -> None:
        """Warns after 10 updates in a row without a gradient, after 100, and so on."""
        count = self._updates_without_gradient + 1 if record["grad_norm"] == 0 else 0
        self._updates_without_gradient = count
        is_whole_run = count == self._run.total_steps
        if is_whole_run or (count and count in [SILENT_UPDATES * 10**n for n in range(8)]):
            log.warning(
                "The last %d update(s) had no gradient, so the model has learnt nothing from them. "
                "With rewards, that is when all completions of a prompt score the same, or all "
                "are masked as truncated: see frac_reward_zero_std and completions/clipped_ratio.",
                count,
            )

    def _report_skip(self, record: Record, in_a_row: int) -> None:
        not_finite = (
            name.removeprefix("grad_norm/")
            for name, norm in record.items()
            if name.startswith("grad_norm/") and not math.isfinite(norm)
        )
        tensor = next(not_finite, "the global norm")
        log.warning(
            "Step %d was skipped: the gradient of %s is not finite.", record["step"], tensor
        )
        if in_a_row >= self._run.config.max_skipped_steps:
            raise TrainingDiverged(
                f"{in_a_row} steps in a row had a non-finite gradient, first in {tensor}. "
                "Checkpoints are intact. Lower learning_rate, or check the base model's weights."
            )


def _is_ready(metrics: StepMetrics) -> bool:
    return all(x.is_ready() for x in jax.tree.leaves(metrics))

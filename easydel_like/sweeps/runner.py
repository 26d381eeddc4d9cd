"""Takes a sweep's trials through their rungs, a loaded base at a time."""

import contextlib
import dataclasses
from collections.abc import Hashable, Sequence

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.errors import TrainingDiverged
from easydel_like.planning.lanes import compiled_if_it_fits
from easydel_like.reporting.sweep_file import SweepRecord
from easydel_like.runtime.hosts import from_all_hosts
from easydel_like.runtime.interruption import Stop
from easydel_like.runtime.reuse import reusing
from easydel_like.step.shared_step import SharedStep
from easydel_like.sweeps import halving
from easydel_like.sweeps.alike import base_key, grouped, have_one_batch
from easydel_like.sweeps.folder import SweepFolder
from easydel_like.sweeps.grid import described
from easydel_like.sweeps.preparing import Entrant
from easydel_like.sweeps.ranking import as_stored, finite, score_of
from easydel_like.sweeps.teams import Member, Outcome, seating_for, train_alone, train_together
from easydel_like.training.result import latest
from easydel_like.training.running import Steering, updates_of


class Runner:
    """Trains the trials that are not over, and keeps their record. Every host calls it together.

    Attributes:
      stop: Why the sweep ends before its last trial, if it does.
    """

    def __init__(
        self,
        entrants: Sequence[Entrant],
        record: SweepRecord,
        folder: SweepFolder,
        steering: Steering,
        trials_per_step: int | None,
    ) -> None:
        self._entrants = {entrant.trial.folder: entrant for entrant in entrants}
        self._record = record
        self._folder = folder
        self._steering = steering
        self._trials_per_step = trials_per_step
        self._shares = halving.rungs(len(entrants), record.halving)
        self._base = contextlib.ExitStack()
        self._base_key: Hashable = None
        self._said: set[str] = set()
        self.stop = Stop.NONE

    @property
    def _rung(self) -> int:
        return self._record.rungs_decided

    def __call__(self) -> None:
        self._folder.write(self._record)
        with self._base:
            self._train_rung()
            while self._rung < len(self._shares) and not self.stop:
                stopped = halving.stop_the_worse(self._record, self._rung)
                log.info("Halving stops %s.", ", ".join(stopped) or "no trial")
                self._folder.write(self._record)
                self._train_rung()

    def _is_due(self, entrant: Entrant) -> bool:
        trial = entrant.trial
        is_open = trial.status in ("waiting", "started", "failed")
        return is_open and len(trial.rung_scores) == self._rung

    def _train_rung(self) -> None:
        due = list(filter(self._is_due, self._entrants.values()))
        on_bases = grouped(due, lambda entrant: base_key(entrant.run.config))
        for on_base in sorted(on_bases, key=lambda x: base_key(x[0].run.config) != self._base_key):
            self._hold(base_key(on_base[0].run.config))
            for alike in grouped(on_base, lambda entrant: entrant.run.setup.step.program_key):
                for team in self._teams(alike):
                    self.stop = Stop(max(from_all_hosts(int(self._steering.interruption.reason))))
                    if self.stop:
                        return
                    self._train_team(team)
                    if self.stop:
                        return

    def _hold(self, key: Hashable) -> None:
        """Lets the loaded models go, unless they are those of this key."""
        if key == self._base_key:
            return
        if self._base_key is not None:
            for _, run in self._entrants.values():  # a setup keeps its reward models
                run.replace_setup(dataclasses.replace(run.setup))
        self._base.close()
        self._base.enter_context(reusing())
        self._base_key = key

    def _teams(self, alike: Sequence[Entrant]) -> list[list[Entrant | None]]:
        """Seats the trials. One that has had a lane keeps it, so that it goes on bit for bit."""
        seating = self._record.teams.setdefault(str(self._rung), [])
        seated = {folder for team in seating for folder in team}
        if new := [entrant for entrant in alike if entrant.trial.folder not in seated]:
            seating += seating_for(new, self._trials_per_step)
        folders = {entrant.trial.folder for entrant in alike}
        return [
            [self._entrants[folder] if folder else None for folder in team]
            for team in seating
            if folders.intersection(team)
        ]

    def _train_team(self, team: Sequence[Entrant | None]) -> None:
        due = {lane: x for lane, x in enumerate(team) if x and self._is_due(x)}
        step = None
        if len(team) > 1:
            has_one_batch = have_one_batch([x.run.config for x in team if x])
            step = SharedStep(next(iter(due.values())).run.setup.step, len(team), has_one_batch)
        if step and compiled_if_it_fits(step):
            members = {lane: self._begin(x, shares_step=True) for lane, x in due.items()}
            train_together(step, members, self._said, self._end)
            return
        for entrant in due.values():
            if not self.stop:
                self._end(entrant, train_alone(self._begin(entrant, shares_step=False), self._said))

    def _begin(self, entrant: Entrant, *, shares_step: bool) -> Member:
        trial, run = entrant
        log.info("%s of %d: %s", trial.folder, len(self._entrants), described(trial.settings))
        config = run.config
        if trial.status != "waiting":
            # A kill may have come just after its export, which with no checkpoint is made again.
            overwrites = trial.status == "started" or config.overwrite_output_dir
            config = config.replace(
                auto_resume_from_checkpoints=True, overwrite_output_dir=overwrites
            )
        trial.status, trial.error = "started", None
        self._folder.write(self._record)
        pause_at = None
        if self._rung < len(self._shares):
            pause_at = halving.step_at(self._shares[self._rung], run.setup.total_steps)
        steering = self._steering._replace(pause_at=pause_at, shares_step=shares_step)
        return Member(entrant, updates_of(run, config, steering))

    def _end(self, entrant: Entrant, outcome: Outcome) -> None:
        trial, run = entrant
        trial.metrics = as_stored(latest(run.history))
        if isinstance(outcome, Exception):
            trial.status = "diverged" if isinstance(outcome, TrainingDiverged) else "failed"
            trial.score, trial.error = None, str(outcome)
            log.warning("%s %s, and the sweep goes on: %s", trial.folder, trial.status, trial.error)
        else:
            stop = Stop[(outcome.stopped_by or "none").upper()]
            if stop == Stop.PAUSED:
                self._score_at_rung(entrant, outcome.checkpoint)
            elif stop.leaves_unfinished:
                self.stop = stop
            else:
                self._score_at_end(entrant)
        run.learner.drop()
        self._folder.write(self._record)

    def _score_at_rung(self, entrant: Entrant, checkpoint: str | None) -> None:
        """Evaluates outside the run, whose metrics and early stopping stay as they are alone."""
        trial, run = entrant
        if checkpoint is None:
            raise UserError(
                f"Halving pauses trials in checkpoints, which {self._folder.path} cannot keep. "
                "Choose another output_dir."
            )
        measured = run.setup.evaluator(run.learner, run.position).record
        trial.metrics |= as_stored(measured) | {"step": run.progress.step}
        trial.score = finite(measured.get(self._record.metric))
        trial.rung_scores.append(trial.score)

    def _score_at_end(self, entrant: Entrant) -> None:
        trial, run = entrant
        metric = self._record.metric
        trial.status, trial.score = "finished", score_of(run, metric)
        trial.rung_scores += [trial.score] * (len(self._shares) - len(trial.rung_scores))
        if trial.score is None and metric in trial.metrics:
            trial.status, trial.error = "diverged", f"Its {metric} is not finite."

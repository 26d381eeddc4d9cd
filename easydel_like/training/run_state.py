"""All that changes while a trainer lives."""

import dataclasses
import uuid
from typing import Any

from easydel_like.config import RunConfig
from easydel_like.io.ledger import Origin
from easydel_like.learner.base import BaseLearner
from easydel_like.learner.exports import Exporter
from easydel_like.outputs import resume
from easydel_like.outputs.manifest import objective_name
from easydel_like.reporting.callback import Record
from easydel_like.reporting.model_card import card_metrics
from easydel_like.rl.reward_functions import TrainerState
from easydel_like.training.decisions import Progress
from easydel_like.training.result import latest
from easydel_like.training.setup import Setup


class RunState:
    """A run's setup, its learner, and how far it has come."""

    def __init__(self, setup: Setup, given_recipe: str | None, name: str | None = None) -> None:
        self.name = name  # of a sweep's trial
        self.identity = uuid.uuid4().hex
        self._given_recipe = given_recipe  # perhaps a path, where the job holds its text
        self.replace_setup(setup)

    def replace_setup(self, setup: Setup) -> None:
        """Starts again with another setup, and with its first weights."""
        self.setup = setup
        self.learner = BaseLearner(setup.assembly, setup.job)
        self.progress = Progress()
        self.history: list[Record] = []

    @property
    def config(self) -> RunConfig:
        return self.setup.job.config

    @property
    def position(self) -> TrainerState:
        """How far the run has come, as reward functions are told."""
        step = self.progress.step
        if not step:
            return TrainerState(max_steps=self.setup.total_steps if self.setup.data.train else 0)
        return TrainerState(step, self.setup.total_steps, step / self.setup.batches.steps_per_epoch)

    @property
    def origin(self) -> Origin:
        job = self.setup.job
        fingerprint = self.setup.data.fingerprint
        name = objective_name(job.objective)
        run = resume.run_identity(job.config, fingerprint, job.rows_per_update, name)
        return Origin(run, self.identity, self.progress.step)

    def advance(self, **changes: Any) -> None:
        self.progress = dataclasses.replace(self.progress, **changes)

    def with_inputs(self, config: RunConfig) -> RunConfig:
        """Returns a configuration that names the user's files, which nothing may replace."""
        return config.replace(recipe=self._given_recipe)

    def exporter(self) -> Exporter:
        self.learner.refuse_lost_weights()
        step_of_weights = self.progress.restored_step or self.progress.step
        metrics = latest(line for line in self.history if line["step"] <= step_of_weights)
        return Exporter(
            config=self.with_inputs(self.config),
            assembly=self.setup.assembly,
            weights=self.learner.loaded,
            origin=self.origin,
            objective=objective_name(self.setup.job.objective),
            metrics=card_metrics(metrics),
        )

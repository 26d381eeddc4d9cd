"""Opens a stored result with its data, and evaluates it."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import jax

from easydel_core.errors import UserError
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.stored_keys import Keys
from easydel_like.assembly.stored_reference import stored_reference
from easydel_like.config import RunConfig
from easydel_like.config.loading import ConfigSource
from easydel_like.console import log
from easydel_like.evaluation.outcome import Evaluation
from easydel_like.hub import peft
from easydel_like.hub.export_files import METADATA_FILE, holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.io.durable import write_atomically
from easydel_like.io.paths import as_path
from easydel_like.learner.base import BaseLearner
from easydel_like.learner.building import agreed
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.outputs.opening import StoredResult
from easydel_like.outputs.result_keys import Measurement, what_to_measure
from easydel_like.planning.advice import advising
from easydel_like.planning.jobs import with_auto_chosen
from easydel_like.rl.reward_functions import TrainerState
from easydel_like.runtime import hosts
from easydel_like.step.job import Job, make_job
from easydel_like.training.setup import Setup, set_up_job
from easydel_like.training.tower_choice import with_tower_for_images


def measurement_of(source: ConfigSource | None, keys: Mapping[str, Any]) -> Measurement:
    """Returns a result, with keys that say which rows it is measured on."""
    result, settings = what_to_measure(source, keys)
    if not (settings.test_datasets or settings.val_set_size or settings.eval_tasks):
        log.info(
            "There is no test_datasets, val_set_size or eval_tasks, so the figures are of "
            "`datasets`."
        )
        settings = settings.replace(test_datasets=settings.datasets)
    if not settings.val_set_size:
        settings = settings.replace(datasets=[])
    if not result.manifest and not result.is_adapter:
        _warn_if_untrained(settings, result.files)
    return Measurement(result, settings)


class Subject:
    """A result that is ready to be measured. Every host must make one together.

    Args:
      result: What to open.
      settings: Its model's keys, and those to measure it with.
      objective: What to measure, if the keys do not choose it.
      leader: Another result, whose reference it takes, and whose prompts if it is that one's base.
    """

    def __init__(
        self,
        result: StoredResult,
        settings: RunConfig,
        objective: TrainingObjective | None,
        leader: "Subject | None" = None,
    ) -> None:
        settings = agreed(with_auto_chosen(settings, None, None))
        data = None
        if not result.manifest:  # a checkpoint has its tower or not
            settings, data = with_tower_for_images(settings, None, None, objective)
        opened = hosts.together(result.open, settings, for_inference=True)
        assembly = opened.assembly
        if not result.manifest and not result.is_adapter:  # adapters can then share its weights
            assembly = dataclasses.replace(
                assembly, spec=dataclasses.replace(assembly.spec, unfrozen={})
            )
            if leader and leader.is_made_from(assembly):
                assembly = dataclasses.replace(assembly, assets=leader.setup.assembly.assets)
                data = None
        self._trained = opened.trained
        self.reference: Keys = (
            leader.reference if leader else result.reference_keys(assembly.config)
        )
        self._base = result.run.get("base_model")
        job = hosts.together(self._job_of, assembly, objective)
        self.setup: Setup = set_up_job(assembly, job, data)
        self.setup.evaluator.require_data()

    def is_made_from(self, other: Assembly) -> bool:
        """Whether another model is the base of this one's run, and has all of its tokens."""
        own = self.setup.assembly
        is_base = (
            other.source.location == own.source.location or other.config.base_model == self._base
        )
        return is_base and other.spec.arch.vocab_size == own.spec.arch.vocab_size

    def evaluate(self) -> Evaluation:
        """Loads the weights, and measures them. It can be called once."""
        setup = self.setup
        trained, self._trained = self._trained, None
        with advising(setup.job):
            learner = BaseLearner(setup.assembly, setup.job, setup.assembly.load(trained=trained))
            return setup.evaluator(learner, TrainerState())

    def _job_of(self, assembly: Assembly, objective: TrainingObjective | None) -> Job:
        """Returns the job that measures the result, against the reference that its run had."""
        job = make_job(assembly.config, assembly.spec, objective)
        if not job.uses_reference or job.config.ref_model:
            return job
        if self.reference:
            reference = {"ref_model": stored_reference(self.reference, assembly)}
            return dataclasses.replace(job, frozen_models={**job.frozen_models, **reference})
        figure = "KL is" if job.config.is_online else "rewards are"
        log.warning(
            "The model is its own reference, so its %s 0. To compare, set ref_model.", figure
        )
        return job


def require_tasks(config: RunConfig, wants_answers: bool) -> None:
    if wants_answers and not config.eval_tasks:
        raise UserError("Only tasks have answers to save. Set eval_tasks, or leave answers out.")


def save_answers(
    path: str | os.PathLike[str] | None, evaluations: Mapping[str, Evaluation]
) -> None:
    """Writes the tasks' answers on the first host, each with the name of its result."""
    if path is not None and jax.process_index() == 0:
        lines = (each.answers_as_jsonl({"result": name}) for name, each in evaluations.items())
        write_atomically(as_path(path), b"".join(lines))


def _warn_if_untrained(config: RunConfig, base: ModelFiles) -> None:
    """Warns a user who evaluates a training job's file, and so probably means its result."""
    output = as_path(config.output_dir)
    if holds_export(output) and base.find(METADATA_FILE) is None:
        key = "lora_model_dir" if (output / peft.CONFIG).exists() else "base_model"
        log.warning(
            "This measures the model before training. For the result, set %s to %s.", key, output
        )

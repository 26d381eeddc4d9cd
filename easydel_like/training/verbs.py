"""`train` and `evaluate`: a whole job in one call. Each is also a command."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from easydel_core.errors import UserError
from easydel_like.assembly.assembly import Assembly
from easydel_like.assembly.stored_reference import stored_reference
from easydel_like.config import RunConfig, load_config
from easydel_like.config.loading import ConfigSource
from easydel_like.console import log
from easydel_like.hub import peft
from easydel_like.hub.export_files import METADATA_FILE, holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.io.paths import as_path
from easydel_like.learner.base import BaseLearner
from easydel_like.learner.building import agreed
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.outputs.opening import StoredResult
from easydel_like.outputs.result_keys import what_to_measure
from easydel_like.planning.advice import advising
from easydel_like.planning.jobs import with_auto_chosen
from easydel_like.reporting.callback import Callback, Record
from easydel_like.rl.reward_functions import TrainerState
from easydel_like.runtime import hosts
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.step.job import Job, check_objective, make_job
from easydel_like.training.result import TrainResult
from easydel_like.training.setup import set_up_job
from easydel_like.training.tower_choice import with_tower_for_images
from easydel_like.training.trainer import Trainer


@releasing_arrays()
def train(
    config: ConfigSource | None = None,
    /,
    *,
    callbacks: Iterable[Callback] = (),
    objective: TrainingObjective | None = None,
    **keys: Any,
) -> TrainResult:
    """Runs a job, and writes an adapter or a model to `output_dir`.

    Args:
      config: A YAML file's path, or a dict of its keys.
      callbacks: `Callback` objects that watch the run.
      objective: What to minimise. By default the configuration chooses a built-in objective.
      **keys: Keys that add to or replace those of `config`. docs/reference/configuration.md lists
        them.

    Returns:
      The run's metrics, and where its files are.

    Example:
      >>> result = easydel_like.train("job.yaml", learning_rate=1e-4)
    """
    if objects := [name for name in ("model", "params", "tokenizer") if name in keys]:
        raise UserError(
            f"train takes no {objects[0]}. To give objects in place of base_model's files, use "
            "easydel_like.Trainer(config, model=, params=, tokenizer=).train()."
        )
    return Trainer(load_config(config, **keys), callbacks=callbacks, objective=objective).train()


@releasing_arrays()
def evaluate(
    config: ConfigSource | None = None,
    /,
    *,
    objective: TrainingObjective | None = None,
    **keys: Any,
) -> Record:
    """Measures `base_model`, with the adapter in `lora_model_dir` if that is set.

    It uses the held-out data and the tasks or, if there are none, `datasets`.

    Args:
      config: A YAML file's path, a dict of its keys, or the folder of an adapter, a model or a
        checkpoint. A folder brings its run's data and settings, unless `keys` give others.
      objective: What to measure. By default the configuration chooses a built-in objective.
      **keys: Keys that add to or replace those of `config`.

    Returns:
      The metrics, under names that start with `eval_`.

    Example:
      >>> easydel_like.evaluate("model-out", test_datasets="test.jsonl")["eval_loss"]
    """
    if objective is not None:
        check_objective(objective)
    hosts.start_runtime()
    result, settings = what_to_measure(config, keys)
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
    settings = agreed(with_auto_chosen(settings, None, None))
    data = None
    if not result.manifest:  # a checkpoint has its tower or not
        settings, data = with_tower_for_images(settings, None, None, objective)
    opened = hosts.together(result.open, settings, for_inference=True)
    job = hosts.together(_job_of, result, opened.assembly, objective)
    setup = set_up_job(opened.assembly, job, data)
    setup.evaluator.require_data()
    with advising(job):
        return setup.evaluator(
            BaseLearner(setup.assembly, setup.job, opened.load()), TrainerState()
        )


def _job_of(result: StoredResult, assembly: Assembly, objective: TrainingObjective | None) -> Job:
    """Returns the job that measures a result, against the reference that its run had."""
    job = make_job(assembly.config, assembly.spec, objective)
    if not job.uses_reference or job.config.ref_model:
        return job
    if keys := result.reference_keys(job.config):
        reference = {"ref_model": stored_reference(keys, assembly)}
        return dataclasses.replace(job, frozen_models={**job.frozen_models, **reference})
    figure = "KL is" if job.config.is_online else "rewards are"
    log.warning("The model is its own reference, so its %s 0. To compare, set ref_model.", figure)
    return job


def _warn_if_untrained(config: RunConfig, base: ModelFiles) -> None:
    """Warns a user who evaluates a training job's file, and so probably means its result."""
    output = as_path(config.output_dir)
    if holds_export(output) and base.find(METADATA_FILE) is None:
        key = "lora_model_dir" if (output / peft.CONFIG).exists() else "base_model"
        log.warning(
            "This measures the model before training. For the result, set %s to %s.", key, output
        )

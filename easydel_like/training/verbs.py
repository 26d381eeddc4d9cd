"""`train` and `evaluate`: a whole job in one call. Each is also a command."""

from collections.abc import Iterable
from typing import Any

from easydel_core.errors import UserError
from easydel_like.assembly.metadata import ExportMetadata
from easydel_like.assembly.resolving import without_master_weights
from easydel_like.config import RunConfig, load_config
from easydel_like.config.loading import ConfigSource
from easydel_like.config.objectives import ONLINE_METHODS
from easydel_like.console import log
from easydel_like.hub.export_files import METADATA_FILE, holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.io.paths import as_path
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.outputs.result_keys import with_result_keys
from easydel_like.reporting.callback import Callback, Record
from easydel_like.runtime import hosts
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.training.result import TrainResult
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
      **keys: Keys that add to or replace those of `config`. docs/configuration.md lists them.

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
      config: A YAML file's path, a dict of its keys, or the folder of an adapter or a model. A
        run's folder brings that run's data and settings, unless `keys` give others.
      objective: What to measure. By default the configuration chooses a built-in objective.
      **keys: Keys that add to or replace those of `config`.

    Returns:
      The metrics, under names that start with `eval_`.

    Example:
      >>> easydel_like.evaluate("model-out", test_datasets="test.jsonl")["eval_loss"]
    """
    settings = load_config(with_result_keys(config, keys), **keys)
    if not (settings.test_datasets or settings.val_set_size or settings.eval_tasks):
        log.info(
            "There is no test_datasets, val_set_size or eval_tasks, so the figures are of "
            "`datasets`."
        )
        settings = settings.replace(test_datasets=settings.datasets)
    if not settings.val_set_size:
        settings = settings.replace(datasets=[])
    if settings.lora_model_dir:
        trained_with = ExportMetadata.read(ModelFiles(settings.lora_model_dir)).config
        unset = trained_with.keys() - settings.model_fields_set
        settings = load_config(
            settings, **{key: trained_with[key] for key in unset if trained_with[key]}
        )
    else:
        _warn_if_untrained(settings)
    has_kl_term = settings.method in ONLINE_METHODS and settings.beta > 0
    if (settings.method in ("dpo", "kto") or has_kl_term) and not settings.ref_model:
        settings = _with_base_as_reference(settings)
    hosts.start_runtime()
    return Trainer(without_master_weights(settings), objective=objective).evaluate()


def _with_base_as_reference(config: RunConfig) -> RunConfig:
    """A run's reference is its first weights, which here are the very ones that are measured."""
    is_plain_base = not (config.revision_of_model or config.overrides_of_model_config)
    if config.lora_model_dir and is_plain_base:
        log.info("The reference is %s, without the adapter.", config.base_model)
        return config.replace(ref_model=config.base_model)
    figure = "KL is" if config.is_online else "rewards are"
    log.warning("The model is its own reference, so its %s 0. To compare, set ref_model.", figure)
    return config


def _warn_if_untrained(config: RunConfig) -> None:
    """Warns a user who evaluates a training job's file, and so probably means its result."""
    base_files = ModelFiles(config.base_model, config.revision_of_model)
    is_our_export = base_files.find(METADATA_FILE) is not None
    if holds_export(as_path(config.output_dir)) and not is_our_export:
        log.warning(
            "This measures the model before training. For the result, set %s to %s.",
            "lora_model_dir" if config.adapter else "base_model",
            config.output_dir,
        )

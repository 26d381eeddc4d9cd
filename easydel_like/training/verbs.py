"""`train` and `evaluate`: a whole job in one call. Each is also a command."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, cast, overload

from easydel_core.errors import UserError
from easydel_like.config import load_config
from easydel_like.config.loading import ConfigSource
from easydel_like.evaluation.comparison import Comparison, comparison_of
from easydel_like.io.paths import as_path, require_new_file
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.reporting.callback import Callback, Record
from easydel_like.runtime import hosts
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.step.job import check_objective
from easydel_like.training.comparing import evaluate_each
from easydel_like.training.measuring import Subject, measurement_of, require_tasks, save_answers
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


@overload
def evaluate(
    config: ConfigSource | None = ...,
    /,
    *,
    objective: TrainingObjective | None = ...,
    answers: str | os.PathLike[str] | None = ...,
    **keys: Any,
) -> Record: ...
@overload
def evaluate(
    config: list[ConfigSource],
    /,
    *,
    objective: TrainingObjective | None = ...,
    answers: str | os.PathLike[str] | None = ...,
    **keys: Any,
) -> Comparison: ...
@releasing_arrays()
def evaluate(
    config: ConfigSource | Sequence[ConfigSource] | None = None,
    /,
    *,
    objective: TrainingObjective | None = None,
    answers: str | os.PathLike[str] | None = None,
    **keys: Any,
) -> Record | Comparison:
    """Measures `base_model`, with the adapter in `lora_model_dir` if that is set.

    It uses the held-out data and the tasks or, if there are none, `datasets`.

    Args:
      config: A YAML file's path, a dict of its keys, or the folder of an adapter, a model or a
        checkpoint. A folder brings its run's data and settings, unless `keys` give others. A list
        of these, of hub ids and of "base" is compared on the same rows.
      objective: What to measure. By default the configuration chooses a built-in objective.
      answers: A new JSONL file for the tasks' answers, each with its score.
      **keys: Keys that add to or replace those of `config`.

    Returns:
      The metrics, under names that start with `eval_`. For a list, its `Comparison`.

    Example:
      >>> easydel_like.evaluate("model-out", test_datasets="test.jsonl")["eval_loss"]
      >>> print(easydel_like.evaluate(["base", "model-out"], test_datasets="test.jsonl"))
    """
    if objective is not None:
        check_objective(objective)
    hosts.start_runtime()
    if answers is not None:
        hosts.together(require_new_file, as_path(answers), "answers")
    if isinstance(config, list | tuple):
        evaluations = evaluate_each(config, objective, keys, needs_tasks=answers is not None)
        save_answers(answers, evaluations)
        return comparison_of(evaluations)
    result, settings = measurement_of(cast(ConfigSource | None, config), keys)
    require_tasks(settings, answers is not None)
    evaluation = Subject(result, settings, objective).evaluate()
    save_answers(answers, {result.files.name: evaluation})
    return evaluation.record

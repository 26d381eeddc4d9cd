"""The one trainer: a loop over a learner and a source."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from easydel_core.lora import Tree
from easydel_like.api.generation import with_generate_options
from easydel_like.api.scoring import Ids
from easydel_like.batching.batches import Batches
from easydel_like.config import RunConfig
from easydel_like.config.loading import ConfigSource, read_config
from easydel_like.console import outliving_terminal
from easydel_like.data import PreparedData, Tokenizer
from easydel_like.io.paths import as_path
from easydel_like.models.model import LanguageModel
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.planning.advice import advising
from easydel_like.planning.jobs import with_auto_chosen
from easydel_like.reporting.callback import Callback, Record
from easydel_like.reporting.dispatch import checked_callbacks
from easydel_like.runtime import hosts
from easydel_like.runtime.interruption import Interruption
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.sampling.text import Prompt, Prompts, Request
from easydel_like.step.job import Job, check_objective
from easydel_like.step.state import TrainState
from easydel_like.step.streaming import StreamedBatches
from easydel_like.training.result import TrainResult, raise_if_signalled
from easydel_like.training.resuming import set_up_to_resume, with_checkpoint
from easydel_like.training.run_state import RunState
from easydel_like.training.running import Steering, run_alone, updates_of
from easydel_like.training.setup import set_up


class Trainer:
    """Trains, evaluates, generates and saves, with the weights kept on the devices in between.

    It checks the configuration and prepares the data at once. It loads the weights when they are
    first needed. Nothing that it is given is changed.

    Args:
      config: A YAML file's path, a dict of its keys, or a `RunConfig`.
      model: Stands in for `base_model`'s config.json.
      params: Stand in for `base_model`'s weights. With `model` too, `base_model` may be left out.
      tokenizer: A transformers tokenizer, in place of `base_model`'s.
      callbacks: `Callback` objects that watch the run.
      objective: What to minimise. By default the configuration chooses a built-in objective.
      **keys: Keys that add to or replace those of `config`.

    Attributes:
      callbacks: A list, which may be added to before `train`.

    Example:
      >>> trainer = easydel_like.Trainer("job.yaml")
      >>> trainer.train()
      >>> trainer.generate("Hello!")
    """

    def __init__(
        self,
        config: ConfigSource | None = None,
        *,
        model: LanguageModel | None = None,
        params: Tree = None,
        tokenizer: Tokenizer | None = None,
        callbacks: Iterable[Callback] = (),
        objective: TrainingObjective | None = None,
        **keys: Any,
    ) -> None:
        config = read_config(config, keys, needs_base=model is None or params is None)
        self.callbacks = checked_callbacks(callbacks)
        if objective is not None:
            check_objective(objective)
        hosts.start_runtime()
        model_config = model.config if model else None
        config = with_auto_chosen(config, model_config, tokenizer)
        self._given_config = config
        self._set_up = partial(
            set_up, model=model_config, params=params, tokenizer=tokenizer, objective=objective
        )
        self._run = RunState(set_up_to_resume(config, self._set_up), config.recipe)

    @property
    def history(self) -> list[Record]:
        """The lines of `metrics.jsonl` so far, without the metrics of single tensors."""
        return self._run.history

    @property
    def config(self) -> RunConfig:
        """The configuration, with the mesh and every `auto` filled in."""
        return self._run.setup.job.config

    @property
    def job(self) -> Job:
        """What is computed: `job.model`, `job.mesh` and `job.objective`."""
        return self._run.setup.job

    @property
    def model(self) -> LanguageModel:
        """The model, without weights. Call it as `model(ids, params=trainer.params).logits`."""
        return self.job.model

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The run's tokenizer, with its added tokens and its chat template."""
        return self._run.setup.assembly.assets.tokenizer

    @property
    def data(self) -> PreparedData:
        """The tokenised examples, as `data.train` and `data.eval`."""
        return self._run.setup.data

    @property
    def batches(self) -> Batches | StreamedBatches:
        """Each update's rows."""
        return self._run.setup.batches

    @property
    def params(self) -> Tree:
        """The current weights, with adapters as `LoraWeight` leaves."""
        return self._run.learner.params

    @property
    def state(self) -> TrainState | None:
        """The step, the trained tensors and the optimiser's state, once training has begun."""
        return self._run.learner.state

    @releasing_arrays()
    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None
    ) -> TrainResult:
        """Trains, and exports the result to `output_dir`.

        Args:
          resume_from_checkpoint: A checkpoint's folder, or True for the newest in `output_dir`.
            It replaces the configuration's key of this name.

        Returns:
          The run's metrics, and where its files are.

        Raises:
          TrainingInterrupted: A signal has stopped the run. A notebook's interrupt only returns.
        """
        run = self._run
        given = with_checkpoint(self._given_config, resume_from_checkpoint)
        if (setup := set_up_to_resume(given, self._set_up, run.setup)) is not run.setup:
            run.replace_setup(setup)
        setup.check_for_training()
        config = with_checkpoint(self.config, resume_from_checkpoint)
        steering = Steering(Interruption(config.training_time, self.job.mesh), self.callbacks)
        with outliving_terminal():
            result = run_alone(run, updates_of(run, config, steering))
        raise_if_signalled(result)
        return result

    def evaluate(self) -> Record:
        """Measures the current weights on the held-out data and the tasks.

        Returns:
          The metrics, under names that start with `eval_`.
        """
        run = self._run
        run.setup.evaluator.require_data()
        with advising(self.job):
            return run.setup.evaluator(run.learner, run.position).record

    def _evaluate_on(self, data: PreparedData) -> Record:
        """Measures the current weights on held-out data that the run was not set up with."""
        run = self._run
        return run.setup.evaluator_for(data)(run.learner, run.position).record

    @with_generate_options
    def generate(self, prompts: Prompts, **options: Any) -> str | list[str]:
        """Answers with the current weights.

        Args:
          prompts: A text or a list of messages, or a list of those.
          **options: The options of `easydel_like.generate`, such as `max_new_tokens`.

        Returns:
          The answer, or a list of answers to a list of prompts.
        """
        request = Request.of_options(self._run.setup.assembly.assets, prompts, **options)
        return request.texts(self._run.learner.answers(request))

    def logits(self, prompt: Prompt | Ids, *, chat: bool | None = None) -> np.ndarray:
        """Is `LoadedModel.logits`, with the current weights."""
        return self._run.learner.as_loaded().logits(prompt, chat=chat)

    def log_probs(
        self, prompt: Prompt | Ids, completion: str | Ids, *, chat: bool | None = None
    ) -> np.ndarray:
        """Is `LoadedModel.log_probs`, with the current weights."""
        return self._run.learner.as_loaded().log_probs(prompt, completion, chat=chat)

    def save(self, folder: str | os.PathLike[str] | None = None, *, merge: bool = False) -> None:
        """Exports the current weights: the adapter, or the whole model if there is none.

        It replaces an earlier export of this run, and another run's if `overwrite_output_dir` is
        set. It never replaces a file of the user's, nor a trained model with an untrained one.

        Args:
          folder: Where to write. By default it is `output_dir`.
          merge: Whether to merge the adapter into its base, and write the whole model.
        """
        self._run.exporter().write(as_path(folder or self.config.output_dir), merge=merge)

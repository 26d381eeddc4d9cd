"""The one trainer: a loop over a learner and a source."""

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from easydel_core.lora import Tree
from easydel_like.api.generation import with_generate_options
from easydel_like.api.scoring import Ids
from easydel_like.api.uploading import check_upload, upload_result
from easydel_like.batching.batches import Batches
from easydel_like.config import RunConfig
from easydel_like.config.loading import ConfigSource, read_config
from easydel_like.console import in_notebook, outliving_terminal
from easydel_like.data import PreparedData, Tokenizer
from easydel_like.evaluation.samples import SamplePrompt, sample_prompts
from easydel_like.io.paths import as_path
from easydel_like.models.model import LanguageModel
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.outputs import storage
from easydel_like.outputs.inputs import refuse_base_folder
from easydel_like.outputs.run_folder import RunFolder
from easydel_like.planning.advice import advising
from easydel_like.planning.jobs import with_auto_chosen
from easydel_like.reporting.callback import Callback, Record, Run
from easydel_like.reporting.dispatch import Callbacks, checked_callbacks
from easydel_like.reporting.loggers import configured_loggers
from easydel_like.runtime import hosts
from easydel_like.runtime.interruption import Interruption, Stop
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.sampling.text import Prompt, Prompts, Request
from easydel_like.step.job import Job, check_objective
from easydel_like.step.state import TrainState
from easydel_like.step.streaming import StreamedBatches
from easydel_like.training.announcements import announce_stop
from easydel_like.training.finishing import ends_in_export, finish, record_samples
from easydel_like.training.loop import Loop
from easydel_like.training.result import TrainingInterrupted, TrainResult
from easydel_like.training.resuming import set_up_to_resume, with_checkpoint
from easydel_like.training.run_state import RunState
from easydel_like.training.setup import set_up
from easydel_like.training.starting import open_folder, start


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
        interruption = Interruption(config.training_time, self.job.mesh)
        prompts = sample_prompts(config, setup.assembly.assets, self.data)
        callbacks = [*configured_loggers(config), *self.callbacks]
        path = as_path(config.output_dir)
        for destination in (path, path / storage.MERGED):
            hosts.together(refuse_base_folder, config, destination)
        check_upload(config, path)

        with outliving_terminal(), storage.held(path, run.identity), advising(self.job):
            folder = open_folder(run, config)
            try:
                stop = self._attempt(folder, callbacks, interruption, prompts)
            except OSError:  # any loaded weights are sound, and `save` can put them elsewhere
                run.learner.has_lost_weights = run.learner.loaded is None
                raise
            except BaseException:  # a notebook's traceback would hold the devices' memory
                run.learner.drop()
                run.learner.has_lost_weights = True
                raise
            if ends_in_export(run, folder, stop):
                upload_result(config, path)
        checkpoint = run.progress.checkpoint
        result = TrainResult(
            output_dir=str(path),
            step=run.progress.step,
            history=run.history,
            stopped_by=stop.name.lower() if stop else None,
            checkpoint=str(checkpoint) if checkpoint else None,
        )
        if stop.is_signal and not (stop == Stop.SIGINT and in_notebook()):
            raise TrainingInterrupted(result)
        return result

    def _attempt(
        self,
        folder: RunFolder,
        callbacks: Sequence[Callback],
        interruption: Interruption,
        prompts: Sequence[SamplePrompt],
    ) -> Stop:
        run = self._run
        attempt = start(run, folder)
        for_callbacks = Run(
            folder.config,
            run.setup.total_steps,
            self.batches.steps_per_epoch,
            is_main_host=jax.process_index() == 0,
            step=run.progress.step,
        )
        notify = Callbacks(callbacks, for_callbacks)
        loop = Loop(run, attempt, for_callbacks, notify)
        with interruption:
            notify("on_start")
            try:
                if run.progress.step == 0:
                    record_samples(run, folder, prompts, "before")
                stop = loop(interruption)
                if stop:
                    announce_stop(stop, run.progress, folder)
                if ends_in_export(run, folder, stop):
                    finish(run, attempt, loop.write, prompts)
            finally:
                notify("on_end")
                folder.close()
        return stop

    def evaluate(self) -> Record:
        """Measures the current weights on the held-out data and the tasks.

        Returns:
          The metrics, under names that start with `eval_`.
        """
        run = self._run
        run.setup.evaluator.require_data()
        with advising(self.job):
            return run.setup.evaluator(run.learner, run.position)

    def _evaluate_on(self, data: PreparedData) -> Record:
        """Measures the current weights on held-out data that the run was not set up with."""
        run = self._run
        return run.setup.evaluator_for(data)(run.learner, run.position)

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

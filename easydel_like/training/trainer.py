"""The one trainer: the only holder of the train state and of a run's progress."""

import dataclasses
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import jax
import numpy as np

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.api.scoring import Ids, LoadedModel
from easydel_like.api.uploading import check_upload, upload_result
from easydel_like.assembly.weights import TrainedOn, Weights
from easydel_like.checking.kernels import require_sound_kernels
from easydel_like.config import RunConfig
from easydel_like.config.loading import ConfigSource, read_config
from easydel_like.console import in_notebook, log, outliving_terminal, stage
from easydel_like.data import Batch, Batches, Examples, PreparedData
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.evaluation.best import Best, followed_metric, follows_best
from easydel_like.evaluation.evaluator import Evaluator
from easydel_like.evaluation.samples import SamplePrompt, sample_prompts, warn_of_endless_answers
from easydel_like.evaluation.sparsity import sparsity_record
from easydel_like.io.ledger import Origin
from easydel_like.io.paths import as_path
from easydel_like.models.model import LanguageModel
from easydel_like.objectives.protocol import TrainingObjective
from easydel_like.online.feed import OnlineFeed
from easydel_like.online.rewards import TrainerState
from easydel_like.online.rollouts import Current
from easydel_like.outputs import resume, storage
from easydel_like.outputs.inputs import Inputs, refuse_base_folder
from easydel_like.outputs.manifest import DataFingerprints, Manifest, objective_name, run_facts
from easydel_like.outputs.run_folder import ResumePoint, RunFolder
from easydel_like.planning.advice import advising
from easydel_like.planning.jobs import with_auto_chosen
from easydel_like.reporting.callback import Callback, Record, Run
from easydel_like.reporting.compact_record import CompactRecord
from easydel_like.reporting.dispatch import Callbacks, checked_callbacks
from easydel_like.reporting.loggers import configured_loggers
from easydel_like.reporting.model_card import card_figures
from easydel_like.runtime import hosts
from easydel_like.runtime.interruption import Abandoned, Interruption, Stop
from easydel_like.runtime.memory import releasing_arrays
from easydel_like.sampling.answers import Answer
from easydel_like.sampling.choosing import Sampling
from easydel_like.sampling.text import Prompt, PromptFormat, Prompts, Request, Tools
from easydel_like.step.job import Job, check_objective
from easydel_like.step.other_models import OtherModels
from easydel_like.step.state import TrainState
from easydel_like.step.train_step import StepMetrics
from easydel_like.training.announcements import announce_start, announce_stop
from easydel_like.training.decisions import Decision, Progress
from easydel_like.training.exports import Exporter
from easydel_like.training.feeding import Feeding, from_data, from_samples
from easydel_like.training.loop import Controls, Loop
from easydel_like.training.result import TrainingInterrupted, TrainResult, latest
from easydel_like.training.resuming import set_up_to_resume
from easydel_like.training.setup import set_up
from easydel_like.training.token_choice import with_untrained_tokens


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
      history: The lines of `metrics.jsonl` so far.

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
        self._setup = set_up_to_resume(config, self._set_up)
        self._given_recipe = config.recipe  # perhaps a path, where the job holds its text
        self._identity = uuid.uuid4().hex

        self._weights: Weights | None = None  # its trained tensors are always those of `_state`
        self._state: TrainState | None = None
        self._others = OtherModels(self.job, self._setup.assembly.source)
        self._has_lost_weights = False
        self._progress = Progress()
        self.history: list[Record] = []

    @property
    def config(self) -> RunConfig:
        """The configuration, with the mesh and every `auto` filled in."""
        return self._setup.job.config

    @property
    def job(self) -> Job:
        """What is computed: `job.model`, `job.mesh` and `job.objective`."""
        return self._setup.job

    @property
    def model(self) -> LanguageModel:
        """The model, without weights. Call it as `model(ids, params=trainer.params).logits`."""
        return self.job.model

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The run's tokenizer, with its added tokens and its chat template."""
        return self._setup.assembly.assets.tokenizer

    @property
    def data(self) -> PreparedData:
        """The tokenised examples, as `data.train` and `data.eval`."""
        return self._setup.data

    @property
    def batches(self) -> Batches:
        """Each update's rows."""
        return self._setup.batches

    @property
    def params(self) -> Tree:
        """The current weights, with adapters as `LoraWeight` leaves."""
        return self._loaded_weights().params

    @property
    def state(self) -> TrainState | None:
        """The step, the trained tensors and the optimiser's state, once training has begun."""
        return self._state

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
        given = _resuming(self._given_config, resume_from_checkpoint)
        if (setup := set_up_to_resume(given, self._set_up, self._setup)) is not self._setup:
            self._setup = setup
            self._drop_weights()
            self._progress = Progress()
        self._setup.check_for_training()
        config = _resuming(self.config, resume_from_checkpoint)
        interruption = Interruption(config.training_time, self.job.mesh)
        prompts = sample_prompts(config, self._setup.assembly.assets, self.data)
        callbacks = [*configured_loggers(config), *self.callbacks]
        path = as_path(config.output_dir)
        for destination in (path, path / storage.MERGED):
            hosts.together(refuse_base_folder, config, destination)
        check_upload(config, path)

        with outliving_terminal(), storage.held(path, self._identity), advising(self.job):
            folder = self._open_folder(config)
            try:
                stop = self._run(folder, callbacks, interruption, prompts)
            except OSError:  # any loaded weights are sound, and `save` can put them elsewhere
                self._has_lost_weights = self._weights is None
                raise
            except BaseException:  # a notebook's traceback would hold the devices' memory
                self._drop_weights()
                self._has_lost_weights = True
                raise
            if self._exports(folder, stop):
                upload_result(config, path)
        checkpoint = self._progress.checkpoint
        result = TrainResult(
            output_dir=str(path),
            step=self._progress.step,
            history=self.history,
            stopped_by=stop.name.lower() if stop else None,
            checkpoint=str(checkpoint) if checkpoint else None,
        )
        if stop.is_signal and not (stop == Stop.SIGINT and in_notebook()):
            raise TrainingInterrupted(result)
        return result

    def evaluate(self) -> Record:
        """Measures the current weights on the held-out data and the tasks.

        Returns:
          The metrics, under names that start with `eval_`.
        """
        if not self._setup.evaluator.has_data:
            raise UserError(
                "There is nothing to evaluate on. Set test_datasets, val_set_size or eval_tasks."
            )
        with advising(self.job):
            return self._measure(self._setup.evaluator)

    def _evaluate_on(self, examples: Examples | None) -> Record:
        """Measures the current weights on examples that the run was not set up with."""
        return self._measure(self._setup.evaluator_for(examples))

    def _measure(self, evaluator: Evaluator) -> Record:
        state = self._position if self._progress.step else TrainerState()
        return evaluator(self.params, self._others, state=state)

    def generate(
        self,
        prompts: Prompts,
        *,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        stop: str | Sequence[str] = (),
        seed: int = 0,
        chat: bool | None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str | list[str]:
        """Answers with the current weights. The arguments are those of `easydel_like.generate`.

        Returns:
          The answer, or a list of answers to a list of prompts.
        """
        assets = self._setup.assembly.assets
        form = PromptFormat(chat, tools, chat_template_kwargs)
        sampling = Sampling(
            max_new_tokens, temperature, top_k, top_p, min_p, repetition_penalty, stop
        )
        request = Request.of(assets, prompts, form, sampling, seed)
        return request.texts(self._answers(request))

    def _answers(self, request: Request) -> list[Answer]:
        assets = self._setup.assembly.assets
        return request.answers(self.job.spec, self.params, assets, self.config.decode_batch_size)

    def logits(self, prompt: Prompt | Ids, *, chat: bool | None = None) -> np.ndarray:
        """Is `LoadedModel.logits`, with the current weights."""
        return self._as_loaded().logits(prompt, chat=chat)

    def log_probs(
        self, prompt: Prompt | Ids, completion: str | Ids, *, chat: bool | None = None
    ) -> np.ndarray:
        """Is `LoadedModel.log_probs`, with the current weights."""
        return self._as_loaded().log_probs(prompt, completion, chat=chat)

    def _as_loaded(self) -> LoadedModel:
        return LoadedModel(self.model, self.params, self._setup.assembly.assets)

    def save(self, folder: str | os.PathLike[str] | None = None, *, merge: bool = False) -> None:
        """Exports the current weights: the adapter, or the whole model if there is none.

        It replaces an earlier export of this run, and another run's if `overwrite_output_dir` is
        set. It never replaces a file of the user's, nor a trained model with an untrained one.

        Args:
          folder: Where to write. By default it is `output_dir`.
          merge: Whether to merge the adapter into its base, and write the whole model.
        """
        self._exporter().write(as_path(folder or self.config.output_dir), merge=merge)

    # The weights.

    def _loaded_weights(self) -> Weights:
        self._refuse_lost_weights()
        if self._weights is None:
            self._weights = self._setup.assembly.load()
        return self._weights

    def _refuse_lost_weights(self) -> None:
        if self._has_lost_weights:
            raise UserError(
                "The weights were let go when training failed. Train again, or open a checkpoint "
                f"in {self.config.output_dir} with easydel_like.generate or export."
            )

    def _set_state(self, state: TrainState) -> None:
        self._state = state
        self._weights = dataclasses.replace(self._loaded_weights(), trained=state.trained)

    def _drop_weights(self) -> None:
        self._state = None
        self._weights = None
        self._others = OtherModels(self.job, self._setup.assembly.source)

    # Starting a run.

    def _open_folder(self, config: RunConfig) -> RunFolder:
        """Settles which tensors are trained, and refuses a folder that cannot take the run."""
        inputs = Inputs.of(config.replace(recipe=self._given_recipe))
        folder = RunFolder(config, self._origin, inputs)
        setup = self._setup
        if self._progress.step == 0:
            stored = resume.stored_config(folder.candidates)
            assembly = with_untrained_tokens(setup.assembly, self.data.train, stored)
            if assembly is not setup.assembly:
                setup = setup.with_assembly(assembly)
                chosen = {"peft_trainable_token_indices", "merge_lora"}
                folder.config = folder.config.replace(**assembly.config.model_dump(include=chosen))
        files = hosts.together(lambda: setup.assembly.files)
        folder.check(files, setup.step.total_steps, setup.room_needed(folder.config))
        if setup is not self._setup:  # only now, so that a refusal leaves the choice open
            self._setup = setup
            self._drop_weights()  # they are untrained, so they load the same again
        return folder

    def _run(
        self,
        folder: RunFolder,
        callbacks: Sequence[Callback],
        interruption: Interruption,
        prompts: Sequence[SamplePrompt],
    ) -> Stop:
        setup = self._setup
        header = announce_start(setup)
        evaluated_on = setup.evaluator.fingerprint(followed_metric(self.config))
        fingerprints = DataFingerprints(self.data.fingerprint, evaluated_on)
        facts = run_facts(folder.config, setup.assembly, setup.step, fingerprints)
        resumed = self._start(folder, facts)
        resumed_from = ResumePoint(resumed.path, resumed.manifest["step"]) if resumed else None
        feeding = self._feeding(folder, resumed.manifest.get("round") if resumed else None)
        del resumed  # it holds the state, which the step will take over
        folder.begin(header, setup.assembly.files, self._progress.step, self.history)

        run = Run(
            folder.config,
            setup.step.total_steps,
            self.batches.steps_per_epoch,
            is_main_host=jax.process_index() == 0,
            step=self._progress.step,
        )
        notify = Callbacks(callbacks, run)
        loop = Loop(self.job, self._controls(folder, facts, feeding), folder, run, notify)
        with interruption:
            notify("on_start")
            try:
                if self._progress.step == 0:
                    self._record_samples(folder, prompts, "before")
                stop = loop(interruption)
                if stop:
                    announce_stop(stop, self._progress, folder)
                if self._exports(folder, stop):
                    self._finish(folder, loop, resumed_from, prompts)
            finally:
                notify("on_end")
                folder.close()
        return stop

    def _exports(self, folder: RunFolder, stop: Stop) -> bool:
        """Whether the run ends in an export. An unfinished one does only where it cannot save."""
        has_only_weights = not folder.keeps_checkpoints and self._progress.step > 0
        return not stop.leaves_unfinished or has_only_weights

    def _start(self, folder: RunFolder, facts: Manifest) -> resume.Resumed | None:
        """Compiles the step and makes its first state, from a checkpoint if there is one."""
        step = self._setup.step
        self._state = None  # an earlier run's optimiser state makes room
        self._has_lost_weights = False
        self._progress = Progress()
        self.history = []
        resumed = None
        if folder.candidates:
            self._drop_weights()
            resumed = resume.resume(folder.candidates, step.abstract_state, facts)

        spec = self.job.spec
        require_sound_kernels(
            spec.arch, self.job.execution, spec.model.dtype, spec.mesh, self.config.decodes
        )
        with stage("Compiling the step"):  # before loading, so that a job too large fails early
            self._setup.compile()
        if resumed is None:
            self._set_state(step.initial_state(self._loaded_weights().trained))
        else:
            self._go_on_from(resumed, folder, facts)
        return resumed

    def _go_on_from(self, resumed: resume.Resumed, folder: RunFolder, facts: Manifest) -> None:
        manifest = resumed.manifest
        point = ResumePoint(resumed.path, manifest["step"])
        trained_on = TrainedOn(manifest["base_checksums"], str(resumed.path))
        assembly = dataclasses.replace(self._setup.assembly, trained_on=trained_on)
        self._weights = assembly.load(trained=resumed.state.trained)
        self._state = resumed.state
        self._others = OtherModels(self.job, assembly.source, manifest.get("other_checksums"))

        best = resume.comparable_best(manifest, facts)
        needs_best = self.config.load_best_model_at_end
        if needs_best and best.step and not folder.find_checkpoint(best.step, point):
            log.warning(
                "The best checkpoint so far, of step %d, is not there. load_best_model_at_end "
                "chooses among the evaluations from here on.",
                best.step,
            )
            best = Best()
        self._progress = Progress(point.step, best, manifest["owes_evaluation"], resumed.path)
        self.history = folder.history_until(resumed)
        log.info("Resuming from %s.", resumed.path)

    def _feeding(self, folder: RunFolder, saved_round: str | None) -> Feeding:
        """Reads any reference and teacher, and returns the batches to train on."""
        setup = self._setup
        if setup.rollouts:
            _ = self._others.weights
            has_scored = any("reward" in line for line in self.history)
            feed = OnlineFeed(setup.rollouts, setup.batches, has_scored, saved_round)
            return from_samples(feed, self._current, folder)
        self._others.precompute(filter(None, [setup.feed, setup.evaluator.held_out]), self.params)
        _ = self._others.weights
        return from_data(self._others.scored(setup.feed, self.params))

    def _current(self) -> Current:
        return Current(self.params, self._others.weights, self._position)

    @property
    def _position(self) -> TrainerState:
        step = self._progress.step
        return TrainerState(step, self._setup.step.total_steps, step / self.batches.steps_per_epoch)

    # What the loop asks for.

    def _controls(self, folder: RunFolder, facts: Manifest, feeding: Feeding) -> Controls:
        return Controls(
            progress=lambda: self._progress,
            feeding=feeding,
            update=self._update,
            evaluate=self._evaluate_in_run,
            record=partial(self._record, folder),
            save_checkpoint=partial(self._save_checkpoint, folder, facts, feeding),
        )

    def _advance(self, **changes: Any) -> None:
        self._progress = dataclasses.replace(self._progress, **changes)

    def _update(self, batch: Batch) -> StepMetrics:
        assert self._state is not None
        frozen = self._loaded_weights().frozen
        state, metrics = self._setup.step(self._state, frozen, self._others.weights, batch)
        self._set_state(state)
        self._advance(step=self._progress.step + 1)
        return metrics

    def _evaluate_in_run(self) -> Record | None:
        self._advance(owes_evaluation=False)
        if not self._setup.evaluator.has_data:
            return None
        record = self._setup.evaluator(self.params, self._others, self._position)
        if step := self._progress.step:  # the untrained model has no checkpoint to go back to
            self._advance(best=self._progress.best.after(record | {"step": step}, self.config))
        return record

    def _record(self, folder: RunFolder, record: Record) -> None:
        self.history.append(CompactRecord(record))
        folder.append_metrics(record)

    def _save_checkpoint(
        self, folder: RunFolder, facts: Manifest, feeding: Feeding, decision: Decision
    ) -> None:
        assert self._state is not None
        progress = self._progress
        changing = {
            "base_checksums": self._loaded_weights().base_checksums,
            "other_checksums": self._others.checksums,
            "best": dataclasses.asdict(progress.best),
            "owes_evaluation": decision.owes_evaluation,
            "is_interim": decision.is_interim,
        }
        if unfinished_round := feeding.saved_after(progress.step):
            changing["round"] = unfinished_round
        checkpoint = folder.save_checkpoint(
            progress.step,
            self._state,
            {**facts, **changing},
            self._setup.assembly.files,
            spared_step=progress.best.step if follows_best(self.config) else None,
        )
        self._advance(checkpoint=checkpoint, owes_evaluation=decision.owes_evaluation)

    # Finishing a run.

    def _finish(
        self,
        folder: RunFolder,
        loop: Loop,
        resumed_from: ResumePoint | None,
        prompts: Sequence[SamplePrompt],
    ) -> None:
        step = self._progress.step
        best_step = self._progress.best.step
        if self.config.load_best_model_at_end and best_step and best_step != step:
            self._go_back_to(best_step, folder, resumed_from)
        if self.job.spec.sparse:
            record = sparsity_record(self.job.spec, self.params)
            share = 100 * record["sparsity"]
            log.info("Sparsity: %.2f%% of all weights, %s.", share, record["sparsity_structure"])
            if not any("sparsity" in line and line["step"] == step for line in self.history):
                loop.write({"step": step} | record)
        self._exporter().write_result(folder.path)
        try:
            self._record_samples(folder, prompts, "after")
        except Exception as error:  # the result is safe, and worth more than its samples
            log.warning("The answers after training could not be recorded: %s", repr(error))

    def _go_back_to(self, step: int, folder: RunFolder, resumed_from: ResumePoint | None) -> None:
        metric = followed_metric(self.config)
        log.info("Going back to step %d, which had the best %s.", step, metric)
        self._state = None  # the optimiser's state makes room; the last weights stay for now
        if state := folder.restore_best(step, resumed_from, self._setup.step.abstract_state):
            self._set_state(state)
            self._advance(restored_step=step)

    def _record_samples(
        self, folder: RunFolder, prompts: Sequence[SamplePrompt], moment: Literal["before", "after"]
    ) -> None:
        if not prompts:
            return
        sampling = Sampling(self.config.eval_max_new_tokens)
        try:
            answers = self._answers(Request([prompt.ids for prompt in prompts], sampling))
        except Abandoned:  # the loop answers the signal, or else the run is over
            return
        pairs = zip(prompts, answers, strict=True)
        folder.write_samples(moment, {prompt.text: answer.text for prompt, answer in pairs})
        if moment == "after" and self.data.end_of_turn_ids:
            warn_of_endless_answers(answers, self.config)

    # Exporting.

    @property
    def _origin(self) -> Origin:
        run = resume.run_identity(
            self.config,
            self.data.fingerprint,
            self.job.rows_per_update,
            objective_name(self.job.objective),
        )
        return Origin(run, self._identity, self._progress.step)

    def _exporter(self) -> Exporter:
        self._refuse_lost_weights()
        step_of_weights = self._progress.restored_step or self._progress.step
        figures = latest(line for line in self.history if line["step"] <= step_of_weights)
        return Exporter(
            config=self.config.replace(recipe=self._given_recipe),
            assembly=self._setup.assembly,
            weights=self._weights,
            origin=self._origin,
            objective=objective_name(self.job.objective),
            figures=card_figures(figures),
        )


def _resuming(config: RunConfig, checkpoint: str | os.PathLike[str] | bool | None) -> RunConfig:
    if checkpoint is True:
        return config.replace(resume_from_checkpoint=None, auto_resume_from_checkpoints=True)
    if checkpoint:
        return config.replace(resume_from_checkpoint=os.fspath(checkpoint))
    return config

"""The one trainer. Every door ends here."""

import os
import uuid
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_core.lora import Tree, named_weights
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.data import Batches, Counts, Examples, PreparedData, prepare
from easydel_like.hub.files import as_path
from easydel_like.hub.ledger import Origin
from easydel_like.hub.writing import holds_export
from easydel_like.models.model import LanguageModel
from easydel_like.reporting.callback import Callback, Record, Run
from easydel_like.reporting.dispatch import Callbacks, checked_callbacks
from easydel_like.reporting.loggers import configured_loggers
from easydel_like.training import agreement, header, hosts, storage
from easydel_like.training.destination import exporting_to, record_origin
from easydel_like.training.evaluation import Best, Evaluator
from easydel_like.training.exporting import export
from easydel_like.training.feed import BatchShape
from easydel_like.training.inputs import Inputs, refuse_base_folder
from easydel_like.training.interruption import Interruption, Stop
from easydel_like.training.loop import Loop
from easydel_like.training.outputs import Outputs
from easydel_like.training.recipe import sparsity_record
from easydel_like.training.result import TrainResult, latest
from easydel_like.training.resume import run_identity
from easydel_like.training.samples import Samples, is_chat
from easydel_like.training.step import TrainState, TrainStep
from easydel_like.training.tasks import load_task
from easydel_like.training.timeline import Timeline
from easydel_like.training.tuned import TunedModel
from easydel_like.training.updates import Updates

CARD_FIGURES = ("step", "epoch", "loss", "eval_loss", "eval_accuracy")


class Trainer:
    """Checks the configuration and prepares the data at once; loads weights when they are first needed.

    `model` and `params` stand in for `base_model`'s files, and `tokenizer` for its tokenizer. None is changed.
    """

    def __init__(
        self,
        config: RunConfig,
        *,
        model: LanguageModel | None = None,
        params: Any = None,
        tokenizer: Any = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        hosts.start_runtime()
        agreement.require_same_settings(config)
        self.callbacks = checked_callbacks(callbacks)
        self._updates: Updates | None = None
        self._given_recipe = config.recipe  # the job holds its text, and this may be its path
        self._run: Run | None = None
        self._identity = uuid.uuid4().hex
        self._went_back_to: int | None = None
        self.history: list[Record] = []
        self.tuned = hosts.together(TunedModel.describe, config, model.config if model else None, params, tokenizer)
        self.job = self.tuned.job
        hosts.together(self._prepare_data)
        agreement.require_same_inputs(self.tuned, self.data)

    def _prepare_data(self) -> None:
        job, config, tokenizer = self.job, self.job.config, self.tuned.tokenizer
        rows_needed = config.max_steps and config.max_steps * job.rows_per_update
        has_data = config.datasets or config.test_datasets or not config.eval_tasks
        self.data = (
            prepare(config, tokenizer, job.arch.vocab_size, rows_needed=rows_needed)
            if has_data
            else PreparedData(Examples([]), None, Counts(), None, [])
        )
        self.tuned.add_stop_ids(self.data.end_of_turn_ids)
        self.tuned.chat = is_chat(self.data.train, tokenizer)
        tasks = [load_task(spec, tokenizer, config.sequence_len) for spec in config.eval_tasks]
        self._evaluator = Evaluator(job, self.data.eval, tasks)

    @property
    def config(self) -> RunConfig:
        return self.job.config

    @property
    def params(self) -> Tree:
        """The current weights, with adapters as `LoraWeight` leaves."""
        return self.tuned.params

    @property
    def state(self) -> TrainState | None:
        """The step, trained tensors and optimiser state, once training has begun."""
        return self._updates.state if self._updates else None

    @cached_property
    def batches(self) -> Batches:
        config = self.config
        return Batches(
            self.data.train, sequence_len=config.sequence_len, rows_per_update=self.job.rows_per_update,
            packing=config.sample_packing, pad_to_sequence_len=config.pad_to_sequence_len, shuffle=config.shuffle,
            seed=config.seed,
        )  # fmt: skip

    def evaluate(self) -> Record:
        """Of the current weights, on the held-out data and the tasks."""
        if not self._evaluator.metric_names:
            raise UserError("There is nothing to evaluate on. Set test_datasets, val_set_size or eval_tasks.")
        return self._evaluator(self.params)

    def generate(self, prompts: Any, **options: Any) -> Any:
        """With the current weights; see `easydel_like.generate`."""
        return self.tuned.generate(prompts, **options)

    def save(self, folder: str | os.PathLike[str] | None = None, *, merge: bool = False) -> None:
        """Exports the adapter, or the whole model if there is no adapter or with `merge`.

        It replaces an earlier export of this run, and another run's if `overwrite_output_dir` is
        set. It never replaces a file of the user's, nor a trained model with an untrained one.
        """
        self._export(as_path(folder or self.config.output_dir), self._origin, merge=merge)

    @property
    def _origin(self) -> Origin:
        step = self._run.step if self._run else 0
        return Origin(run_identity(self.config, self.data.fingerprint), self._identity, step)

    def _export(self, folder: epath.Path, origin: Origin, *, merge: bool = False) -> None:
        self.tuned.step = origin.step or None
        last = self._went_back_to or origin.step
        figures = latest([line for line in self.history if line["step"] <= last])
        results = {name: figures.get(name) for name in CARD_FIGURES}
        overwrite = self.config.overwrite_output_dir
        config = self.config.replace(recipe=self._given_recipe)
        with exporting_to(folder, config, self.tuned.assets, origin, overwrite=overwrite):
            export(self.tuned, folder, merge=merge, results=results)

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainResult:
        """Trains, and exports to `output_dir`. The argument replaces the configuration's; True means the newest."""
        config = self.config
        if resume_from_checkpoint is True:
            config = config.replace(resume_from_checkpoint=None, auto_resume_from_checkpoints=True)
        elif resume_from_checkpoint:
            config = config.replace(resume_from_checkpoint=os.fspath(resume_from_checkpoint))
        if not len(self.data.train):
            raise UserError("There is no training data. Add datasets: [{path: FILE}].")
        interruption, samples = Interruption(config.training_time), Samples(self.tuned, self.data)
        callbacks = [*configured_loggers(config), *self.callbacks]
        timeline, step = self._check(config)
        fingerprints = {
            "data_fingerprint": self.data.fingerprint,
            "evaluation_fingerprint": self._evaluator.fingerprint(Best.metric(config)),
        }
        with storage.held(as_path(config.output_dir), self._identity):
            inputs = Inputs.of(config.replace(recipe=self._given_recipe))
            outputs = Outputs(timeline, self.tuned, step, self._origin, inputs, fingerprints)
            try:
                return self._train(self._start(outputs, callbacks), interruption, samples)
            except OSError:  # the weights are sound, and `save` can put them elsewhere
                raise
            except BaseException:
                self._release_state()
                self.tuned.release()
                raise

    def _release_state(self) -> None:
        if self._updates:
            self._updates.set_state(None)

    def _train(self, loop: Loop, interruption: Interruption, samples: Samples) -> TrainResult:
        run, outputs = loop.run, loop.outputs
        with interruption:
            loop.notify("on_start")
            try:
                if run.step == 0:
                    samples.record(self.tuned, outputs.folder, "before")
                stop = loop(interruption)
                if stop:
                    _announce(stop, run.step, outputs)
                if not (stop.leaves_unfinished and outputs.is_shared):
                    self._finish(loop, samples)
            finally:
                loop.notify("on_end")
                outputs.close()
        checkpoint = str(outputs.newest) if outputs.newest else None
        return TrainResult(str(outputs.folder), run.step, self.history, stop.name.lower() if stop else None, checkpoint)

    def _check(self, config: RunConfig) -> tuple[Timeline, TrainStep]:
        """Touches neither the weights nor the output folder."""
        job, timeline = self.job, Timeline(config, self.batches.steps_per_epoch)
        metric_names = self._evaluator.metric_names
        Best.check(config, metric_names if config.eval_strategy != "no" else [])
        if not metric_names and (config.eval_steps or config.evals_per_epoch or config.eval_on_start):
            log.info("No effect here: the evaluation schedule (there is no val_set_size, test_datasets or eval_tasks).")
        shape = BatchShape.holding(*self.batches.shape(timeline.total_steps), job.mesh, job.rows_per_pass)
        step = TrainStep(job, shape, timeline.total_steps)
        hosts.together(lambda: self.tuned.base)  # checks the names and shapes of its tensors
        folder = as_path(config.output_dir)
        for destination in (folder, folder / storage.MERGED):
            hosts.together(refuse_base_folder, config, destination)
        return timeline, step

    def _start(self, outputs: Outputs, callbacks: list[Callback]) -> Loop:
        """The output folder changes last, when nothing is left to refuse."""
        step, timeline = outputs.step, outputs.timeline
        summary = header.header(step, self.data, self.batches)
        log.info("\n".join(f"{name + ':':<12}{line}" for name, line in summary.items()))
        header.warn_of_waste(step)
        self._updates = self._run = self._went_back_to = None  # an earlier run's optimiser state
        self.tuned.is_lost = False
        self._updates = Updates(self.tuned, step, self.batches, outputs.restore())
        header.warn_of_untrained_tokens(self.tuned, self.data)
        hosts.together(outputs.begin, summary)
        self.history = outputs.history
        is_main_host = jax.process_index() == 0
        run = Run(outputs.config, timeline.total_steps, timeline.steps_per_epoch, is_main_host, outputs.first_step)
        self._run = run
        evaluate = (lambda heed: self._evaluator(self.params, heed)) if self._evaluator.metric_names else None
        return Loop(run, self._updates, outputs, Callbacks(callbacks, run), evaluate)

    def _finish(self, loop: Loop, samples: Samples) -> None:
        step = loop.run.step
        outputs = loop.outputs
        if self.config.load_best_model_at_end and outputs.best.step not in (None, step):
            self._go_back_to_best(loop)
        if self.job.sparse:
            record = sparsity_record(named_weights(self.params), self.job.parameters)
            log.info("Sparsity: %.2f%% of all weights, %s.", 100 * record["sparsity"], record["sparsity_structure"])
            if not any("sparsity" in line and line["step"] == step for line in self.history):
                loop.write({"step": step} | record)
        try:
            self._export_result(outputs.folder)
        except UserError as refusal:  # something came into the folder while the run trained
            name = hosts.from_all_hosts(f"export-{step}-{uuid.uuid4().hex[:6]}")[0]
            self._export_result(outputs.folder / name)
            raise OSError(f"{refusal} The result is in {outputs.folder / name} instead.") from None
        try:
            samples.record(self.tuned, outputs.folder, "after")
        except Exception as error:  # the result is safe, and worth more than its samples
            log.warning("The answers after training could not be recorded: %s", repr(error))

    def _go_back_to_best(self, loop: Loop) -> None:
        best = loop.outputs.best
        metric = Best.metric(self.config)
        log.info("Going back to step %d, which had the best %s.", best.step, metric)
        assert self.state is not None
        # The optimiser's state makes room. The last weights stay until the best are read.
        loop.updates.set_state(TrainState(self.state.step, self.state.trained, None))
        if state := loop.outputs.restore_best():
            loop.updates.set_state(state)
            self._went_back_to = best.step

    def _export_result(self, folder: epath.Path) -> None:
        merged = folder / storage.MERGED
        self._export(folder, self._origin._replace(owes_merge=self.config.merge_lora))
        if self.config.merge_lora:
            self._export(merged, self._origin, merge=True)
            hosts.together(record_origin, folder, self._origin)
        elif holds_export(merged):
            log.warning("%s is not of these weights. Set merge_lora: true to renew it.", merged)
        log.info("Saved the %s to %s.", "adapter" if self.job.adaptation else "model", folder)


def _announce(stop: Stop, step: int, outputs: Outputs) -> None:
    cause = stop.name.replace("TIME_LIMIT", "training_time")
    if not stop.leaves_unfinished:
        log.info("Stopped at step %d: %s.", step, cause.lower().replace("_", " "))
    elif not outputs.is_shared:
        log.warning("Stopped by %s at step %d. Without shared storage, only the weights so far are kept.", cause, step)
    else:
        is_pinned = outputs.config.resume_from_checkpoint  # which would win over the newest
        key = f"resume_from_checkpoint: {outputs.newest}" if is_pinned else "auto_resume_from_checkpoints: true"
        log.warning(
            "Stopped by %s at step %d, and saved %s. To go on, run again with %s.", cause, step, outputs.newest, key
        )

"""The one trainer. Every door ends here."""

import dataclasses
import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_core.lora import Tree, named_weights
from easydel_like.config import RunConfig
from easydel_like.console import log, stage
from easydel_like.data import Batch, Batches, Counts, Examples, PreparedData, prepare
from easydel_like.models.model import LanguageModel
from easydel_like.reporting.callback import Callback, Record, Run
from easydel_like.reporting.dispatch import Callbacks
from easydel_like.reporting.loggers import configured_loggers
from easydel_like.training import header, hosts, storage
from easydel_like.training.evaluation import Best, Evaluator
from easydel_like.training.exporting import export
from easydel_like.training.feed import BatchShape, device_batch
from easydel_like.training.interruption import Interruption, Stop
from easydel_like.training.loop import Loop
from easydel_like.training.outputs import Outputs
from easydel_like.training.recipe import sparsity_record
from easydel_like.training.records import Recorder
from easydel_like.training.result import TrainResult, latest
from easydel_like.training.samples import Samples, is_chat
from easydel_like.training.step import StepMetrics, TrainState, TrainStep
from easydel_like.training.tasks import load_task
from easydel_like.training.timeline import Timeline
from easydel_like.training.tuned import TunedModel

MAY_DIFFER_BY_HOST = {
    "output_dir",
    "dataset_prepared_path",
    "base_model",
    "datasets",
    "test_datasets",
    "lora_model_dir",
    "training_time",
}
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
        hosts.require_agreement(config.model_dump(mode="json", exclude=MAY_DIFFER_BY_HOST))
        self.callbacks = list(callbacks)
        self.state: TrainState | None = None
        self.history: list[Record] = []
        self.tuned: TunedModel = hosts.together(TunedModel.describe, config, model and model.config, params, tokenizer)
        self.job = self.tuned.job
        hosts.together(self._prepare_data)
        fingerprints = {"the training data": self.data.train, "the evaluation data": self.data.eval}
        hosts.require_agreement(
            {
                name: f"{len(examples)} examples, {examples.fingerprint[:12]}"
                for name, examples in fingerprints.items()
                if examples
            }
            | {"base_model's config": repr(self.job.arch)[:2000]}
        )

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
        """Exports the current weights: the adapter, or the whole model if there is none or with `merge`."""
        path = epath.Path(folder or self.config.output_dir).expanduser()
        storage.refuse_base_folder(self.config, path)
        figures = latest(self.history)
        export(self.tuned, path, merge=merge, results={name: figures.get(name) for name in CARD_FIGURES})

    def train(self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None) -> TrainResult:
        """Trains, and exports to `output_dir`. The argument replaces the configuration's; True means the newest."""
        config = self.config
        if resume_from_checkpoint is True:
            config = config.replace(resume_from_checkpoint=None, auto_resume_from_checkpoints=True)
        elif resume_from_checkpoint:
            config = config.replace(resume_from_checkpoint=os.fspath(resume_from_checkpoint))
        if not len(self.data.train):
            raise UserError("There is no training data. Add datasets: [{path: FILE}].")
        try:
            return self._train(config, Interruption(config.training_time))
        except BaseException:
            self.state = None
            self.tuned.release()
            raise

    def _train(self, config: RunConfig, interruption: Interruption) -> TrainResult:
        job, timeline = self.job, Timeline(config, self.batches.steps_per_epoch)
        Best.check(config, self._evaluator.metric_names if config.eval_strategy != "no" else [])
        shape = BatchShape.holding(*self.batches.shape(timeline.total_steps), job.mesh, job.rows_per_pass)
        step = TrainStep(job, shape, timeline.total_steps)
        callbacks, samples = [*configured_loggers(config), *self.callbacks], Samples(self.tuned, self.data)
        hosts.together(lambda: self.tuned.base)
        outputs = Outputs(config, self.tuned, step, timeline, self.data.fingerprint)
        summary = header.header(step, self.data, self.batches)
        log.info("\n".join(f"{name + ':':<12}{line}" for name, line in summary.items()))
        header.warn_of_waste(step)
        if not self._evaluator.metric_names and (config.eval_steps or config.evals_per_epoch or config.eval_on_start):
            log.info("No effect here: the evaluation schedule (there is no val_set_size, test_datasets or eval_tasks).")
        with stage("Compiling the step"):
            compiled = step.compile()
        self.state = outputs.restore()
        run = Run(
            outputs.config, timeline.total_steps, timeline.steps_per_epoch, jax.process_index() == 0, outputs.first_step
        )
        header.warn_of_untrained_tokens(self.tuned, self.data)
        hosts.require_agreement(
            {f"the checksum of base_model's {path}": x for path, x in self.tuned.base_checksums.items()}
        )
        self.state = self.state or step.initial_state(self.tuned.trained)  # type: ignore[arg-type]
        notify = Callbacks(callbacks, run)

        def update(batch: Batch) -> StepMetrics:
            self.state, metrics = compiled(self.state, self.tuned.frozen, batch)
            self.tuned.trained = self.state.trained  # type: ignore[union-attr]
            return metrics

        def write(record: Record) -> None:
            outputs.write(record)
            notify("on_log", record)

        def save(number: int) -> None:
            if path := outputs.save(number, self.state):  # type: ignore[arg-type]
                notify("on_checkpoint", path)

        loop = Loop(
            run, dataclasses.replace(timeline, config=outputs.config), outputs.best, notify, hosts.Votes(job.mesh),
            Recorder(job), lambda number: device_batch(self.batches, number, shape, job.mesh), update,
            self.evaluate if self._evaluator.metric_names else None, save, outputs.poll, write,
        )  # fmt: skip
        with interruption:
            self.history = outputs.begin(summary)
            notify("on_start")
            try:
                if run.step == 0:
                    samples.record(self.tuned, outputs.folder, "before")
                stop = loop(interruption)
                outputs.wait()
                self._finish(stop, run, outputs, samples, write)
            finally:
                notify("on_end")
                outputs.close()
        return TrainResult(
            str(outputs.folder), run.step, self.history, stop.name.lower() if stop else None, outputs.newest()
        )

    def _finish(self, stop: Stop, run: Run, outputs: Outputs, samples: Samples, write: Any) -> None:
        if stop.leaves_unfinished and outputs.is_shared:
            log.warning(
                "Stopped by %s at step %d, and saved %s. Run again with auto_resume_from_checkpoints: true to go on.",
                *(stop.name.replace("TIME_LIMIT", "training_time"), run.step, outputs.newest()),
            )
            return
        if stop:
            log.info("Stopped at step %d: %s.", run.step, stop.name.lower().replace("_", " "))
        if self.config.load_best_model_at_end and outputs.best.step not in (None, run.step):
            log.info("Going back to step %d, which had the best %s.", outputs.best.step, Best.metric(self.config))
            self.state = self.tuned.trained = None
            self.state = outputs.restore_best()
        samples.record(self.tuned, outputs.folder, "after")
        if self.job.sparse:
            record = sparsity_record(named_weights(self.params), self.job.parameters)
            log.info("Sparsity: %.2f%% of all weights, %s.", 100 * record["sparsity"], record["sparsity_structure"])
            if not any("sparsity" in line and line["step"] == run.step for line in self.history):
                write({"step": run.step} | record)
        self.save(outputs.folder)
        if self.config.merge_lora:
            self.save(outputs.folder / storage.MERGED, merge=True)
        log.info("Saved the %s to %s.", "adapter" if self.job.adaptation else "model", outputs.folder)

"""The methods that all of TRL's trainers have."""

import abc
import dataclasses
import math
import os
import statistics
import time
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import optax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.api.generation import with_generate_options
from easydel_like.compat.arguments import OWN_LOSS, Keys, refuse_keywords
from easydel_like.compat.data import Dataset, evaluate_on, overlap_keys
from easydel_like.compat.hooks import hooks_with, is_overridden, refuse_hooks
from easydel_like.compat.trl.accelerator import Accelerator
from easydel_like.compat.trl.arguments import BaseConfig, as_config
from easydel_like.compat.trl.callbacks import TrainerCallback, TrainerState
from easydel_like.compat.trl.events import Events, events_never_fired
from easydel_like.compat.trl.hooks import EVALUATE_REMEDY, HOOKS, MISSING
from easydel_like.compat.trl.missing import ExplainsMissing
from easydel_like.compat.trl.model_keys import ModelArguments, parts_of_processor
from easydel_like.compat.trl.translation import translate
from easydel_like.compat.trl.uploading import Upload
from easydel_like.config.loading import check_each_key
from easydel_like.config.refusals import Refusals
from easydel_like.console import log, note_no_effect
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.models.config import PretrainedConfig
from easydel_like.outputs import checkpoint_folders
from easydel_like.reporting.callback import Callback, Record
from easydel_like.runtime import hosts
from easydel_like.runtime.interruption import Stop
from easydel_like.sampling.text import Prompts
from easydel_like.training.result import TrainingInterrupted
from easydel_like.training.trainer import Trainer

Path = str | os.PathLike[str]
AnyCallback = TrainerCallback | Callback | type[TrainerCallback] | type[Callback]
Optimizers = tuple[optax.GradientTransformation | None, None]
UNSUPPORTED = {
    "compute_metrics": (
        "Logits are never held whole. Loss and accuracy are built in, and eval_tasks scores "
        "choices."
    ),
    "preprocess_logits_for_metrics": (
        "Logits are never held whole. Accuracy is built in, and a callback's on_evaluate can add "
        "more metrics."
    ),
    "compute_loss_func": f"label_smoothing_factor and z_loss are built in. {OWN_LOSS}",
    "optimizer_cls_and_kwargs": "Set optim, or pass optimizers=(an optax transform, None).",
    "model_init": "Pass a hub id or a folder as model.",
    "data_args": "Pass train_dataset and max_seq_length.",
}


class TrainOutput(NamedTuple):
    """What a trainer's `train` returns."""

    global_step: int
    training_loss: float
    metrics: Record


@dataclasses.dataclass(frozen=True)
class TrainedModel(ExplainsMissing):
    """`trainer.model`, with those methods of a PEFT model that need no torch."""

    _remedy = (
        "It is no torch module. Call trainer.generate, or write it with save_pretrained and open "
        "that folder with easydel_like.load_model or transformers."
    )

    _remedies = {  # noqa: RUF012
        "push_to_hub": "Call trainer.push_to_hub(), or save_pretrained and easydel_like.upload.",
        **hooks_with(
            "To choose what is trained, set unfrozen_parameters in the config.",
            "parameters named_parameters requires_grad_",
        ),
    }

    trainer: Trainer
    merged: bool = False

    @property
    def config(self) -> PretrainedConfig:
        """The model's configuration."""
        return self.trainer.job.model.config

    def save_pretrained(self, save_directory: Path, *, safe_serialization: bool = True) -> None:
        """Writes the adapter, or the whole model if there is none or it has been merged."""
        if not safe_serialization:
            raise UserError(
                "Weights are written as safetensors only. Remove safe_serialization=False."
            )
        self.trainer.save(save_directory, merge=self.merged)

    def merge_and_unload(self) -> "TrainedModel":
        """Returns a model whose `save_pretrained` merges the adapter into the base."""
        return TrainedModel(self.trainer, merged=True)

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        """Returns the number of trained parameters, and the number of all parameters."""
        trained, frozen = self.trainer.job.spec.parameter_counts
        return trained, trained + frozen

    def print_trainable_parameters(self) -> None:
        """Prints how many of the parameters are trained."""
        trained, total = self.get_nb_trainable_parameters()
        print(f"{trained:,} of {total:,} parameters are trained ({trained / total:.2%}).")


class BaseTrainer(ExplainsMissing, abc.ABC):
    """What all of TRL's trainers have in common. A subclass reads the data, and sets the loss."""

    _config_class: ClassVar[type[BaseConfig]]
    _renames: ClassVar[Mapping[str, str] | None] = None  # see `Events`
    _remedy = "Its help() lists its methods."
    _remedies = HOOKS | MISSING

    def __init__(
        self,
        source: ModelArguments,
        args: BaseConfig | None,
        *,
        data_collator: object,
        train_dataset: Dataset | None,
        eval_dataset: Dataset | None,
        processing_class: Tokenizer | None,
        callbacks: Iterable[AnyCallback] | None,
        optimizers: Optimizers,
        overrides: Mapping[str, Any],
    ) -> None:
        model = source.model
        overrides = dict(overrides)
        tokenizer = overrides.pop("tokenizer", None)
        method = self._config_class.__name__.removesuffix("Config")
        hosts.start_runtime()
        refusals = Refusals()
        fields = [field.name for field in dataclasses.fields(self._config_class)]
        with refusals.collecting():
            refuse_keywords(overrides, [*fields, *UNSUPPORTED], UNSUPPORTED, f"{method}Trainer")
        if processing_class is None:
            processing_class = tokenizer
        elif tokenizer is not None and tokenizer is not processing_class:
            refusals.add("tokenizer and processing_class mean the same but differ. Keep one.")
        if args is None:
            args = self._config_class(f"{os.path.basename(str(model).rstrip('/'))}-{method}")
        optimizer, scheduler = optimizers

        self.args = args
        self.accelerator = Accelerator()
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self._overrides = {name: value for name, value in overrides.items() if name in fields}
        self._settings, no_effect = as_config(self._config_class, args, self._overrides)
        self._given = {
            "model": model,
            "train_dataset": train_dataset,
            "eval_dataset": eval_dataset,
            "data_collator": data_collator,
            "optimizer": optimizer,
            "tokenizer": processing_class,
            "processing_class": processing_class,
        }
        with refusals.collecting():
            self._refuse_hooks()

        keys = translate(self._settings, source, no_effect, refusals)
        if scheduler is not None or hasattr(optimizer, "param_groups"):
            refusals.add(
                "torch optimisers are not supported. Set optim, or pass (an optax transform, None)."
            )
        elif optimizer is not None:
            keys["optimizer"] = optimizer
        with refusals.collecting():
            keys |= self._own_keys(no_effect, refusals)
        keys |= self._data_keys(no_effect, refusals)
        if hasattr(processing_class, "image_processor"):
            processing_class, keys["processor_kwargs"] = parts_of_processor(processing_class)
        if refusals:
            check_each_key(keys, refusals)
            refusals.raise_all()
        note_no_effect(no_effect)

        self._events = Events(self._settings, args, self._renames)
        self._events.state.is_world_process_zero = self.is_world_process_zero()
        self._trainer = Trainer(keys, tokenizer=processing_class, callbacks=[self._events])
        self.model = TrainedModel(self._trainer)
        self.hub_model_id = self._settings.hub_model_id
        self.processing_class = self._trainer.tokenizer
        self.tokenizer = self.processing_class
        self._events.keywords = {"model": self.model, "processing_class": self.processing_class}
        for callback in callbacks or ():
            self.add_callback(callback)
        self._events.fire("on_init_end")

    @property
    def state(self) -> TrainerState:
        """The run's progress, with `global_step`, `epoch` and `log_history`."""
        return self._events.state

    def train(self, resume_from_checkpoint: Path | bool | None = None) -> TrainOutput:
        """Trains, exports the result to `output_dir`, and with `push_to_hub` uploads it.

        Args:
          resume_from_checkpoint: A checkpoint's folder, or True for the newest in `output_dir`.

        Returns:
          A named tuple of `global_step`, `training_loss` and `metrics`.

        Example:
          >>> args = SFTConfig("out", max_steps=1, hub_model_id="my-name/my-model")
          >>> trainer = SFTTrainer("my-model", args, train_dataset="chats.jsonl")
          >>> trainer.train().global_step
          1
        """
        self._refuse_hooks()
        if is_overridden(self, "save_model", BaseTrainer):
            log.warning(
                "Your save_model runs only when you call it, not at checkpoints. "
                "For those, use on_save."
            )
        self._refuse_changed_args()
        events = self._events
        events.resumed_from = self._earlier_run(resume_from_checkpoint)
        hosts.together(events.require_place_for_state)
        upload = None
        if self._settings.push_to_hub:
            upload = Upload.of(self._settings, self._trainer.config)
            upload.check()

        started = time.monotonic()
        try:
            result = self._trainer.train(resume_from_checkpoint)
        except TrainingInterrupted as interrupted:
            result = interrupted.result
        seconds = time.monotonic() - started
        steps = range(result.step - len(events.losses), result.step)
        examples = sum(map(self._trainer.batches.examples_in, steps))
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": examples / seconds,
            "train_steps_per_second": len(steps) / seconds,
            "total_flos": self.state.total_flos,
            "train_loss": statistics.fmean(events.losses or [0.0]),
        }
        events.log(metrics)
        events.save_state_or_warn()
        events.fire("on_train_end")
        stop = Stop[(result.stopped_by or "none").upper()]
        if stop.is_signal:  # Ctrl-C is as in TRL, in a notebook too
            raise KeyboardInterrupt if stop == Stop.SIGINT else TrainingInterrupted(result)
        if upload and not stop.leaves_unfinished:
            upload.send_result()
        return TrainOutput(result.step, metrics["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Dataset | None = None, *, metric_key_prefix: str = "eval"
    ) -> Record:
        """Measures the current weights.

        Args:
          eval_dataset: Data to use in place of the trainer's own evaluation data.
          metric_key_prefix: The start of each metric's name.

        Returns:
          The metrics, under TRL's names.
        """
        self._refuse_hooks()
        started = time.monotonic()
        if eval_dataset is not None:
            record, examples = evaluate_on(self._trainer, self._entry(eval_dataset, []))
        elif self.eval_dataset is None and not self._settings.eval_tasks:
            raise UserError(
                "There is nothing to evaluate on. Pass eval_dataset, here or to the trainer."
            )
        else:
            record = self._trainer.evaluate()
            examples = len(self._trainer.data.eval or ())
        seconds = time.monotonic() - started
        batch_size = self._settings.per_device_eval_batch_size * self._trainer.job.data_shards
        speed = {
            "eval_runtime": seconds,
            "eval_samples_per_second": examples / seconds,
            "eval_steps_per_second": math.ceil(examples / batch_size) / seconds,
        }
        return self._events.report_evaluation(record, prefix=metric_key_prefix, speed=speed)

    @with_generate_options
    def generate(self, prompts: Prompts, **options: Any) -> str | list[str]:
        """Answers with the current weights. The arguments are those of `easydel_like.generate`.

        Returns:
          The answer, or a list of answers to a list of prompts.
        """
        return self._trainer.generate(prompts, **options)

    def add_callback(self, callback: AnyCallback) -> None:
        """Adds a callback to the run.

        Args:
          callback: A `TrainerCallback` or an `easydel_like.Callback`, as an instance or a class.

        Example:
          >>> trainer.add_callback(transformers.EarlyStoppingCallback(3))
        """
        instance = callback() if isinstance(callback, type) else callback
        if isinstance(instance, Callback):
            self._trainer.callbacks.append(instance)
        else:
            self._events.callbacks.append(instance)
        name = type(instance).__name__
        note_no_effect(f"{name}.{event}" for event in events_never_fired(instance))

    def save_model(self, output_dir: Path | None = None) -> None:
        """Writes the adapter, or the model if there is none, with the tokenizer and the recipe.

        Args:
          output_dir: Where to write. By default it is `args.output_dir`.

        Example:
          >>> trainer.save_model("final")
        """
        self._trainer.save(output_dir)

    def save_state(self) -> None:
        """Writes `state` to `trainer_state.json` in `output_dir`, as `train` does."""
        self._events.save_state()

    def save_metrics(self, split: str, metrics: Record) -> None:
        """Writes metrics to `{split}_results.json` in `output_dir`.

        Args:
          split: The start of the file's name, such as "train".
          metrics: What `evaluate` returned, or the `metrics` of what `train` did.

        Raises:
          UserError: A file of that name is there, which this library did not write.

        Example:
          >>> trainer.save_metrics("eval", {"eval_loss": 1.5})
        """
        self._events.save_json(f"{split}_results.json", metrics)

    def log_metrics(self, split: str, metrics: Record) -> None:
        """Prints metrics on the first host. The arguments are those of `save_metrics`."""
        if not self.is_world_process_zero():
            return
        print(f"{split} metrics:")
        for name, value in sorted(metrics.items()):
            print(f"  {name} = {value}")

    def is_world_process_zero(self) -> bool:
        """Returns whether this is the first host."""
        return self.accelerator.is_main_process

    def end(self) -> None:
        """Does nothing, since `train` has closed the loggers and the hosts part when they exit."""

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: object,
    ) -> str | None:
        """Saves the current weights to `output_dir`, and uploads them to `args.hub_model_id`.

        Args:
          commit_message: It has no effect.
          blocking: It has no effect. The call returns when the upload is done.
          token: Replaces `args.hub_token`.
          revision: It must be the main branch.
          private: Replaces `args.hub_private_repo`.
          **card: Fields of TRL's model card, which have no effect. The export has its own card.

        Returns:
          The repository's address, on the first host.

        Example:
          >>> trainer.push_to_hub()
        """
        idle = {"commit_message": commit_message, "blocking": not blocking, **card}
        note_no_effect(f"push_to_hub's {name}" for name, value in idle.items() if value)
        given = {"hub_token": token, "hub_revision": revision, "hub_private_repo": private}
        overrides = {name: value for name, value in given.items() if value is not None}
        settings, _ = as_config(self._config_class, self.args, self._overrides | overrides)
        upload = Upload.of(settings, self._trainer.config)
        self._trainer.save()
        address = upload.send()
        if address:  # only the hub knows the token's owner
            self.hub_model_id = "/".join(address.split("/")[-2:])
        return address

    def _data_keys(self, no_effect: list[str], refusals: Refusals) -> Keys:
        settings = self._settings
        if self.eval_dataset is None and settings.eval_strategy != "no" and not settings.eval_tasks:
            refusals.add(
                "eval_strategy is set, but there is no eval_dataset. Pass one, or set it to 'no'."
            )
        keys = overlap_keys(self.train_dataset, self.eval_dataset)
        datasets = {"datasets": self.train_dataset, "test_datasets": self.eval_dataset}
        for key, dataset in datasets.items():
            with refusals.collecting():
                keys[key] = [] if dataset is None else [self._entry(dataset, no_effect)]
        return keys

    @abc.abstractmethod
    def _own_keys(self, no_effect: list[str], refusals: Refusals) -> Keys:
        """Returns the keys that follow from this trainer's own arguments and fields."""

    @abc.abstractmethod
    def _entry(self, dataset: Dataset, no_effect: list[str]) -> Keys:
        """Returns the entry of `datasets` that reads one data set."""

    def _refuse_hooks(self) -> None:
        """Refuses the overrides and assignments that training would ignore."""
        remedies = dict(HOOKS)
        if hasattr(self, "_trainer"):  # these now hold our own objects, or the given ones again
            if isinstance(getattr(self, "model", None), TrainedModel):
                del remedies["model"]
            for name in ("tokenizer", "processing_class"):
                if getattr(self, name, None) is self._trainer.tokenizer:
                    del remedies[name]
        evaluates = self._settings.eval_strategy != "no" or self._settings.eval_on_start
        if evaluates and is_overridden(self, "evaluate", BaseTrainer):
            remedies["evaluate"] = EVALUATE_REMEDY
        refuse_hooks(self, remedies, self._given)

    def _refuse_changed_args(self) -> None:
        before = self._settings.to_dict()
        now, _ = as_config(self._config_class, self.args, self._overrides)
        names = [
            f"args.{name}"
            for name, value in now.to_dict().items()
            if value is not before[name] and value != before[name]
        ]
        if names:
            raise UserError(
                f"{', '.join(names)} changed after the trainer was made. Make a new one."
            )

    def _earlier_run(self, resume: Path | bool | None) -> epath.Path:
        """Returns the output folder of the run to resume."""
        config = self._trainer.config
        if isinstance(resume, bool):
            named: Path = config.output_dir
        else:
            named = resume or config.resume_from_checkpoint or config.output_dir
        path = epath.Path(named).expanduser()
        if resume is True and not checkpoint_folders.checkpoint_steps(path):
            raise UserError(
                f"resume_from_checkpoint is True, but {path} has no checkpoint. To resume only "
                "when there is one, set auto_resume_from_checkpoints=True in the config."
            )
        is_checkpoint = (path / checkpoint_folders.MANIFEST).exists()
        return path.parent if is_checkpoint else path

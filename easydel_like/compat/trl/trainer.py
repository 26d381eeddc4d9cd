"""TRL's `SFTTrainer`."""

import dataclasses
import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.compat.arguments import Keys, refuse_keywords
from easydel_like.compat.data import evaluate_on
from easydel_like.compat.hooks import refuse_hooks
from easydel_like.compat.trl.arguments import SFTConfig, as_sft_config
from easydel_like.compat.trl.callbacks import Events, TrainerState
from easydel_like.compat.trl.data import collator_keys, entry_for
from easydel_like.compat.trl.hooks import EVALUATE_REMEDY, HOOKS
from easydel_like.compat.trl.translation import translate
from easydel_like.config.axolotl import note_no_effect
from easydel_like.config.loading import check_each_key
from easydel_like.config.refusals import Refusals
from easydel_like.console import log
from easydel_like.models.config import PretrainedConfig
from easydel_like.outputs import checkpoint_folders
from easydel_like.reporting.callback import Callback, Record
from easydel_like.runtime import hosts
from easydel_like.training.trainer import Trainer

Path = str | os.PathLike[str]
UNSUPPORTED = {
    "compute_metrics": "Logits are never held whole. Loss and accuracy are built in, and eval_tasks scores choices.",
    "preprocess_logits_for_metrics": "Logits are never held whole. Remove it.",
    "compute_loss_func": "label_smoothing_factor and z_loss are built in.",
    "optimizer_cls_and_kwargs": "Set optim, or pass optimizers=(an optax transform, None).",
    "model_init": "Pass a hub id or a folder as model.",
    "data_args": "Pass train_dataset and max_seq_length.",
}
# They would run between the passes of one compiled update.
NEVER_CALLED = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step", "on_prediction_step")


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: Record


@dataclasses.dataclass(frozen=True)
class TrainedModel:
    """`trainer.model`: what scripts do with it that needs no torch."""

    trainer: Trainer
    merged: bool = False

    @property
    def config(self) -> PretrainedConfig:
        return self.trainer.job.model.config

    def save_pretrained(self, save_directory: Path, *, safe_serialization: bool = True) -> None:
        if not safe_serialization:
            raise UserError("Weights are written as safetensors only. Remove safe_serialization=False.")
        self.trainer.save(save_directory, merge=self.merged)

    def merge_and_unload(self) -> "TrainedModel":
        return TrainedModel(self.trainer, merged=True)

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        trained, frozen = self.trainer.job.spec.parameter_counts
        return trained, trained + frozen

    def print_trainable_parameters(self) -> None:
        trained, total = self.get_nb_trainable_parameters()
        print(f"{trained:,} of {total:,} parameters are trained ({trained / total:.2%}).")


class SFTTrainer:
    """`model` is a hub id or a folder, of a model or of an adapter to go on training.

    Further keywords are fields of `SFTConfig`, such as `recipe`, or `max_seq_length` as older scripts pass it.
    """

    def __init__(
        self,
        model: Path,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        tokenizer: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[..., Any] | None = None,
        callbacks: Iterable[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        **overrides: Any,
    ) -> None:
        hosts.start_runtime()
        refusals = Refusals()
        settings = [field.name for field in dataclasses.fields(SFTConfig)]
        with refusals.collecting():
            refuse_keywords(overrides, [*settings, *UNSUPPORTED], UNSUPPORTED, "SFTTrainer")
        if tokenizer is not None and processing_class is not None and tokenizer is not processing_class:
            refusals.add("tokenizer and processing_class mean the same but differ. Keep one.")
        given = tokenizer if processing_class is None else processing_class
        self.args = SFTConfig(f"{os.path.basename(str(model).rstrip('/'))}-SFT") if args is None else args
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._formatting_func = formatting_func
        self._overrides = {name: value for name, value in overrides.items() if name in settings}
        self._settings, idle = as_sft_config(self.args, self._overrides)
        self._given = {
            "model": model,
            "train_dataset": train_dataset,
            "eval_dataset": eval_dataset,
            "data_collator": data_collator,
            "optimizer": optimizers[0],
            "tokenizer": given,
            "processing_class": given,
        }
        with refusals.collecting():
            self._refuse_hooks()
        if eval_dataset is None and self._settings.eval_strategy != "no" and not self._settings.eval_tasks:
            refusals.add("eval_strategy is set, but there is no eval_dataset. Pass one, or set it to 'no'.")
        keys = translate(self._settings, model, peft_config, quantization_config, idle, refusals)
        if optimizers[1] is not None or hasattr(optimizers[0], "param_groups"):
            refusals.add("torch optimisers are not supported. Set optim, or pass (an optax transform, None).")
        elif optimizers[0] is not None:
            keys["optimizer"] = optimizers[0]
        self._masking: Keys = {}
        with refusals.collecting():
            self._masking = collator_keys(data_collator, idle)
        for key, dataset in (("datasets", train_dataset), ("test_datasets", eval_dataset)):
            with refusals.collecting():
                keys[key] = [] if dataset is None else [self._entry(dataset, idle)]
        if refusals:
            check_each_key(keys, refusals)
            refusals.raise_all()
        if idle:
            note_no_effect(list(dict.fromkeys(idle)))
        self._events = Events(self._settings, self.args)
        self._events.state.is_world_process_zero = self.is_world_process_zero()
        self._trainer = Trainer(keys, tokenizer=given, callbacks=[self._events])
        self.model = TrainedModel(self._trainer)
        self.processing_class = self.tokenizer = self._trainer.tokenizer
        self._events.keywords = {"model": self.model, "processing_class": self.processing_class}
        for callback in callbacks or ():
            self.add_callback(callback)
        self._events.fire("on_init_end")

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
        if evaluates and self._is_overridden("evaluate"):
            remedies["evaluate"] = EVALUATE_REMEDY
        refuse_hooks(self, remedies, self._given)

    def _is_overridden(self, method: str) -> bool:
        return method in vars(self) or getattr(type(self), method) is not getattr(SFTTrainer, method)

    def _entry(self, dataset: Any, idle: list[str]) -> Keys:
        return entry_for(dataset, self._settings, self._formatting_func, self._masking, idle)

    @property
    def state(self) -> TrainerState:
        return self._events.state

    def is_world_process_zero(self) -> bool:
        return jax.process_index() == 0

    def add_callback(self, callback: Any) -> None:
        """One in transformers' style, or an `easydel_like.Callback`; an instance or a class."""
        callback = callback() if isinstance(callback, type) else callback
        (self._trainer.callbacks if isinstance(callback, Callback) else self._events.callbacks).append(callback)
        own = [kind for kind in type(callback).__mro__ if kind.__name__ != "TrainerCallback"]
        if unused := [event for event in NEVER_CALLED if any(event in vars(kind) for kind in own)]:
            note_no_effect([f"{type(callback).__name__}.{event}" for event in unused])

    def train(self, resume_from_checkpoint: Path | bool | None = None) -> TrainOutput:
        """Trains, and exports to `output_dir`. True resumes from its newest checkpoint."""
        self._refuse_hooks()
        if self._is_overridden("save_model"):
            log.warning("Your save_model runs only when you call it, not at checkpoints. For those, use on_save.")
        then, now = self._settings.to_dict(), as_sft_config(self.args, self._overrides)[0].to_dict()
        if names := [name for name in now if now[name] is not then[name] and now[name] != then[name]]:
            listed = ", ".join(f"args.{name}" for name in names)
            raise UserError(f"{listed} changed after the trainer was made. Make a new SFTTrainer.")
        events, started = self._events, time.monotonic()
        events.resumed_from = self._earlier_run(resume_from_checkpoint)
        result = self._trainer.train(resume_from_checkpoint)
        seconds, steps = time.monotonic() - started, len(events.losses)
        examples = sum(map(self._trainer.batches.examples_in, range(result.step - steps, result.step)))
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": examples / seconds,
            "train_steps_per_second": steps / seconds,
            "total_flos": self.state.total_flos,
            "train_loss": statistics.fmean(events.losses or [0.0]),
        }
        events.log(metrics)
        events.save_state()
        events.fire("on_train_end")
        if result.stopped_by == "sigint":  # as in TRL, what follows train() must not take the run for finished
            raise KeyboardInterrupt
        return TrainOutput(result.step, metrics["train_loss"], metrics)

    def _earlier_run(self, resume: Path | bool | None) -> epath.Path:
        """The output folder of the run to resume."""
        config = self._trainer.config
        named = (None if isinstance(resume, bool) else resume or config.resume_from_checkpoint) or config.output_dir
        path = epath.Path(named).expanduser()
        if resume is True and not checkpoint_folders.checkpoint_steps(path):
            raise UserError(
                f"resume_from_checkpoint is True, but {path} has no checkpoint. To resume only when there is one, "
                "set auto_resume_from_checkpoints=True in SFTConfig."
            )
        return path.parent if (path / checkpoint_folders.MANIFEST).exists() else path

    def evaluate(self, eval_dataset: Any = None, *, metric_key_prefix: str = "eval") -> Record:
        self._refuse_hooks()
        started = time.monotonic()
        if eval_dataset is not None:
            record, examples = evaluate_on(self._trainer, self._entry(eval_dataset, []))
        elif self.eval_dataset is None and not self._settings.eval_tasks:
            raise UserError("There is nothing to evaluate on. Pass eval_dataset, here or to the trainer.")
        else:
            record, examples = self._trainer.evaluate(), len(self._trainer.data.eval or ())
        seconds = time.monotonic() - started
        batches = -(-examples // (self._settings.per_device_eval_batch_size * self._trainer.job.data_shards))
        rates = {"runtime": seconds, "samples_per_second": examples / seconds, "steps_per_second": batches / seconds}
        return self._events.evaluated(record, None, metric_key_prefix, **rates)

    def save_model(self, output_dir: Path | None = None) -> None:
        """The adapter if there is one, or else the model; with the tokenizer and the recipe."""
        self._trainer.save(output_dir)

    def generate(self, prompts: Any, **options: Any) -> Any:
        """With the current weights; see `easydel_like.generate`."""
        return self._trainer.generate(prompts, **options)

    def save_state(self) -> None:
        self._events.save_state()

    def save_metrics(self, split: str, metrics: Record) -> None:
        self._events.save_json(f"{split}_results.json", metrics)

    def log_metrics(self, split: str, metrics: Record) -> None:
        if self.is_world_process_zero():
            print(f"{split} metrics:", *(f"  {name} = {value}" for name, value in sorted(metrics.items())), sep="\n")

    def push_to_hub(self, *_: Any, **__: Any) -> None:
        raise UserError(f"push_to_hub is not supported. Run `hf upload REPO {self._trainer.config.output_dir}`.")

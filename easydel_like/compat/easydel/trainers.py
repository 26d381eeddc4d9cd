"""EasyDeL's two trainers. They differ only in how they read a data set."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import jax
from etils import epath
from jax.sharding import Mesh

from easydel_core.errors import UserError
from easydel_core.lora import Tree, materialize
from easydel_like.compat.arguments import Keys, changed, one_of, refuse_unknown, refuse_unsupported
from easydel_like.compat.data import evaluate_on, holds_chat, holds_pair, peek
from easydel_like.compat.easydel.arguments import UNSUPPORTED, TrainArguments
from easydel_like.compat.easydel.hooks import ARGUMENT_HOOKS, EVAL_REMEDY, TRAINER_HOOKS
from easydel_like.compat.easydel.model import configured, require_backend
from easydel_like.compat.easydel.translation import translate
from easydel_like.compat.hooks import refuse_hooks
from easydel_like.config.axolotl import note_no_effect
from easydel_like.config.loading import check_each_key, read_config
from easydel_like.config.refusals import Refusals
from easydel_like.console import log
from easydel_like.hub.export_files import holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.model import LanguageModel
from easydel_like.outputs import checkpoint_folders, storage
from easydel_like.reporting.callback import Callback, Record
from easydel_like.runtime import hosts
from easydel_like.runtime.hosts import to_host
from easydel_like.training.trainer import Trainer

TRUNCATION = {"keep_end": "truncate_start", "keep_start": "truncate"}
SFT_NO_EFFECT = ("num_of_sequences", "chars_per_token", "dataset_num_proc", "dataset_batch_size", "_do_init_fns")


@dataclasses.dataclass
class EasyDelState:
    trainer: Trainer = dataclasses.field(repr=False)
    step: int

    @cached_property
    def params(self) -> Tree:
        """Under a "params" root. Adapters are merged if the run merges them, and else are `LoraWeight` leaves."""
        config, params = self.trainer.config, self.trainer.params
        dtype = "float32" if config.export_dtype == "auto" else config.export_dtype
        return {"params": materialize(params, dtype) if config.merge_lora else params}

    @property
    def opt_state(self) -> Any:
        return self.trainer.state and self.trainer.state.opt_state


@dataclasses.dataclass(frozen=True)
class CausalLMTrainerOutput:
    state: EasyDelState
    mesh: Mesh
    checkpoint_path: str
    """The folder with the result: the whole model if there is one, or else the adapter."""
    history: list[Record] = dataclasses.field(repr=False)
    """The lines of `metrics.jsonl`."""
    checkpoint_manager: None = None

    @property
    def last_save_file_name(self) -> str:
        return os.path.basename(self.checkpoint_path)

    @property
    def gather_fns(self) -> Tree:
        """For each array of `state.params`, a function that brings it to the host."""
        return jax.tree.map(lambda _: to_host, self.state.params)

    @property
    def shard_fns(self) -> Tree:
        return jax.tree.map(lambda array: jax.jit(lambda x: x, out_shardings=array.sharding), self.state.params)


class CausalLanguageModelTrainer:
    """For rows of `input_ids`, with `attention_mask` and `labels` if they have them."""

    tokenizer: Any = None

    def __init__(
        self,
        arguments: TrainArguments,
        dataset_train: Any,
        dataset_eval: Any = None,
        finetune: bool = True,
        checkpoint_path: str | os.PathLike[str] | None = None,
        *,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        hosts.start_runtime()
        self.arguments, self._dataset_eval, self._callbacks = arguments, dataset_eval, list(callbacks)
        self._given = {
            "dataset_train": dataset_train,
            "dataset_eval": dataset_eval,
            "max_training_steps": arguments.max_training_steps,
            "max_evaluation_steps": arguments.max_evaluation_steps,
        }
        self._from_scratch = not (finetune and arguments.is_fine_tuning)
        self._idle: list[str] = []
        refusals = Refusals()
        self._check_arguments(refusals)
        keys: Keys = {}
        with refusals.collecting():
            source = _source_keys(arguments, checkpoint_path)
            self._has_weights = "base_model" in source
            self._loads_checkpoint = checkpoint_path is not None
            self.model = LanguageModel(_model_config(arguments, source.get("base_model")))
            origin, revision = self.model.config.origin or ("", None)
            keys |= {"base_model": origin, "revision_of_model": None if self._has_weights else revision} | source
            keys |= translate(arguments, self.model.config, self._idle, refusals)
        with refusals.collecting():
            keys |= self._data_keys()
        with refusals.collecting():
            keys["datasets"] = [self._entry(dataset_train)]
            if arguments.do_eval and dataset_eval is not None:
                keys["test_datasets"] = [self._entry(dataset_eval)]
        if refusals:
            check_each_key(keys, refusals)
            refusals.raise_all()
        if self._idle:
            note_no_effect(list(dict.fromkeys(self._idle)))
        self.config = read_config(keys, {}, needs_base=False)

    def _check_arguments(self, refusals: Refusals) -> None:
        """Adds the mistakes that show without the model and the data."""
        arguments = self.arguments
        with refusals.collecting():
            require_backend(arguments.backend)
        with refusals.collecting():
            refuse_unsupported(vars(arguments), UNSUPPORTED)
        with refusals.collecting():
            refuse_hooks(arguments, ARGUMENT_HOOKS)
        with refusals.collecting():
            self._refuse_hooks()
        if arguments.do_eval and self._dataset_eval is None and not arguments.eval_tasks:
            refusals.add("do_eval is True, but there is no evaluation data. Pass some, or set do_eval=False.")

    def _refuse_hooks(self) -> None:
        """Refuses the overrides and assignments that training would ignore."""
        remedies = dict(TRAINER_HOOKS)
        has_own_eval = "eval" in vars(self) or type(self).eval is not CausalLanguageModelTrainer.eval
        if has_own_eval and self.arguments.do_eval:
            remedies["eval"] = EVAL_REMEDY
        refuse_hooks(self, remedies, self._given)

    def _data_keys(self) -> Keys:
        self._idle += [f"{name} (labels say what is trained)" for name in changed(self.arguments, "train_on_inputs")]
        return {"excess_length_strategy": one_of("truncation_mode", self.arguments.truncation_mode, TRUNCATION)}

    def _entry(self, dataset: Any) -> Keys:
        return peek(dataset)[0] | {"type": "pretokenized"}

    def _trainer(self, params: Any, **changes: Any) -> Trainer:
        config = self.config.replace(**changes)
        return Trainer(config, model=self.model, params=params, tokenizer=self.tokenizer, callbacks=self._callbacks)

    def _starting_params(self, given: Any) -> Any:
        """None means those in `base_model`'s files."""
        rapture = self.arguments.rapture_config
        for params in (given, rapture and rapture.parameters, self.arguments.model_parameters):
            if params is not None:
                if self._has_weights and self._loads_checkpoint:
                    raise UserError("Both checkpoint_path and parameters give the weights to start from. Keep one.")
                return params
        if self._has_weights or (self._loads_checkpoint and self.config.base_model):
            return None
        if not self._from_scratch and not self._loads_checkpoint:
            raise UserError("There are no weights. Call train(model_parameters=params), or set finetune=False.")
        return self.model.init_params(self.config.seed)

    def train(self, model_parameters: Any = None, state: Any = None) -> CausalLMTrainerOutput:
        """Trains, and writes to `save_dir/model_name`. Ctrl-C and `training_time` still save and return."""
        self._refuse_hooks()
        if not self.arguments.do_train:
            raise UserError("do_train is False. Set it to True, or call eval().")
        if state is not None:
            if model_parameters is not None:
                raise UserError("model_parameters and state are both given. Keep one.")
            log.warning("Only the state's weights are used. To keep the optimiser too, resume from a checkpoint.")
        trainer = self._trainer(self._starting_params(model_parameters if state is None else state.params))
        result = trainer.train()
        folder = epath.Path(result.output_dir)
        final = folder / storage.MERGED if trainer.config.merge_lora else folder
        if not hosts.from_all_hosts(holds_export(folder))[0]:
            trainer.save(folder)
            if final != folder:
                trainer.save(final, merge=True)
        return CausalLMTrainerOutput(EasyDelState(trainer, result.step), trainer.job.mesh, str(final), result.history)

    def eval(self, model_state: Any) -> Iterator[Record]:
        """Yields one record, of all the evaluation data."""
        self._refuse_hooks()
        if self._dataset_eval is None:
            raise UserError("There is no evaluation data. Pass some to the trainer.")
        trainer = model_state.trainer if isinstance(model_state, EasyDelState) else self._trainer(model_state.params)
        record, _ = evaluate_on(trainer, self._entry(self._dataset_eval))
        figures = {name.replace("eval_", "eval/"): value for name, value in record.items()}
        yield figures | {"eval/mean_loss": record["eval_loss"], "eval/mean_accuracy": record["eval_accuracy"]}


class SFTTrainer(CausalLanguageModelTrainer):
    """For text and chats. Every token is supervised, unless `train_on_inputs` is False."""

    def __init__(
        self,
        arguments: TrainArguments,
        tokenizer: Any,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        dataset_text_field: str | None = None,
        packing: bool = False,
        formatting_func: Callable[..., Any] | None = None,
        *,
        dataset_kwargs: Mapping[str, Any] | None = None,
        eval_packing: bool | None = None,
        checkpoint_path: str | os.PathLike[str] | None = None,
        callbacks: Iterable[Callback] = (),
        **ignored: Any,
    ) -> None:
        if train_dataset is None:
            raise UserError("SFTTrainer needs train_dataset.")
        options = dict(dataset_kwargs or {})
        self._keywords = list(ignored)
        self._dataset_options = list(options)
        self.tokenizer, self._field, self._format = tokenizer, dataset_text_field, formatting_func
        self._packing, self._eval_packing = bool(packing), eval_packing
        self._append_eos = self._packing and options.pop("append_concat_token", True)
        self._ignored = [*ignored, *(f"dataset_kwargs.{name}" for name in options)]
        super().__init__(arguments, train_dataset, eval_dataset, checkpoint_path=checkpoint_path, callbacks=callbacks)

    def _check_arguments(self, refusals: Refusals) -> None:
        super()._check_arguments(refusals)
        valid = ("dataset_text_field", "formatting_func", "packing", "eval_packing", "train_dataset", "eval_dataset")
        with refusals.collecting():
            refuse_unknown(self._keywords, (*SFT_NO_EFFECT, *valid), "SFTTrainer")
        with refusals.collecting():
            refuse_unknown(self._dataset_options, ("append_concat_token", "add_special_tokens"), "dataset_kwargs")

    def _data_keys(self) -> Keys:
        one_of("truncation_mode", self.arguments.truncation_mode, TRUNCATION)
        # EasyDeL's tokenizer call cuts the text before truncation_mode can.
        cuts_start = getattr(self.tokenizer, "truncation_side", "right") == "left"
        self._idle += self._ignored
        return {
            "excess_length_strategy": "truncate_start" if cuts_start else "truncate",
            "sample_packing": self._packing,
            "eval_sample_packing": self._eval_packing,
            "train_on_inputs": self.arguments.train_on_inputs,
        }

    def _entry(self, dataset: Any) -> Keys:
        entry, row = peek(dataset)
        if not self._field and not self._format and (holds_chat(row) or holds_pair(row)):
            return entry | {"type": "chat_template"}
        if not self._field and not self._format and "input_ids" in row:
            return entry | {"type": "pretokenized"}
        self._idle += [f"{name} (plain text has no prompt)" for name in changed(self.arguments, "train_on_inputs")]
        self._idle += ["formatting_func (dataset_text_field is set)"] * bool(self._field and self._format)
        reading = (
            {"formatting_func": self._format} if self._format and not self._field else {"field": self._field or "text"}
        )
        return entry | reading | {"append_eos": self._append_eos, "split_long_text": self._packing or None}


def conversations_formatting_function(tokenizer: Any, messages_field: str = "messages") -> Callable[[Any], Any]:
    """A function from a row to its chat as text, or from a batch to a list of those."""

    def formatted(rows: Mapping[str, Any]) -> Any:
        chats = rows[messages_field]
        if len(chats) and not isinstance(chats[0], Mapping):
            return [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
        return tokenizer.apply_chat_template(chats, tokenize=False)

    return formatted


def _source_keys(arguments: TrainArguments, checkpoint_path: str | os.PathLike[str] | None) -> Keys:
    """Where weights come from, other than from the script's own parameters."""
    keys = {"base_model": arguments.model_huggingface_repo_id} if arguments.model_huggingface_repo_id else {}
    if checkpoint_path is None:
        return keys
    path = epath.Path(checkpoint_path).expanduser()
    if (path / checkpoint_folders.MANIFEST).exists():
        return keys | {"resume_from_checkpoint": str(path)}
    if not (path / "config.json").exists():
        raise UserError(
            f"checkpoint_path is {path}: expected a Hugging Face model's folder, or a checkpoint-N folder. "
            "EasyDeL's own .easy files cannot be read."
        )
    return {"base_model": str(path)}


def _model_config(arguments: TrainArguments, folder: str | None) -> PretrainedConfig:
    given = dict(arguments.configs_to_initialize_model_class or {})
    valid = ("config", "dtype", "param_dtype", "input_shape", "precision", "_do_init")
    refuse_unknown(given, valid, "configs_to_initialize_model_class")
    config = given.get("config") or (folder and ModelFiles(folder).model_config())
    if not isinstance(config, PretrainedConfig):
        raise UserError(
            "TrainArguments needs configs_to_initialize_model_class={'config': model.config}, with a config of this "
            "library, or model_huggingface_repo_id."
        )
    return configured(config, arguments.loaded_model_config_kwargs)

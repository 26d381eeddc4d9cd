"""EasyDeL's two supervised trainers. They differ only in how they read a data set."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.compat.arguments import Keys, changed, one_of, refuse_unknown, refuse_unsupported
from easydel_like.compat.data import (
    Dataset,
    FormattingFunction,
    Row,
    evaluate_on,
    holds_chat,
    holds_pair,
    overlap_keys,
    peek,
)
from easydel_like.compat.easydel.arguments import UNSUPPORTED, TrainArguments
from easydel_like.compat.easydel.hooks import ARGUMENT_HOOKS, EVAL_REMEDY, TRAINER_HOOKS
from easydel_like.compat.easydel.model import configured, require_backend
from easydel_like.compat.easydel.output import CausalLMTrainerOutput, EasyDelState
from easydel_like.compat.easydel.translation import translate
from easydel_like.compat.hooks import is_overridden, refuse_hooks
from easydel_like.config.loading import check_each_key, read_config
from easydel_like.config.refusals import Refusals
from easydel_like.console import log, note_no_effect
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.hub.export_files import holds_export
from easydel_like.hub.files import ModelFiles
from easydel_like.models.config import PretrainedConfig
from easydel_like.models.model import LanguageModel
from easydel_like.outputs import checkpoint_folders, storage
from easydel_like.reporting.callback import Callback, Record
from easydel_like.runtime import hosts
from easydel_like.training.trainer import Trainer

Path = str | os.PathLike[str]
TRUNCATION = {"keep_end": "truncate_start", "keep_start": "truncate"}
# Keywords of `SFTTrainer`. The second kind is offered in place of a misspelt one.
SFT_NO_EFFECT = (
    "num_of_sequences",
    "chars_per_token",
    "dataset_num_proc",
    "dataset_batch_size",
    "_do_init_fns",
)
SFT_HONOURED = (
    "dataset_text_field",
    "formatting_func",
    "packing",
    "eval_packing",
    "neftune_noise_alpha",
    "train_dataset",
    "eval_dataset",
)
DATASET_KWARGS = ("append_concat_token", "add_special_tokens")


class CausalLanguageModelTrainer:
    """Trains on tokenised rows, with the arguments and methods of EasyDeL's class.

    A row has `input_ids`, and may have an `attention_mask` and unshifted `labels`. It needs no
    padding.

    Args:
      arguments: The run's settings.
      dataset_train: A `datasets` object, a list of rows, or a file's path.
      dataset_eval: The evaluation data, in the same forms.
      finetune: If False, a run that is given no weights starts from random ones.
      checkpoint_path: A Hugging Face model's folder to start from, or a checkpoint to resume.
      callbacks: `Callback` objects that watch the run.

    Example:
      >>> arguments = TrainArguments("chat", 1, model_huggingface_repo_id="my-model")
      >>> trainer = CausalLanguageModelTrainer(arguments, [{"input_ids": [1, 2, 3]}] * 32)
    """

    tokenizer: Tokenizer | None = None

    def __init__(
        self,
        arguments: TrainArguments,
        dataset_train: Dataset,
        dataset_eval: Dataset | None = None,
        finetune: bool = True,
        checkpoint_path: Path | None = None,
        *,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        hosts.start_runtime()
        self.arguments = arguments
        self._dataset_eval = dataset_eval
        self._callbacks = list(callbacks)
        self._given = {
            "dataset_train": dataset_train,
            "dataset_eval": dataset_eval,
            "max_training_steps": arguments.max_training_steps,
            "max_evaluation_steps": arguments.max_evaluation_steps,
        }
        self._from_scratch = not (finetune and arguments.is_fine_tuning)
        self._loads_checkpoint = checkpoint_path is not None
        self._no_effect: list[str] = []

        refusals = Refusals()
        self._check_arguments(refusals)
        keys: Keys = {}
        with refusals.collecting():
            source = _source_keys(arguments, checkpoint_path)
            self._has_stored_weights = "base_model" in source
            self.model = LanguageModel(_model_config(arguments, source.get("base_model")))
            if not self._has_stored_weights:
                keys |= _origin_keys(self.model.config)
            keys |= source
            keys |= translate(arguments, self.model.config, self._no_effect, refusals)
        with refusals.collecting():
            keys |= self._data_keys()
        with refusals.collecting():
            keys["datasets"] = [self._entry(dataset_train)]
            if arguments.do_eval and dataset_eval is not None:
                keys["test_datasets"] = [self._entry(dataset_eval)]
                keys |= overlap_keys(dataset_train, dataset_eval)
        if refusals:
            check_each_key(keys, refusals)
            refusals.raise_all()
        note_no_effect(self._no_effect)
        self.config = read_config(keys, {}, needs_base=False)

    def train(
        self, model_parameters: Tree = None, state: EasyDelState | None = None
    ) -> CausalLMTrainerOutput:
        """Trains, and writes the result to `save_dir/model_name`.

        A run that Ctrl-C or `training_time` stops still saves and returns.

        Args:
          model_parameters: The weights to start from, if the arguments give none.
          state: An earlier run's `output.state`, of which only the weights are used.

        Returns:
          An object with `state` (which has `params`, `step` and `opt_state`), `mesh`,
          `checkpoint_path` (the result's folder), `gather_fns`, `shard_fns` and `history`.
        """
        self._refuse_hooks()
        if not self.arguments.do_train:
            raise UserError("do_train is False. Set it to True, or call eval().")
        if state is not None:
            if model_parameters is not None:
                raise UserError("model_parameters and state are both given. Keep one.")
            log.warning(
                "Only the state's weights are used. To keep the optimiser too, resume from a "
                "checkpoint."
            )
            model_parameters = state.params
        trainer = self._trainer(self._starting_params(model_parameters))
        result = trainer.train()
        folder = epath.Path(result.output_dir)
        merged = folder / storage.MERGED
        if not hosts.from_all_hosts(holds_export(folder))[0]:  # the run was stopped
            trainer.save(folder)
            if trainer.config.merge_lora:
                trainer.save(merged, merge=True)
        return CausalLMTrainerOutput(
            state=EasyDelState(trainer, result.step),
            mesh=trainer.job.mesh,
            checkpoint_path=str(merged if trainer.config.merge_lora else folder),
            history=result.history,
        )

    def eval(self, model_state: EasyDelState) -> Iterator[Record]:
        """Measures weights on the evaluation data.

        Args:
          model_state: A run's `output.state`, or any object with `params`.

        Yields:
          One record for all the data, with `eval/loss`, `eval/accuracy` and so on.
        """
        self._refuse_hooks()
        if self._dataset_eval is None:
            raise UserError("There is no evaluation data. Pass some to the trainer.")
        record = evaluate_on(self._holder_of(model_state), self._entry(self._dataset_eval)).record
        metrics = {name.replace("eval_", "eval/"): value for name, value in record.items()}
        metrics["eval/mean_loss"] = record["eval_loss"]
        if "eval_accuracy" in record:
            metrics["eval/mean_accuracy"] = record["eval_accuracy"]
        yield metrics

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
            refusals.add(
                "do_eval is True, but there is no evaluation data. Pass some, or set do_eval=False."
            )

    def _refuse_hooks(self) -> None:
        """Refuses the overrides and assignments that training would ignore."""
        remedies = dict(TRAINER_HOOKS)
        if self.arguments.do_eval and is_overridden(self, "eval", CausalLanguageModelTrainer):
            remedies["eval"] = EVAL_REMEDY
        refuse_hooks(self, remedies, self._given)

    def _data_keys(self) -> Keys:
        """Returns the keys that hold for all the data."""
        if changed(self.arguments, "train_on_inputs"):
            self._no_effect.append("train_on_inputs (labels say what is trained)")
        strategy = one_of("truncation_mode", self.arguments.truncation_mode, TRUNCATION)
        return {"excess_length_strategy": strategy}

    def _entry(self, dataset: Dataset) -> Keys:
        """Returns the entry of `datasets` that reads one data set."""
        return peek(dataset).entry | {"type": "pretokenized"}

    def _trainer(self, params: Tree) -> Trainer:
        return Trainer(
            self.config,
            model=self.model,
            params=params,
            tokenizer=self.tokenizer,
            callbacks=self._callbacks,
        )

    def _holder_of(self, model_state: EasyDelState) -> Trainer:
        """Returns a trainer that holds a state's weights."""
        if isinstance(model_state, EasyDelState):
            return model_state.trainer
        return self._trainer(model_state.params)

    def _starting_params(self, given: Tree) -> Tree:
        """Returns the weights to start from, or None for those in `base_model`'s files."""
        rapture = self.arguments.rapture_config
        if given is None and rapture:
            given = rapture.parameters
        if given is None:
            given = self.arguments.model_parameters
        if given is not None:
            if self._has_stored_weights and self._loads_checkpoint:
                raise UserError(
                    "Both checkpoint_path and parameters give the weights to start from. Keep one."
                )
            return given
        if self._has_stored_weights or (self._loads_checkpoint and self.config.base_model):
            return None
        if not self._from_scratch and not self._loads_checkpoint:
            raise UserError(
                "There are no weights. Call train(model_parameters=params), or set finetune=False."
            )
        return self.model.init_params(self.config.seed)


class SFTTrainer(CausalLanguageModelTrainer):
    """Trains on text or chats, with the arguments and methods of EasyDeL's class.

    It reads `dataset_text_field` if that is set, or else calls `formatting_func`. With neither, it
    reads `messages`, `conversations`, `prompt` and `completion`, `input_ids`, or `text`. Every
    token is supervised, unless `arguments.train_on_inputs` is False.

    Args:
      arguments: The run's settings.
      tokenizer: A transformers tokenizer.
      train_dataset: A `datasets` object, a list of rows, or a file's path.
      eval_dataset: The evaluation data, in the same forms.
      dataset_text_field: The column with the text.
      packing: Whether to fill each row with several examples, which do not see each other.
      formatting_func: Turns a row into text, or into a list of texts.
      dataset_kwargs: With `{"append_concat_token": False}`, packed texts get no EOS.
      eval_packing: Whether to pack the evaluation data. By default it follows `packing`.
      neftune_noise_alpha: NEFTune's strength, in place of the one in `arguments`.
      checkpoint_path: A Hugging Face model's folder to start from, or a checkpoint to resume.
      callbacks: `Callback` objects that watch the run.
      **ignored: EasyDeL's other keywords, which are noted as having no effect.

    Example:
      >>> tokenizer = transformers.AutoTokenizer.from_pretrained("my-model")
      >>> trainer = SFTTrainer(arguments, tokenizer, train_dataset="chats.jsonl")
    """

    def __init__(
        self,
        arguments: TrainArguments,
        tokenizer: Tokenizer,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        dataset_text_field: str | None = None,
        packing: bool = False,
        formatting_func: FormattingFunction | None = None,
        *,
        dataset_kwargs: Mapping[str, Any] | None = None,
        eval_packing: bool | None = None,
        neftune_noise_alpha: float | None = None,
        checkpoint_path: Path | None = None,
        callbacks: Iterable[Callback] = (),
        **ignored: object,
    ) -> None:
        if train_dataset is None:
            raise UserError("SFTTrainer needs train_dataset.")
        self.tokenizer = tokenizer
        self._text_field = dataset_text_field
        self._formatting_func = formatting_func
        self._packing = bool(packing)
        self._eval_packing = eval_packing
        self._noise = (
            {} if neftune_noise_alpha is None else {"neftune_noise_alpha": neftune_noise_alpha}
        )
        self._dataset_kwargs = dict(dataset_kwargs or {})
        self._ignored = list(ignored)
        super().__init__(
            arguments,
            train_dataset,
            eval_dataset,
            checkpoint_path=checkpoint_path,
            callbacks=callbacks,
        )

    def _check_arguments(self, refusals: Refusals) -> None:
        super()._check_arguments(refusals)
        with refusals.collecting():
            refuse_unknown(self._ignored, (*SFT_NO_EFFECT, *SFT_HONOURED), "SFTTrainer")
        with refusals.collecting():
            refuse_unknown(self._dataset_kwargs, DATASET_KWARGS, "dataset_kwargs")

    def _data_keys(self) -> Keys:
        self._no_effect += self._ignored
        for name in self._dataset_kwargs:
            if not (name == "append_concat_token" and self._packing):
                self._no_effect.append(f"dataset_kwargs.{name}")
        # It is only checked: EasyDeL's tokenizer call cuts the text before truncation_mode can.
        one_of("truncation_mode", self.arguments.truncation_mode, TRUNCATION)
        cuts_start = getattr(self.tokenizer, "truncation_side", "right") == "left"
        return self._noise | {
            "excess_length_strategy": "truncate_start" if cuts_start else "truncate",
            "sample_packing": self._packing,
            "eval_sample_packing": self._eval_packing,
            "train_on_inputs": self.arguments.train_on_inputs,
        }

    def _entry(self, dataset: Dataset) -> Keys:
        entry, row = peek(dataset)
        if not self._text_field and not self._formatting_func:
            if holds_chat(row) or holds_pair(row):
                return entry | {"type": "chat_template"}
            if "input_ids" in row:
                return entry | {"type": "pretokenized"}

        if changed(self.arguments, "train_on_inputs"):
            self._no_effect.append("train_on_inputs (plain text has no prompt)")
        if self._text_field and self._formatting_func:
            self._no_effect.append("formatting_func (dataset_text_field is set)")
        if self._formatting_func and not self._text_field:
            entry["formatting_func"] = self._formatting_func
        else:
            entry["field"] = self._text_field or "text"
        if self._packing:
            entry["append_eos"] = self._dataset_kwargs.get("append_concat_token", True)
            entry["split_long_text"] = True
        else:
            entry["append_eos"] = False
        return entry


def conversations_formatting_function(
    tokenizer: Tokenizer, messages_field: str = "messages"
) -> FormattingFunction:
    """Makes a `formatting_func` that writes chats out with the tokenizer's template.

    Args:
      tokenizer: A transformers tokenizer with a chat template.
      messages_field: The column with the chat.

    Returns:
      A function from a row to its text, or from a batch to a list of texts.

    Example:
      >>> as_text = conversations_formatting_function(tokenizer)
      >>> SFTTrainer(arguments, tokenizer, "chats.jsonl", formatting_func=as_text)
    """

    def formatted(rows: Row) -> str | list[str]:
        chats = rows[messages_field]
        is_batch = len(chats) > 0 and not isinstance(chats[0], Mapping)
        if is_batch:
            return [tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats]
        return tokenizer.apply_chat_template(chats, tokenize=False)

    return formatted


def _source_keys(arguments: TrainArguments, checkpoint_path: Path | None) -> Keys:
    """Returns where the weights come from, other than from the script's own parameters."""
    keys: Keys = {}
    if arguments.model_huggingface_repo_id:
        keys["base_model"] = arguments.model_huggingface_repo_id
    if checkpoint_path is None:
        return keys
    path = epath.Path(checkpoint_path).expanduser()
    if (path / checkpoint_folders.MANIFEST).exists():
        return keys | {"resume_from_checkpoint": str(path)}
    if not (path / "config.json").exists():
        raise UserError(
            f"checkpoint_path is {path}: expected a Hugging Face model's folder, or a "
            "checkpoint-N folder. EasyDeL's own .easy files cannot be read."
        )
    return {"base_model": str(path)}


def _origin_keys(model: PretrainedConfig) -> Keys:
    """Returns the model that a config was read from, which an adapter names as its base."""
    if model.origin is None:
        return {}
    location, revision = model.origin
    return {"base_model": location, "revision_of_model": revision}


def _model_config(arguments: TrainArguments, base_model: str | None) -> PretrainedConfig:
    given = dict(arguments.configs_to_initialize_model_class or {})
    valid = ("config", "dtype", "param_dtype", "input_shape", "precision", "_do_init")
    refuse_unknown(given, valid, "configs_to_initialize_model_class")
    config = given.get("config")
    if not config and base_model:
        config = ModelFiles(base_model).model_config()
    if not isinstance(config, PretrainedConfig):
        raise UserError(
            "TrainArguments needs configs_to_initialize_model_class={'config': model.config}, "
            "with a config of this library, or model_huggingface_repo_id."
        )
    return configured(config, arguments.loaded_model_config_kwargs)

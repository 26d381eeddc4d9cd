"""EasyDeL's `DPOTrainer`."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any

from easydel_core.errors import UserError
from easydel_core.lora import Tree
from easydel_like.compat.arguments import (
    NO_ENCODERS,
    Keys,
    changed,
    one_of,
    refuse_unknown,
    refuse_unsupported,
)
from easydel_like.compat.data import Dataset, peek
from easydel_like.compat.easydel.arguments import TrainArguments
from easydel_like.compat.easydel.output import CausalLMTrainerOutput, EasyDelState
from easydel_like.compat.easydel.trainers import TRUNCATION, CausalLanguageModelTrainer, Path
from easydel_like.config.refusals import Refusals
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.reporting.callback import Callback
from easydel_like.training.trainer import Trainer

# Our name for each of EasyDeL's losses.
LOSSES = {"sigmoid": "sigmoid_smoothed", "hinge": "hinge", "ipo": "ipo_summed"}
DEFAULT_MAX_LENGTH = 512
DEFAULT_MAX_PROMPT_LENGTH = 128
NO_EFFECT = (
    "auto_shard_model_state",
    "auto_shard_ref_model_state",
    "dataset_map_arguments",
    "low_mem_usage",
    "auto_fix_data",
    "_do_init_fns",
)
UNSUPPORTED = {
    "data_collator": "Give rows of prompt, chosen and rejected.",
    "model_init_kwargs": "Describe the model in TrainArguments.",
    "ref_model_init_kwargs": "The reference runs as the model does. Set that in TrainArguments.",
    "is_encoder_decoder": NO_ENCODERS,
}


class DPOTrainer(CausalLanguageModelTrainer):
    """Direct preference optimisation, with the arguments and methods of EasyDeL's class.

    Unlike EasyDeL's, it trains on every pair of a batch, and its reference does not move. The
    arguments that are not listed shape a padded batch there, and have no effect here.

    Args:
      arguments: The run's settings.
      model_state: A hub id or a folder, an earlier run's `output.state`, or a parameter tree.
      ref_model_state: A hub id or a folder. By default the reference is `model_state` as it starts.
      beta: How strongly the model is held to the reference.
      label_smoothing: The share of pairs that "sigmoid" takes to be labelled wrongly.
      loss_type: "sigmoid", "hinge" or "ipo".
      train_dataset: Rows of `prompt`, `chosen` and `rejected`.
      eval_dataset: The evaluation data, in the same form.
      tokenizer: A transformers tokenizer.
      max_length: The most tokens in a prompt with one answer. By default it is 512.
      max_prompt_length: Where they have more, the prompt is first cut to its last so many. By
        default it is 128.
      precompute_ref_log_probs: Whether to score the data with the reference first, and free it.
      reference_free: Whether to train with no reference. It needs the loss "sigmoid".
      callbacks: `Callback` objects that watch the run.
      **ignored: EasyDeL's other keywords, which are noted as having no effect.

    Example:
      >>> trainer = DPOTrainer(TrainArguments("chat", 1), "my-model", train_dataset="pairs.jsonl")
    """

    def __init__(
        self,
        arguments: TrainArguments,
        model_state: Path | EasyDelState | Tree,
        ref_model_state: Path | None = None,
        beta: float = 0.1,
        label_smoothing: float = 0.0,
        loss_type: str = "sigmoid",
        label_pad_token_id: int = -100,
        padding_value: int | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        tokenizer: Tokenizer | None = None,
        data_collator: object = None,
        max_length: int | None = None,
        max_prompt_length: int | None = None,
        max_target_length: int | None = None,
        precompute_ref_log_probs: bool = False,
        model_init_kwargs: Mapping[str, Any] | None = None,
        ref_model_init_kwargs: Mapping[str, Any] | None = None,
        reference_free: bool = False,
        *,
        callbacks: Iterable[Callback] = (),
        **ignored: object,
    ) -> None:
        if train_dataset is None:
            raise UserError("DPOTrainer needs train_dataset.")
        self.tokenizer = tokenizer
        self._loss_type = loss_type
        self._is_reference_free = reference_free
        self._ref_model = None if ref_model_state is model_state else ref_model_state
        self._keywords = ignored | {
            "data_collator": data_collator,
            "model_init_kwargs": model_init_kwargs,
            "ref_model_init_kwargs": ref_model_init_kwargs,
        }
        is_set = {
            "label_pad_token_id": label_pad_token_id != -100,
            "padding_value": padding_value is not None,
            "max_target_length": max_target_length is not None,
        }
        self._idle = [*filter(is_set.get, is_set), *(name for name in ignored if name in NO_EFFECT)]
        self._own_keys = {
            "rl_beta": beta,
            "dpo_label_smoothing": label_smoothing,
            "sequence_len": max_length or DEFAULT_MAX_LENGTH,
            "max_prompt_len": max_prompt_length or DEFAULT_MAX_PROMPT_LENGTH,
            "precompute_ref_log_probs": precompute_ref_log_probs,
        }

        self._params = None
        arguments = copy.copy(arguments)
        if isinstance(model_state, str | os.PathLike):
            arguments.model_huggingface_repo_id = os.fspath(model_state)
        else:
            self._params = getattr(model_state, "params", model_state)
        if (
            isinstance(model_state, EasyDelState)
            and not arguments.configs_to_initialize_model_class
        ):
            arguments.configs_to_initialize_model_class = {
                "config": model_state.trainer.job.model.config
            }
        super().__init__(arguments, train_dataset, eval_dataset, callbacks=callbacks)

    def train(self) -> CausalLMTrainerOutput:  # type: ignore[override]
        """Trains from `model_state`, and returns what `CausalLanguageModelTrainer.train` does."""
        return super().train(self._params)

    def _check_arguments(self, refusals: Refusals) -> None:
        super()._check_arguments(refusals)
        with refusals.collecting():
            refuse_unknown(self._keywords, (*NO_EFFECT, *UNSUPPORTED), "DPOTrainer")
        with refusals.collecting():
            refuse_unsupported(self._keywords, UNSUPPORTED)
        if not isinstance(self._ref_model, str | os.PathLike | None):
            refusals.add(
                "ref_model_state is held in memory. Give a hub id or a folder, or leave it out to "
                "use model_state as it starts."
            )
        if self._is_reference_free and self._loss_type != "sigmoid":
            refusals.add("reference_free is supported only with loss_type='sigmoid'. Choose that.")

    def _data_keys(self) -> Keys:
        self._no_effect += self._idle
        if changed(self.arguments, "max_sequence_length"):
            self._no_effect.append("max_sequence_length (max_length limits a pair)")
        one_of("truncation_mode", self.arguments.truncation_mode, TRUNCATION)
        if self.arguments.truncation_mode != "keep_end":
            self._no_effect.append("truncation_mode (a long prompt keeps its end)")
        keys: Keys = self._own_keys | {"excess_length_strategy": "truncate"}
        if isinstance(self._ref_model, str | os.PathLike):
            keys["ref_model"] = self._ref_model
        if self._is_reference_free:
            return keys | {"rl": "cpo", "cpo_alpha": 0}
        return keys | {"rl": "dpo", "dpo_loss_type": [one_of("loss_type", self._loss_type, LOSSES)]}

    def _entry(self, dataset: Dataset) -> Keys:
        return peek(dataset).entry

    def _holder_of(self, model_state: EasyDelState) -> Trainer:
        """Other weights would be taken for their own reference, which would measure nothing."""
        if isinstance(model_state, EasyDelState) and model_state.trainer.config.rl:
            return model_state.trainer
        raise UserError("eval needs the state that a DPOTrainer's train() returned. Pass that.")

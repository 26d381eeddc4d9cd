"""TRL's `SFTTrainer`."""

from collections.abc import Iterable
from typing import Any, ClassVar

from easydel_like.compat.arguments import Keys, one_of
from easydel_like.compat.data import Dataset, FormattingFunction
from easydel_like.compat.trl.arguments import LoraConfig, SFTConfig
from easydel_like.compat.trl.data import collator_keys, entry_for
from easydel_like.compat.trl.model_keys import ModelArguments
from easydel_like.compat.trl.trainer import AnyCallback, BaseTrainer, Optimizers, Path
from easydel_like.config.refusals import Refusals
from easydel_like.data.tokenizer import Tokenizer

LOSSES = {"nll": "nll", "chunked_nll": "nll", "dft": "dft"}  # logits are never held whole anyway


class SFTTrainer(BaseTrainer):
    """Supervised fine-tuning, with the arguments and methods of TRL's class.

    Args:
      model: A hub id or a folder, of a model or of an adapter to go on training.
      args: An `SFTConfig`, or any object with such fields.
      data_collator: A `DataCollatorForCompletionOnlyLM`, to train on responses only.
      train_dataset: A `datasets` object, a list of rows, or a file's path.
      eval_dataset: The evaluation data, in the same forms.
      processing_class: A transformers tokenizer or processor, in place of the model's own.
      tokenizer: The older name of `processing_class`.
      peft_config: A `LoraConfig`, ours or PEFT's. Without one, every weight is trained.
      formatting_func: Turns a row into text, or a batch into a list of texts.
      callbacks: Callbacks, as for `add_callback`.
      optimizers: `(an optax transform, None)`, in place of `args.optim`.
      quantization_config: An object or a dict that sets `load_in_4bit` or `load_in_8bit`.
      **overrides: Fields of `SFTConfig`, which replace those of `args`.

    Attributes:
      model: Has `config`, `save_pretrained`, `merge_and_unload` and `print_trainable_parameters`.
      processing_class: The run's tokenizer.
      hub_model_id: The repository that `push_to_hub` uploads to.
      accelerator: Has `print`, `is_main_process`, `process_index`, `num_processes`,
        `wait_for_everyone` and `main_process_first`.

    Example:
      >>> trainer = SFTTrainer("my-model", SFTConfig("out"), train_dataset="chats.jsonl")
    """

    _config_class = SFTConfig
    _settings: SFTConfig
    _renames: ClassVar = {
        "loss": "loss",
        "entropy": "entropy",
        "accuracy": "mean_token_accuracy",
        "aux_loss": "aux_loss",
    }

    def __init__(
        self,
        model: Path,
        args: SFTConfig | None = None,
        data_collator: object = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: Tokenizer | None = None,
        *,
        tokenizer: Tokenizer | None = None,
        peft_config: LoraConfig | None = None,
        formatting_func: FormattingFunction | None = None,
        callbacks: Iterable[AnyCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: object = None,
        **overrides: Any,
    ) -> None:
        self._formatting_func = formatting_func
        self._masking: Keys = {}
        super().__init__(
            ModelArguments(model, peft_config, quantization_config),
            args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            overrides=overrides | {"tokenizer": tokenizer},
        )

    def _own_keys(self, no_effect: list[str], refusals: Refusals) -> Keys:
        keys: Keys = {}
        with refusals.collecting():
            keys["loss_type"] = one_of("loss_type", self._settings.loss_type, LOSSES)
        self._masking = collator_keys(self._given["data_collator"], no_effect)
        if metric := self._settings.metric_for_best_model:
            keys["metric_for_best_model"] = metric.replace("mean_token_accuracy", "accuracy")
        return keys

    def _entry(self, dataset: Dataset, no_effect: list[str]) -> Keys:
        return entry_for(dataset, self._settings, self._formatting_func, self._masking, no_effect)

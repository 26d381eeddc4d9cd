"""TRL's trainers for preference training, reward models and distillation."""

from collections.abc import Iterable
from typing import Any

from easydel_core.errors import UserError
from easydel_like.compat.arguments import Keys
from easydel_like.compat.data import Dataset, peek
from easydel_like.compat.trl.arguments import LoraConfig
from easydel_like.compat.trl.data import refuse_several
from easydel_like.compat.trl.method_configs import (
    CPOConfig,
    DPOConfig,
    GKDConfig,
    KTOConfig,
    MethodConfig,
    ORPOConfig,
    RewardConfig,
)
from easydel_like.compat.trl.model_keys import ModelArguments, require_name, teacher_keys
from easydel_like.compat.trl.trainer import AnyCallback, BaseTrainer, Optimizers, Path
from easydel_like.config.refusals import Refusals
from easydel_like.data.tokenizer import Tokenizer


class MethodTrainer(BaseTrainer):
    """A trainer whose config chooses the objective."""

    _settings: MethodConfig

    def __init__(
        self,
        model: Path,
        args: MethodConfig | None = None,
        data_collator: object = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: Tokenizer | None = None,
        *,
        peft_config: LoraConfig | None = None,
        callbacks: Iterable[AnyCallback] | None = None,
        optimizers: Optimizers = (None, None),
        quantization_config: object = None,
        **overrides: Any,
    ) -> None:
        is_reward_model = self._config_class is RewardConfig
        super().__init__(
            ModelArguments(model, peft_config, quantization_config, is_reward_model),
            args,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            overrides=overrides,
        )

    def _own_keys(self, no_effect: list[str], refusals: Refusals) -> Keys:
        if self._given["data_collator"] is not None:
            refusals.add(
                "data_collator is not supported by this trainer, which pads and masks by itself. "
                "Make any other change to the rows before you pass them."
            )
        return self._settings._keys(no_effect)

    def _entry(self, dataset: Dataset, no_effect: list[str]) -> Keys:
        refuse_several(dataset)
        return peek(dataset).entry


class _TrainerWithReference(MethodTrainer):
    def __init__(
        self, model: Path, ref_model: Path | None = None, *arguments: Any, **keywords: Any
    ) -> None:
        self._ref_model = ref_model
        super().__init__(model, *arguments, **keywords)

    def _own_keys(self, no_effect: list[str], refusals: Refusals) -> Keys:
        keys = super()._own_keys(no_effect, refusals)
        if self._ref_model is not None:
            require_name("ref_model", self._ref_model)
        return keys | {"ref_model": self._ref_model}


class DPOTrainer(_TrainerWithReference):
    """Direct preference optimisation, with the arguments of TRL's class.

    It has the methods of `SFTTrainer`, and those of its arguments that are not listed here.

    Args:
      ref_model: A hub id or a folder. By default the reference is `model` as it starts.
      args: A `DPOConfig`.
      train_dataset: Rows of `prompt`, `chosen` and `rejected`, as text or as messages.

    Example:
      >>> trainer = DPOTrainer("my-model", args=DPOConfig("out"), train_dataset="pairs.jsonl")
    """

    _config_class = DPOConfig


class KTOTrainer(_TrainerWithReference):
    """Kahneman-Tversky optimisation, with the arguments of TRL's class.

    It has the methods of `SFTTrainer`, and those of its arguments that are not listed here.

    Args:
      ref_model: A hub id or a folder. By default the reference is `model` as it starts.
      args: A `KTOConfig`.
      train_dataset: Rows of `prompt`, `completion` and `label`. A pair is split in two.

    Example:
      >>> trainer = KTOTrainer("my-model", args=KTOConfig("out"), train_dataset="rated.jsonl")
    """

    _config_class = KTOConfig


class ORPOTrainer(MethodTrainer):
    """Odds ratio preference optimisation. It is in `easydel_like.trl.experimental.orpo`.

    It has the methods of `SFTTrainer`, and those of its arguments that are not listed here.

    Args:
      args: An `ORPOConfig`.
      train_dataset: Rows of `prompt`, `chosen` and `rejected`, as text or as messages.

    Example:
      >>> trainer = ORPOTrainer("my-model", ORPOConfig("out"), train_dataset="pairs.jsonl")
    """

    _config_class = ORPOConfig


class CPOTrainer(MethodTrainer):
    """Contrastive preference optimisation and SimPO. It is in `easydel_like.trl.experimental.cpo`.

    It has the methods of `SFTTrainer`, and those of its arguments that are not listed here.

    Args:
      args: A `CPOConfig`.
      train_dataset: Rows of `prompt`, `chosen` and `rejected`, as text or as messages.

    Example:
      >>> trainer = CPOTrainer("my-model", CPOConfig("out"), train_dataset="pairs.jsonl")
    """

    _config_class = CPOConfig


class RewardTrainer(MethodTrainer):
    """Trains a reward model, with the arguments of TRL's class.

    It has the methods of `SFTTrainer`, and those of its arguments that are not listed here.

    Args:
      model: A language model, which gets a new score head, or a reward model or its adapter.
      args: A `RewardConfig`.
      train_dataset: Rows of `chosen` and `rejected`, and perhaps `prompt` and `margin`.

    Example:
      >>> trainer = RewardTrainer("my-model", RewardConfig("out"), train_dataset="pairs.jsonl")
    """

    _config_class = RewardConfig


class TrainerWithTeacher(MethodTrainer):
    """A trainer whose config has TRL's fields for a teacher."""

    def __init__(
        self, model: Path, teacher_model: Path | None = None, *arguments: Any, **keywords: Any
    ) -> None:
        self._teacher_model = teacher_model
        super().__init__(model, *arguments, **keywords)

    def _own_keys(self, no_effect: list[str], refusals: Refusals) -> Keys:
        settings: Any = self._settings
        teacher = self._teacher_model or settings.teacher_model_name_or_path
        if teacher is None:
            raise UserError("There is no teacher. Pass teacher_model, as a hub id or a folder.")
        require_name("teacher_model", teacher)
        keys = teacher_keys(settings.teacher_model_init_kwargs or {}, no_effect, refusals)
        return keys | super()._own_keys(no_effect, refusals) | {"teacher_model": teacher}


class GKDTrainer(TrainerWithTeacher):
    """Distillation on given and on sampled answers. It is in `easydel_like.trl.experimental.gkd`.

    It has the methods of `SFTTrainer`, and those of its arguments that are not listed here.

    Args:
      teacher_model: A hub id or a folder, of any family with the student's tokenizer.
      args: A `GKDConfig`.
      train_dataset: Rows of `messages`. The last message is the one that is distilled.

    Example:
      >>> trainer = GKDTrainer("small", "large", GKDConfig("out"), train_dataset="chats.jsonl")
    """

    _config_class = GKDConfig

    def _entry(self, dataset: Dataset, no_effect: list[str]) -> Keys:
        refuse_several(dataset)
        entry, row = peek(dataset)
        return entry | {"type": "pretokenized" if "input_ids" in row else "last_answer"}

"""TRL's trainers that learn from the model's own samples."""

import functools
from collections.abc import Sequence
from typing import Any

from easydel_like.compat.arguments import Keys
from easydel_like.compat.data import Dataset
from easydel_like.compat.trl.methods import MethodTrainer, TrainerWithTeacher
from easydel_like.compat.trl.model_keys import require_name
from easydel_like.compat.trl.online_configs import (
    DistillationConfig,
    GRPOConfig,
    RLOOConfig,
    SamplingConfig,
)
from easydel_like.compat.trl.trainer import Path
from easydel_like.config.online import Function
from easydel_like.config.refusals import Refusals
from easydel_like.config.tools import CODE_KEYS
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.rl.own_rollouts import RolloutSampler


class _SamplingTrainer(MethodTrainer):
    _settings: SamplingConfig

    def _entry(self, dataset: Dataset, no_effect: list[str]) -> Keys:
        variables = self._settings.chat_template_kwargs or {}
        return super()._entry(dataset, no_effect) | {"chat_template_kwargs": variables}

    def _take_agent_arguments(self, keywords: dict[str, Any]) -> None:
        self._agent_keys = {key: x for key in CODE_KEYS if (x := keywords.pop(key, None))}

    def _own_keys(self, no_effect: list[str], refusals: Refusals) -> Keys:
        keys = super()._own_keys(no_effect, refusals) | self._agent_keys
        if draw := keys.get("rollout_func"):
            keys["rollout_func"] = functools.wraps(draw)(
                lambda prompts, sampler: draw(prompts, _WhileDrawing(sampler, self))
            )
        return keys


class _WhileDrawing:
    """The trainer as `rollout_func` gets it, with `sample` and `encode` too."""

    def __init__(self, sampler: RolloutSampler, trainer: _SamplingTrainer) -> None:
        self.sample = sampler.sample
        self.encode = sampler.encode
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


class _RewardedTrainer(_SamplingTrainer):
    def __init__(
        self,
        model: Path,
        reward_funcs: Function | Path | Sequence[Function | Path] | None = (),
        args: SamplingConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: Tokenizer | None = None,
        reward_processing_classes: object = None,
        **keywords: Any,
    ) -> None:
        self._take_agent_arguments(keywords)
        reward_funcs = () if reward_funcs is None else reward_funcs
        self.reward_funcs = (
            list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        )
        self._has_reward_tokenizers = reward_processing_classes is not None
        super().__init__(
            model, args, None, train_dataset, eval_dataset, processing_class, **keywords
        )

    def _own_keys(self, no_effect: list[str], refusals: Refusals) -> Keys:
        if self._has_reward_tokenizers:
            no_effect.append("reward_processing_classes (a reward model's own tokenizer is used)")
        functions = []
        for function in self.reward_funcs:
            if not callable(function) or hasattr(function, "state_dict"):  # as a torch model has
                require_name("reward_funcs", function)
                function = str(function)
            functions.append(function)
        own = {"reward_funcs": functions, "keep_reasoning_in_content": True}
        return super()._own_keys(no_effect, refusals) | own


class GRPOTrainer(_RewardedTrainer):
    """Group relative policy optimisation, with the arguments of TRL's class.

    It has the methods of `SFTTrainer`, and those of its arguments that are not listed here.

    Args:
      reward_funcs: A function, a reward model's hub id or folder, or a list of those.
      args: A `GRPOConfig`.
      train_dataset: Rows with a `prompt`, as text or as messages. The functions get the other
        columns.
      **keywords: Those of `SFTTrainer`, and `tools`, `environment_factory` and `rollout_func`.

    Example:
      >>> def short(completions, **kwargs):
      ...     return [-len(text) for text in completions]
      >>> args = GRPOConfig("out", max_completion_length=64)
      >>> trainer = GRPOTrainer("my-model", short, args, "prompts.jsonl")
    """

    _config_class = GRPOConfig


class RLOOTrainer(_RewardedTrainer):
    """REINFORCE with a leave-one-out baseline. Its arguments are those of `GRPOTrainer`.

    Args:
      args: An `RLOOConfig`.

    Example:
      >>> args = RLOOConfig("out", max_completion_length=64)
      >>> trainer = RLOOTrainer("my-model", "my-reward-model", args, "prompts.jsonl")
    """

    _config_class = RLOOConfig


class DistillationTrainer(TrainerWithTeacher, _SamplingTrainer):
    """Distillation on the student's own answers, with the arguments of TRL's class.

    It has the methods of `SFTTrainer`, and those of its arguments that are not listed here.

    Args:
      teacher_model: A hub id or a folder, of any family with the student's tokenizer.
      args: A `DistillationConfig`.
      train_dataset: Rows with a `prompt`, as text or as messages.

    Example:
      >>> args = DistillationConfig("out", max_completion_length=64)
      >>> trainer = DistillationTrainer("small", "large", args, train_dataset="prompts.jsonl")
    """

    _config_class = DistillationConfig
    _settings: DistillationConfig

    def __init__(
        self,
        model: Path,
        teacher_model: Path | None = None,
        args: DistillationConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: Tokenizer | None = None,
        **keywords: Any,
    ) -> None:
        self._take_agent_arguments(keywords)
        data = (train_dataset, eval_dataset, processing_class)
        super().__init__(model, teacher_model, args, None, *data, **keywords)

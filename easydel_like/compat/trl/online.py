"""TRL's trainers that learn from the model's own samples."""

from collections.abc import Sequence
from typing import Any

from easydel_like.compat.arguments import Keys, refuse_unsupported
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
from easydel_like.config.trl_block import SINGLE_TURN
from easydel_like.data.tokenizer import Tokenizer

AGENT_ARGUMENTS = ("tools", "rollout_func", "environment_factory")


class _SamplingTrainer(MethodTrainer):
    _settings: SamplingConfig

    def _entry(self, dataset: Dataset, no_effect: list[str]) -> Keys:
        variables = self._settings.chat_template_kwargs or {}
        return super()._entry(dataset, no_effect) | {"chat_template_kwargs": variables}


def _refuse_agents(keywords: dict[str, Any]) -> None:
    given = {name: keywords.pop(name, None) for name in AGENT_ARGUMENTS}
    refuse_unsupported(given, dict.fromkeys(given, SINGLE_TURN))


class _RewardedTrainer(_SamplingTrainer):
    def __init__(
        self,
        model: Path,
        reward_funcs: Function | Path | Sequence[Function | Path] = (),
        args: SamplingConfig | None = None,
        train_dataset: Dataset | None = None,
        eval_dataset: Dataset | None = None,
        processing_class: Tokenizer | None = None,
        reward_processing_classes: object = None,
        **keywords: Any,
    ) -> None:
        _refuse_agents(keywords)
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
        _refuse_agents(keywords)
        data = (train_dataset, eval_dataset, processing_class)
        super().__init__(model, teacher_model, args, None, *data, **keywords)

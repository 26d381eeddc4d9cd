"""TRL's configs for the trainers that sample, with their defaults."""

import dataclasses
from typing import Any

from easydel_core.errors import UserError
from easydel_like.compat.arguments import (
    Keys,
    changed,
    one_of,
    refuse_unknown,
    refuse_unsupported,
    unused_fields,
)
from easydel_like.compat.flags import flag
from easydel_like.compat.trl.method_configs import MethodConfig
from easydel_like.config.tools import CODE_KEYS, ToolKeys
from easydel_like.config.trl_block import SCALES

# They choose what TRL samples with, or print what the report shows.
IDLE = dict.fromkeys(
    """
    use_vllm vllm_enable_sleep_mode vllm_server_base_url vllm_max_model_length
    vllm_importance_sampling_clip_min vllm_importance_sampling_cap cache_implementation
    use_transformers_continuous_batching transformers_continuous_batching_config
    use_transformers_paged cast_lm_head_to_fp32 log_completions num_completions_to_print
    log_unique_prompts
    """.split()  # noqa: SIM905
) | {
    "ds3_gather_for_generation": True,
    "log_multimodal": True,
    "vllm_mode": "colocate",
    "vllm_model_impl": "vllm",
    "vllm_server_host": "0.0.0.0",
    "vllm_server_port": 8000,
    "vllm_server_timeout": 240.0,
    "vllm_group_port": 51216,
    "vllm_gpu_memory_utilization": 0.3,
    "vllm_tensor_parallel_size": 1,
    "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "sequence_mask",
    "vllm_importance_sampling_clip_max": 3.0,
    "sapo_temperature_neg": 1.05,
    "sapo_temperature_pos": 1.0,
    "vespo_k_pos": 2.0,
    "vespo_lambda_pos": 3.0,
    "vespo_k_neg": 3.0,
    "vespo_lambda_neg": 2.0,
    "entropy_coef_min": 0.0,
    "entropy_coef_max": 1.0,
    "entropy_coef_delta": 0.005,
    "entropy_target": 0.2,
}
NO_ENTROPY_BONUS = "There is no entropy bonus. A higher temperature or epsilon_high explores more."
# The remedy for each field that is refused if it is changed.
REFUSED = {
    "vllm_structured_outputs_regex": "Sampling follows no grammar. Reward the format instead.",
    "max_prompt_length": "Prompts are never cut. To drop the long ones, set max_length.",
    "top_entropy_quantile": "Every token is trained. Leave it at 1.",
    "entropy_coef": NO_ENTROPY_BONUS,
    "use_adaptive_entropy": NO_ENTROPY_BONUS,
    "off_policy_mask_threshold": "To stay closer to the samples, lower num_iterations.",
    "log_completions_hub_repo": "`easydel-like report` shows completions.",
}
LOSSES = ("dapo", "grpo", "bnpo", "dr_grpo", "cispo")
# The keys of `generation_kwargs`, and ours for them.
GENERATION_KEYS = {
    "max_new_tokens": "max_completion_length",
    "stop": "stop_strings",
    **{name: name for name in ("top_k", "top_p", "min_p", "repetition_penalty", "stop_strings")},
}

_UnusedFields: Any = unused_fields(IDLE | dict.fromkeys(REFUSED) | {"top_entropy_quantile": 1.0})


@dataclasses.dataclass(kw_only=True)
class SamplingConfig(MethodConfig, _UnusedFields):
    """The fields that the configs below have in common."""

    disable_dropout: bool = False
    max_length: int | None = None
    max_completion_length: int = 512
    temperature: float = 1.0
    top_k: int | None = 0
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | None = flag()
    chat_template_kwargs: dict[str, Any] | None = flag()
    shuffle_dataset: bool = True
    decode_batch_size: int | None = None
    max_tool_calling_iterations: int | None = None
    max_observation_length: int = 512
    tool_timeout: float = 60
    max_concurrent_tool_calls: int = 32

    def _keys(self, no_effect: list[str]) -> Keys:
        refuse_unsupported(dict.fromkeys(changed(self, *REFUSED), True), REFUSED)
        keys = super()._keys(no_effect)
        no_effect += changed(self, *IDLE, "truncation_mode")
        # These two are fields of every config, which the other trainers have no use for.
        no_effect[:] = [
            x for x in no_effect if x not in ("shuffle_dataset", "max_completion_length")
        ]
        options = self.generation_kwargs or {}
        refuse_unknown(options, GENERATION_KEYS, "generation_kwargs")
        same = ("max_completion_length", "temperature", "top_k", "top_p", "min_p")
        keys |= {name: getattr(self, name) for name in (*same, "repetition_penalty")}
        keys |= {GENERATION_KEYS[name]: value for name, value in options.items()}
        of_tools = changed(self, *ToolKeys.model_fields.keys() - CODE_KEYS)
        keys |= {name: getattr(self, name) for name in of_tools}
        if not self.shuffle_dataset:
            keys["shuffle"] = False
        return keys | {"decode_batch_size": self.decode_batch_size}


@dataclasses.dataclass(kw_only=True)
class _RewardedConfig(SamplingConfig):
    num_generations: int = 8
    num_generations_eval: int | None = None
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    num_iterations: int = 1
    beta: float = 0.0
    epsilon: float = 0.2
    epsilon_high: float | None = None
    reward_weights: list[float] | None = None
    mask_truncated_completions: bool = False

    def _keys(self, no_effect: list[str]) -> Keys:
        same = (
            "num_generations",
            "num_generations_eval",
            "generation_batch_size",
            "num_iterations",
            "reward_weights",
            "mask_truncated_completions",
        )
        return (
            super()._keys(no_effect)
            | {name: getattr(self, name) for name in same}
            | {
                "rl_beta": self.beta,
                "clip_epsilon": self.epsilon,
                "clip_epsilon_high": self.epsilon_high,
                "updates_per_generation": self._updates_per_generation(),
            }
        )

    def __post_init__(self) -> None:
        if self.load_best_model_at_end:  # the loss hovers around 0, however good the model is
            self.metric_for_best_model = self.metric_for_best_model or "reward"
        super().__post_init__()

    def _updates_per_generation(self) -> int | None:
        if self.steps_per_generation is None:
            return None
        updates, rest = divmod(self.steps_per_generation, self.gradient_accumulation_steps)
        if rest:
            raise UserError(
                f"steps_per_generation is {self.steps_per_generation}, but a round serves whole "
                "updates. Make it a multiple of gradient_accumulation_steps, or leave it unset."
            )
        return updates


@dataclasses.dataclass(kw_only=True)
class GRPOConfig(_RewardedConfig):
    """The settings of a `GRPOTrainer`, beside those of `SFTConfig` that choose no labels.

    Batch sizes count completions. docs/guides/grpo.md has the formulas.

    Args:
      num_generations: The completions of each prompt.
      max_completion_length: The most tokens in a completion.
      max_length: A prompt is dropped if it and the longest completion would have more tokens. By
        default it is the model's own limit.
      beta: The weight of the KL term. At 0 there is no reference.
      loss_type: "dapo", "grpo", "bnpo", "dr_grpo" or "cispo".
      scale_rewards: "group", "batch" or "none".
      importance_sampling_level: "token", or "sequence" for GSPO.
      num_iterations: How many times each round is trained on.
      steps_per_generation: The micro-batches that share out a round. By default, one update's.
      generation_kwargs: May set `stop_strings`, and the filters that are also fields.

    Example:
      >>> args = GRPOConfig("out", num_generations=4, max_completion_length=64, beta=0.04)
    """

    loss_type: str = "dapo"
    delta: float | None = None
    scale_rewards: str | bool = flag("group")
    importance_sampling_level: str = "token"
    multi_objective_aggregation: str = "sum_then_normalize"
    use_bias_correction_kl: bool = True

    def _keys(self, no_effect: list[str]) -> Keys:
        one_of("loss_type", self.loss_type, dict.fromkeys(LOSSES))
        scale = self.scale_rewards
        return super()._keys(no_effect) | {
            "rl": "grpo",
            "grpo_loss_type": self.loss_type,
            "clip_delta": self.delta,
            "scale_rewards": SCALES[scale] if isinstance(scale, bool) else scale,
            "importance_sampling_level": self.importance_sampling_level,
            "multi_objective_aggregation": self.multi_objective_aggregation,
            "use_bias_correction_kl": self.use_bias_correction_kl,
        }


@dataclasses.dataclass(kw_only=True)
class RLOOConfig(_RewardedConfig):
    """The settings of an `RLOOTrainer`. Those that it shares with `GRPOConfig` mean the same.

    Args:
      beta: The weight of the KL penalty, which is taken from the reward.
      normalize_advantages: Whether to standardise the advantages over the round.
      reward_clip_range: The least and the greatest reward.

    Example:
      >>> args = RLOOConfig("out", num_generations=4)
    """

    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: tuple[float, float] | None = flag()

    def _keys(self, no_effect: list[str]) -> Keys:
        return super()._keys(no_effect) | {
            "rl": "rloo",
            "normalize_advantages": self.normalize_advantages,
            "reward_clip_range": self.reward_clip_range,
        }


@dataclasses.dataclass(kw_only=True)
class DistillationConfig(SamplingConfig):
    """The settings of a `DistillationTrainer`. It samples as `GRPOConfig` says.

    Args:
      beta: 0 gives KL(teacher, student), 1 gives KL(student, teacher), and 0.5 is symmetric.
      temperature: It divides the logits, in sampling and in the divergence.
      teacher_model_name_or_path: The teacher, if the trainer is given none.
      teacher_model_init_kwargs: May set `quantization_config`.

    Example:
      >>> args = DistillationConfig("out", max_completion_length=128)
    """

    beta: float = 1.0
    teacher_model_name_or_path: str | None = None
    teacher_model_revision: str | None = None
    teacher_model_init_kwargs: dict[str, Any] | None = flag()

    def _keys(self, no_effect: list[str]) -> Keys:
        remedy = "Download that revision, and give its folder as teacher_model."
        refuse_unsupported(vars(self), {"teacher_model_revision": remedy})
        own = {
            "kd_beta": self.beta,
            "kd_on_policy": 1,
            "distillation_temperature": self.temperature,
        }
        return super()._keys(no_effect) | own

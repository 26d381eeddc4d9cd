"""TRL's configs for preference training, reward models and distillation, with their defaults.

Each also turns its own fields into keys of the run configuration.
"""

import dataclasses
from typing import Any

from easydel_like.compat.arguments import (
    NO_ENCODERS,
    OWN_LOSS,
    Keys,
    changed,
    one_of,
    refuse_unsupported,
    unused_fields,
)
from easydel_like.compat.flags import flag
from easydel_like.compat.trl.arguments import BaseConfig

# The defaults of TRL's fields that have no effect here, and of those that are refused if changed.
IDLE = dict.fromkeys(("precompute_ref_batch_size", "padding_value", "max_completion_length")) | {
    "ref_model_mixup_alpha": 0.6,
    "ref_model_sync_steps": 512,
    "f_alpha_divergence_coef": 0.5,
    "discopop_tau": 0.05,
}
REFUSED = {
    "sync_ref_model": False,
    "ld_alpha": None,
    "use_weighting": False,
    "f_divergence_type": "reverse_kl",
    "alpha": 0.0,
    "generate_during_eval": False,
    "is_encoder_decoder": None,
    "seq_kd": False,
}
REMEDIES = {
    "sync_ref_model": "Train in stages. Each stage's reference is the model that it starts from.",
    "ld_alpha": "To keep length from deciding, use loss_type='sigmoid_norm'.",
    "use_weighting": OWN_LOSS,
    "f_divergence_type": OWN_LOSS,
    "alpha": f"At 0, AlphaPO is loss_type='simpo'. {OWN_LOSS}",
    "generate_during_eval": "Set sample_prompts, or call trainer.generate in on_evaluate.",
    "is_encoder_decoder": NO_ENCODERS,
    "seq_kd": "Train on the teacher's answers, which `easydel-like generate --prompts` writes.",
}
DPO_LOSSES = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "apo_zero", "apo_down", "sft")

_UnusedFields: Any = unused_fields(IDLE | REFUSED)


@dataclasses.dataclass(kw_only=True)
class MethodConfig(BaseConfig, _UnusedFields):
    """The fields that the configs below have in common."""

    learning_rate: float = 1e-6
    disable_dropout: bool = True

    def _keys(self, no_effect: list[str]) -> Keys:
        no_effect += changed(self, *IDLE)
        refused = changed(self, *REFUSED)
        if self.ld_alpha is not None:  # 0 is a setting too
            refused.append("ld_alpha")
        refuse_unsupported(dict.fromkeys(refused, True), REMEDIES)
        return {"disable_dropout": self.disable_dropout}


@dataclasses.dataclass(kw_only=True)
class DPOConfig(MethodConfig):
    """The settings of a `DPOTrainer`, beside those of `SFTConfig` that choose no labels.

    Args:
      beta: How strongly the model is held to the reference.
      loss_type: A loss, or a list of losses to add up: "sigmoid", "sigmoid_norm", "hinge", "ipo",
        "robust", "apo_zero", "apo_down" or "sft".
      loss_weights: The weight of each of those losses.
      label_smoothing: The share of pairs that "robust" takes to be labelled wrongly.
      precompute_ref_log_probs: Whether to score the data with the reference first, and free it.
      max_length: The most tokens in a prompt with one answer. A longer answer is truncated.
      max_prompt_length: Where they have more, the prompt is first cut to its last so many.

    Example:
      >>> args = DPOConfig("out", beta=0.3, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.2])
    """

    beta: float = 0.1
    loss_type: str | list[str] = flag("sigmoid")
    loss_weights: list[float] | None = None
    label_smoothing: float = 0.0
    precompute_ref_log_probs: bool = False
    max_prompt_length: int | None = None

    def _keys(self, no_effect: list[str]) -> Keys:
        losses = [self.loss_type] if isinstance(self.loss_type, str) else list(self.loss_type)
        for name in losses:
            one_of("loss_type", name, dict.fromkeys(DPO_LOSSES))
        return super()._keys(no_effect) | {
            "rl": "dpo",
            "rl_beta": self.beta,
            "dpo_loss_type": losses,
            "dpo_loss_weights": self.loss_weights,
            "dpo_label_smoothing": self.label_smoothing,
            "precompute_ref_log_probs": self.precompute_ref_log_probs,
            "max_prompt_len": self.max_prompt_length,
        }


@dataclasses.dataclass(kw_only=True)
class KTOConfig(MethodConfig):
    """The settings of a `KTOTrainer`, beside those of `SFTConfig` that choose no labels.

    Args:
      beta: How strongly the model is held to the reference.
      loss_type: "kto", or "apo_zero_unpaired".
      desirable_weight: The weight of rows whose label is true.
      undesirable_weight: The weight of the others.
      precompute_ref_log_probs: Whether to score the data with the reference first, and free it.
      train_sampling_strategy: "random" shuffles the rows once, as TRL always does. "sequential"
        keeps their order.

    Example:
      >>> args = KTOConfig("out", undesirable_weight=1.5)
    """

    beta: float = 0.1
    loss_type: str = "kto"
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    precompute_ref_log_probs: bool = False
    max_prompt_length: int | None = None

    def _keys(self, no_effect: list[str]) -> Keys:
        one_of("loss_type", self.loss_type, dict.fromkeys(("kto", "apo_zero_unpaired")))
        return super()._keys(no_effect) | {
            "rl": "kto",
            "rl_beta": self.beta,
            "kto_loss_type": self.loss_type,
            "kto_desirable_weight": self.desirable_weight,
            "kto_undesirable_weight": self.undesirable_weight,
            "precompute_ref_log_probs": self.precompute_ref_log_probs,
            "max_prompt_len": self.max_prompt_length,
        }


@dataclasses.dataclass(kw_only=True)
class ORPOConfig(MethodConfig):
    """The settings of an `ORPOTrainer`, beside those of `SFTConfig` that choose no labels.

    Args:
      beta: The weight of the odds ratio's term.

    Example:
      >>> args = ORPOConfig("out", beta=0.2)
    """

    beta: float = 0.1
    max_prompt_length: int | None = None

    def _keys(self, no_effect: list[str]) -> Keys:
        own = {"rl": "orpo", "rl_beta": self.beta, "max_prompt_len": self.max_prompt_length}
        return super()._keys(no_effect) | own


@dataclasses.dataclass(kw_only=True)
class CPOConfig(MethodConfig):
    """The settings of a `CPOTrainer`, beside those of `SFTConfig` that choose no labels.

    Args:
      beta: The factor on the answers' log-probabilities.
      loss_type: "sigmoid", or "simpo".
      label_smoothing: The share of pairs that are taken to be labelled wrongly.
      cpo_alpha: The weight of the chosen answers' cross-entropy. Pure SimPO needs 0.
      simpo_gamma: The margin that SimPO asks for.

    Example:
      >>> args = CPOConfig("out", loss_type="simpo", cpo_alpha=0.0, beta=2.0)
    """

    beta: float = 0.1
    loss_type: str = "sigmoid"
    label_smoothing: float = 0.0
    cpo_alpha: float = 1.0
    simpo_gamma: float = 0.5
    max_prompt_length: int | None = None

    def _keys(self, no_effect: list[str]) -> Keys:
        return super()._keys(no_effect) | {
            "rl": one_of("loss_type", self.loss_type, {"sigmoid": "cpo", "simpo": "simpo"}),
            "rl_beta": self.beta,
            "dpo_label_smoothing": self.label_smoothing,
            "cpo_alpha": self.cpo_alpha,
            "simpo_gamma": self.simpo_gamma,
            "max_prompt_len": self.max_prompt_length,
        }


@dataclasses.dataclass(kw_only=True)
class RewardConfig(MethodConfig):
    """The settings of a `RewardTrainer`, beside those of `SFTConfig` that choose no labels.

    Args:
      center_rewards_coefficient: The weight of a term that keeps a pair's scores centred on 0.
      max_length: A pair is dropped if either of its texts has more tokens.

    Example:
      >>> args = RewardConfig("out", center_rewards_coefficient=0.01)
    """

    learning_rate: float = 1e-4
    center_rewards_coefficient: float | None = None

    def _keys(self, no_effect: list[str]) -> Keys:
        no_effect += changed(self, "truncation_mode")
        return super()._keys(no_effect) | {
            "reward_model": True,
            "center_rewards_coefficient": self.center_rewards_coefficient,
            "excess_length_strategy": "drop",
        }


@dataclasses.dataclass(kw_only=True)
class GKDConfig(MethodConfig):
    """The settings of a `GKDTrainer`, beside those of `SFTConfig` that choose no labels.

    Args:
      lmbda: The share of updates whose answers the student writes.
      temperature: It divides the student's logits in sampling, and not in the loss.
      max_new_tokens: The most tokens in an answer of the student's.
      beta: 0 gives KL(teacher, student), 1 gives KL(student, teacher), and 0.5 is symmetric.
      teacher_model_name_or_path: The teacher, if the trainer is given none.
      teacher_model_init_kwargs: May set `quantization_config`.

    Example:
      >>> args = GKDConfig("out", lmbda=0.25, beta=0.5)
    """

    learning_rate: float = 2e-5
    lmbda: float = 0.5
    beta: float = 0.5
    temperature: float = 0.9
    max_new_tokens: int = 128
    teacher_model_name_or_path: str | None = None
    teacher_model_init_kwargs: dict[str, Any] | None = flag()

    def _keys(self, no_effect: list[str]) -> Keys:
        no_effect += changed(self, "truncation_mode")
        own: Keys = {"kd_beta": self.beta, "excess_length_strategy": "truncate_start"}
        if self.lmbda:
            own["kd_on_policy"] = self.lmbda
            own["temperature"] = self.temperature
            own["max_completion_length"] = self.max_new_tokens
        else:
            for name in changed(self, "temperature", "max_new_tokens"):
                no_effect.append(f"{name} (it is for sampling, and lmbda is 0)")
        return super()._keys(no_effect) | own

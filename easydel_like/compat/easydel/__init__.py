"""The EasyDeL 0.0.61 front end."""

from easydel_core.loss import compute_weighted_cross_entropy_and_accuracy
from easydel_like.compat.easydel.arguments import (
    EasyDelGradientCheckPointers,
    EasyDelOptimizers,
    EasyDelSchedulers,
    EasyDeLXRapTureConfig,
    TrainArguments,
)
from easydel_like.compat.easydel.dpo import DPOTrainer
from easydel_like.compat.easydel.model import AutoEasyDelModelForCausalLM
from easydel_like.compat.easydel.trainers import (
    CausalLanguageModelTrainer,
    SFTTrainer,
    conversations_formatting_function,
)
from easydel_like.runtime.hosts import join_hosts

__all__ = [
    "AutoEasyDelModelForCausalLM",
    "CausalLanguageModelTrainer",
    "DPOTrainer",
    "EasyDeLXRapTureConfig",
    "EasyDelGradientCheckPointers",
    "EasyDelOptimizers",
    "EasyDelSchedulers",
    "SFTTrainer",
    "TrainArguments",
    "compute_weighted_cross_entropy_and_accuracy",
    "conversations_formatting_function",
]

# EasyDeL scripts call jax.devices() straight after their imports, which is too late to join hosts.
join_hosts()

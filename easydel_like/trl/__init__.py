"""TRL's and PEFT's names: `from easydel_like.trl import SFTConfig, SFTTrainer, LoraConfig`."""

import inspect
from typing import TYPE_CHECKING, Any

from easydel_like.compat.trl.arguments import LoraConfig, SFTConfig, TaskType
from easydel_like.compat.trl.callbacks import TrainerCallback
from easydel_like.compat.trl.data import DataCollatorForCompletionOnlyLM
from easydel_like.compat.trl.method_configs import DPOConfig, KTOConfig, RewardConfig
from easydel_like.compat.trl.methods import DPOTrainer, KTOTrainer, RewardTrainer
from easydel_like.compat.trl.missing import refuse_name
from easydel_like.compat.trl.mixture import DatasetConfig, DatasetMixtureConfig, get_dataset
from easydel_like.compat.trl.online import DistillationTrainer, GRPOTrainer, RLOOTrainer
from easydel_like.compat.trl.online_configs import DistillationConfig, GRPOConfig, RLOOConfig
from easydel_like.compat.trl.scripts import (
    ModelConfig,
    ScriptArguments,
    get_peft_config,
    get_quantization_config,
)
from easydel_like.compat.trl.sft import SFTTrainer

if TYPE_CHECKING:
    from easydel_like.compat.trl.parser import TrlParser

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DataCollatorForCompletionOnlyLM",
    "DatasetConfig",
    "DatasetMixtureConfig",
    "DistillationConfig",
    "DistillationTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "LoraConfig",
    "ModelConfig",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "ScriptArguments",
    "TaskType",
    "TrainerCallback",
    "TrlParser",
    "get_dataset",
    "get_peft_config",
    "get_quantization_config",
]


def __getattr__(name: str) -> Any:
    if name != "TrlParser":
        refuse_name(__name__, name, inspect.currentframe())
    from easydel_like.compat.trl.parser import TrlParser

    return TrlParser

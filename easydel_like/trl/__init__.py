"""TRL's and PEFT's names: `from easydel_like.trl import SFTConfig, SFTTrainer, LoraConfig`."""

from easydel_like.compat.trl.arguments import LoraConfig, SFTConfig, TaskType
from easydel_like.compat.trl.callbacks import TrainerCallback
from easydel_like.compat.trl.data import DataCollatorForCompletionOnlyLM
from easydel_like.compat.trl.method_configs import DPOConfig, KTOConfig, RewardConfig
from easydel_like.compat.trl.methods import DPOTrainer, KTOTrainer, RewardTrainer
from easydel_like.compat.trl.sft import SFTTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DataCollatorForCompletionOnlyLM",
    "KTOConfig",
    "KTOTrainer",
    "LoraConfig",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
    "TaskType",
    "TrainerCallback",
]

"""TRL's and PEFT's names: `from easydel_like.trl import SFTConfig, SFTTrainer, LoraConfig`."""

from easydel_like.compat.trl.arguments import LoraConfig, SFTConfig, TaskType
from easydel_like.compat.trl.callbacks import TrainerCallback
from easydel_like.compat.trl.data import DataCollatorForCompletionOnlyLM
from easydel_like.compat.trl.trainer import SFTTrainer

__all__ = [
    "DataCollatorForCompletionOnlyLM",
    "LoraConfig",
    "SFTConfig",
    "SFTTrainer",
    "TaskType",
    "TrainerCallback",
]

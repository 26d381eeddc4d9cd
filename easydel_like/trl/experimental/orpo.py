"""TRL's `ORPOTrainer`, where TRL has it."""

from easydel_like.compat.trl.method_configs import ORPOConfig
from easydel_like.compat.trl.methods import ORPOTrainer

__all__ = ["ORPOConfig", "ORPOTrainer"]

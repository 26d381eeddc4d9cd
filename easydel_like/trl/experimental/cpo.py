"""TRL's `CPOTrainer`, where TRL has it."""

from easydel_like.compat.trl.method_configs import CPOConfig
from easydel_like.compat.trl.methods import CPOTrainer

__all__ = ["CPOConfig", "CPOTrainer"]

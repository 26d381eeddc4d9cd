"""TRL's `GKDTrainer`, where TRL has it."""

from easydel_like.compat.trl.method_configs import GKDConfig
from easydel_like.compat.trl.methods import GKDTrainer

__all__ = ["GKDConfig", "GKDTrainer"]

"""The built-in methods. Each is one file: how its rows are read and fitted, and its loss."""

from easydel_like.config import RunConfig
from easydel_like.methods.cpo import ContrastivePreference
from easydel_like.methods.dft import DynamicFineTuning
from easydel_like.methods.distillation import Distillation, OnPolicyDistillation
from easydel_like.methods.dpo import DirectPreference
from easydel_like.methods.grpo import GroupRelativePolicy
from easydel_like.methods.kto import KahnemanTversky
from easydel_like.methods.orpo import OddsRatioPreference
from easydel_like.methods.reward import PairwiseReward
from easydel_like.methods.rloo import LeaveOneOut
from easydel_like.methods.sft import SupervisedFineTuning
from easydel_like.objectives.protocol import Method, TrainingObjective, reads_rows

# Under these names, checkpoints record the objectives and model cards tag them.
METHODS: dict[str, type[Method]] = {
    "sft": SupervisedFineTuning,
    "dft": DynamicFineTuning,
    "dpo": DirectPreference,
    "orpo": OddsRatioPreference,
    "cpo": ContrastivePreference,
    "kto": KahnemanTversky,
    "reward": PairwiseReward,
    "distillation": Distillation,
    "grpo": GroupRelativePolicy,
    "rloo": LeaveOneOut,
}
NAMES: dict[type, str] = {kind: name for name, kind in METHODS.items()}
NAMES[OnPolicyDistillation] = NAMES[Distillation]


def method_of(config: RunConfig, vocab_size: int) -> Method:
    """Returns the method that a run's keys choose."""
    return METHODS[config.objective_name].of(config, vocab_size)


def reader_of(*objectives: TrainingObjective) -> TrainingObjective | None:
    """Returns the first that reads rows in its own way, or None if each row is one example."""
    return next(filter(reads_rows, objectives), None)

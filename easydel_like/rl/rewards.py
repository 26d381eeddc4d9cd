"""All that `reward_funcs` names, functions and models, as one table of scores."""

from collections.abc import Sequence

import numpy as np

from easydel_core.errors import UserError
from easydel_like.rl.environments import Environments
from easydel_like.rl.reward_functions import (
    RewardFunctions,
    Sample,
    Scores,
    TrainerState,
    unique_names,
)
from easydel_like.rl.reward_model import RewardModel, names_a_model
from easydel_like.step.job import Job


class Rewards:
    """Imports the functions, and reads the models' configs and tokenizers."""

    def __init__(self, job: Job, environments: Environments | None = None) -> None:
        given = [*job.config.reward_funcs, *(environments.rewards if environments else ())]
        if not job.config.has_rewards:
            given = []
        elif not given:
            raise UserError("Nothing scores the rollouts. Set reward_funcs, or add get_reward.")
        self.names = unique_names(given)
        entries = dict(zip(self.names, given, strict=True))
        self._models = {
            name: RewardModel(str(entry), job)
            for name, entry in entries.items()
            if names_a_model(entry)
        }
        for model in self._models.values():
            _ = model.tokenizer
        functions = {name: entry for name, entry in entries.items() if name not in self._models}
        self.functions = RewardFunctions(functions, "reward_funcs", environments is not None)

    def __call__(self, samples: Sequence[Sample], state: TrainerState, group_size: int) -> Scores:
        """Returns a column of scores for each name. Every host must call this together."""
        scores = self.functions(samples, state, group_size)
        of_functions = iter(scores.values.T)
        columns = [
            self._models[name](samples) if name in self._models else next(of_functions)
            for name in self.names
        ]
        return scores._replace(values=np.stack(columns, axis=1))

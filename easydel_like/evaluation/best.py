"""The best evaluation so far, which early stopping and `load_best_model_at_end` follow."""

import dataclasses
import math
from typing import Self

from easydel_like.config import RunConfig
from easydel_like.reporting.callback import Record

LOWER_IS_BETTER = ("loss", "entropy", "perplexity")  # by the ending of a metric's name


def followed_metric(config: RunConfig) -> str:
    name = config.metric_for_best_model
    if name == "eval_loss" and config.has_rewards:  # such a loss hovers around 0
        return "eval_reward"
    return "eval_" + name.removeprefix("eval_")


def greater_is_better(config: RunConfig) -> bool:
    if config.greater_is_better is None:
        return not followed_metric(config).endswith(LOWER_IS_BETTER)
    return config.greater_is_better


def follows_best(config: RunConfig) -> bool:
    return bool(config.load_best_model_at_end or config.early_stopping_patience)


@dataclasses.dataclass(frozen=True)
class Best:
    """The best value of the followed metric. It is saved with each checkpoint."""

    value: float | None = None
    step: int | None = None
    evaluations_since: int = 0

    def after(self, record: Record, config: RunConfig) -> Self:
        """Returns the best so far, given one more evaluation."""
        name = followed_metric(config)
        if name not in record:
            return self
        value = record[name]
        is_better = self.value is None or (
            value > self.value if greater_is_better(config) else value < self.value
        )
        if math.isfinite(value) and is_better:
            return type(self)(value, record["step"])
        return dataclasses.replace(self, evaluations_since=self.evaluations_since + 1)

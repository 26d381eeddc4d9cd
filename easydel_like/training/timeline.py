"""How long a run is, and at which updates it logs, evaluates and saves."""

import dataclasses
import math

from easydel_like.config import RunConfig


@dataclasses.dataclass(frozen=True)
class Timeline:
    config: RunConfig
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        return self.config.max_steps or max(math.ceil(round(self.config.num_epochs * self.steps_per_epoch, 6)), 1)

    def logs(self, step: int) -> bool:
        interval = self.config.logging_steps or min(max(self.total_steps // 200, 1), 10)
        return step % interval == 0 or step == self.total_steps

    def evaluates(self, step: int) -> bool:
        return self._is_due(step, self.config.eval_strategy, self.config.eval_steps, self.config.evals_per_epoch)

    def saves(self, step: int) -> bool:
        strategy = self.config.save_strategy or ("end" if self.config.save_interval else None)
        return self._is_due(step, strategy, self.config.save_steps, self.config.saves_per_epoch)

    def _is_due(self, step: int, strategy: str | None, interval: float | None, per_epoch: int | None) -> bool:
        if strategy == "no" or step == self.total_steps:
            return strategy != "no"
        if interval:
            return step % math.ceil(round(interval * self.total_steps if interval < 1 else interval, 6)) == 0
        times = per_epoch or int(strategy != "end")
        return step * times // self.steps_per_epoch > (step - 1) * times // self.steps_per_epoch

"""How long a run is, and at which updates it logs, evaluates and saves."""

import dataclasses
import math

from easydel_like.config import RunConfig
from easydel_like.evaluation.best import follows_best
from easydel_like.step.length import total_steps, whole_steps

LOGGED_LINES = 200  # that a run aims for by default
LONGEST_LOGGING_INTERVAL = 10
MOST_STEPS_COUNTED = 10**5
INTERIM_SECONDS = 15 * 60


@dataclasses.dataclass(frozen=True)
class Timeline:
    """A run's schedule. Steps count from 1."""

    config: RunConfig
    steps_per_epoch: int

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, self.steps_per_epoch)

    def logs(self, step: int) -> bool:
        default = min(max(self.total_steps // LOGGED_LINES, 1), LONGEST_LOGGING_INTERVAL)
        return step % (self.config.logging_steps or default) == 0 or step == self.total_steps

    def evaluates(self, step: int) -> bool:
        config = self.config
        return self._is_due(step, config.eval_strategy, config.eval_steps, config.evals_per_epoch)

    def saves(self, step: int) -> bool:
        config = self.config
        strategy = config.save_strategy or ("end" if config.save_interval else None)
        return self._is_due(step, strategy, config.save_steps, config.saves_per_epoch)

    @property
    def interim_seconds(self) -> float:
        """How long the run may go without a checkpoint, before it writes an interim one."""
        config = self.config
        has_own_pace = config.save_interval or config.save_strategy in ("no", "end")
        return math.inf if has_own_pace else INTERIM_SECONDS

    @property
    def most_checkpoints(self) -> int:
        """The most checkpoints that the run has on the disk at one time."""
        config = self.config
        steps = range(1, min(self.total_steps, MOST_STEPS_COUNTED) + 1)
        scheduled = sum(map(self.saves, steps))
        has_interim = self.interim_seconds < math.inf and scheduled < len(steps)
        if not config.save_total_limit:
            return scheduled + has_interim
        may_save_any_step = config.save_interval or config.load_best_model_at_end
        # A new one is whole before an old one goes, and the best is spared.
        kept = config.save_total_limit + 1 + follows_best(config)
        return min(len(steps) if may_save_any_step else scheduled, kept) + has_interim

    def _is_due(
        self, step: int, strategy: str | None, interval: float | None, per_epoch: int | None
    ) -> bool:
        if strategy == "no":
            return False
        if step == self.total_steps:
            return True
        if interval:
            return (
                step % whole_steps(interval * self.total_steps if interval < 1 else interval) == 0
            )
        times = per_epoch or (0 if strategy == "end" else 1)
        return step * times // self.steps_per_epoch > (step - 1) * times // self.steps_per_epoch

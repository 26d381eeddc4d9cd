"""The updates of an online run, each made when its step comes."""

from collections.abc import Callable
from typing import Any

from easydel_core.errors import UserError
from easydel_like.batching.batches import Batches
from easydel_like.batching.rows import Update
from easydel_like.rl.reward_functions import TrainerState
from easydel_like.rl.rollouts import Rollouts
from easydel_like.rl.round import Round
from easydel_like.step.source import Policy
from easydel_like.step.streaming import StreamedBatches

MOST_UNSCORED_PROMPTS = 16


class SampledSource:
    """Holds the round that the run is in.

    Args:
      rollouts: Draws the rounds.
      prompts: Says which prompts each step has.
      total_steps: The run's length.
      show: Is given a few of a round's completions, with its first step.
      has_scored: Whether an earlier attempt at this run has had a reward.
      state: What `state` gave for the checkpoint that the run goes on from.
    """

    reads_weights = True

    def __init__(
        self,
        rollouts: Rollouts,
        prompts: Batches | StreamedBatches,
        total_steps: int,
        show: Callable[[int, dict[str, Any]], None],
        has_scored: bool = False,
        state: str | None = None,
    ) -> None:
        self.shape = rollouts.shape
        self._rollouts = rollouts
        self._prompts = prompts
        self._total_steps = total_steps
        self._show = show
        self._has_scored = has_scored
        self._unscored_prompts = 0
        self._round = Round.from_text(state) if state else None

    def update(self, step: int, policy: Policy) -> Update:
        size = self._rollouts.size
        number, place = divmod(step, size.steps)
        if place == 0:
            update = self._prompts.update(step)
            prompts = [update.group_at(int(index)) for [index] in update.rows]
            state = TrainerState(step, self._total_steps, step / self._prompts.steps_per_epoch)
            drawn = self._rollouts.draw(prompts, number, policy, state)
            self._round = drawn._replace(metrics={**drawn.metrics, **update.metrics})
            if self._round.shown:
                self._require_a_score(self._round, len(prompts), step)
                self._show(step + 1, self._round.shown)
        assert self._round is not None
        return self._rollouts.update(self._round, place % size.updates)

    def state(self, step: int) -> str | None:
        """Returns the round if it serves more steps. The weights that drew it are gone by then."""
        is_amid_round = step % self._rollouts.size.steps
        return self._round.as_text() if self._round and is_amid_round else None

    def _require_a_score(self, drawn: Round, prompts: int, step: int) -> None:
        """Ends a run whose rewards have all been None, once that cannot be chance."""
        self._has_scored |= "reward" in drawn.metrics
        self._unscored_prompts += prompts
        is_last = step + self._rollouts.size.steps >= self._total_steps
        if not self._has_scored and (is_last or self._unscored_prompts >= MOST_UNSCORED_PROMPTS):
            raise UserError(
                f"Every reward of the first {self._unscored_prompts} prompt(s) was None, so "
                "nothing can be learnt. Make one of reward_funcs return numbers for this data."
            )

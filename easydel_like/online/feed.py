"""The batches of an online run, each made when its step comes."""

from collections.abc import Callable
from typing import Any

from easydel_core.errors import UserError
from easydel_like.data import Batch, Batches
from easydel_like.online.rollouts import Current, Rollouts
from easydel_like.online.round import Round
from easydel_like.reporting.callback import Record

MOST_UNSCORED_PROMPTS = 16


class OnlineFeed:
    """Holds the round that the run is in.

    Args:
      rollouts: Draws the rounds.
      prompts: Says which prompts each step has.
      has_scored: Whether an earlier attempt at this run has had a reward.
      saved: What `saved_after` gave for the checkpoint that the run goes on from.
    """

    def __init__(
        self, rollouts: Rollouts, prompts: Batches, has_scored: bool, saved: str | None = None
    ) -> None:
        self._has_scored = has_scored
        self._unscored_prompts = 0
        self._rollouts = rollouts
        self._prompts = prompts
        self._round = Round.from_text(saved) if saved else None

    def batch(
        self, current: Current, show: Callable[[int, dict[str, Any]], None]
    ) -> tuple[Batch, Record]:
        """Returns the next step's batch, and its round's metrics. `show` gets a few completions."""
        size = self._rollouts.size
        step = current.state.global_step
        number, place = divmod(step, size.steps)
        if place == 0:
            indices = [int(row[0]) for row in self._prompts.layout(step)]
            self._round = self._rollouts.draw(indices, number, current)
            if self._round.shown:
                self._require_a_score(self._round, len(indices), current)
                show(step + 1, self._round.shown)
        assert self._round is not None
        return self._rollouts.batch(self._round, place % size.updates), self._round.metrics

    def saved_after(self, step: int) -> str | None:
        """Returns the round if it serves more steps. The weights that drew it are gone by then."""
        is_amid_round = step % self._rollouts.size.steps
        return self._round.as_text() if self._round and is_amid_round else None

    def _require_a_score(self, drawn: Round, prompts: int, current: Current) -> None:
        """Ends a run whose rewards have all been None, once that cannot be chance."""
        self._has_scored |= "reward" in drawn.metrics
        self._unscored_prompts += prompts
        state = current.state
        is_last = state.global_step + self._rollouts.size.steps >= state.max_steps
        if not self._has_scored and (is_last or self._unscored_prompts >= MOST_UNSCORED_PROMPTS):
            raise UserError(
                f"Every reward of the first {self._unscored_prompts} prompt(s) was None, so "
                "nothing can be learnt. Make one of reward_funcs return numbers for this data."
            )

"""The batches of an online run, each made when its step comes."""

from collections.abc import Callable
from typing import Any

from easydel_like.data import Batch, Batches
from easydel_like.online.rollouts import Current, Rollouts
from easydel_like.online.round import Round
from easydel_like.reporting.callback import Record


class OnlineFeed:
    """Holds the round that the run is in.

    Args:
      rollouts: Draws the rounds.
      prompts: Says which prompts each step has.
      saved: What `saved_after` gave for the checkpoint that the run goes on from.
    """

    def __init__(self, rollouts: Rollouts, prompts: Batches, saved: str | None = None) -> None:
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
                show(step + 1, self._round.shown)
        assert self._round is not None
        return self._rollouts.batch(self._round, place % size.updates), self._round.metrics

    def saved_after(self, step: int) -> str | None:
        """Returns the round if it serves more steps. The weights that drew it are gone by then."""
        is_amid_round = step % self._rollouts.size.steps
        return self._round.as_text() if self._round and is_amid_round else None

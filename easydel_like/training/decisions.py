"""What to do between two updates, as pure functions of the facts."""

import dataclasses
import math
from typing import NamedTuple

from etils import epath

from easydel_like.config import RunConfig
from easydel_like.evaluation.best import Best
from easydel_like.runtime.interruption import Stop
from easydel_like.training.timeline import Timeline


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int = 0  # updates begun so far
    best: Best = dataclasses.field(default_factory=Best)
    owes_evaluation: bool = False  # it stopped before one that was due at this step
    checkpoint: epath.Path | None = None  # the newest
    restored_step: int | None = None  # the best step, once the weights have gone back to it


class Requests(NamedTuple):
    """What signals, the clock and callbacks ask for, on any host."""

    stop: Stop = Stop.NONE
    save: bool = False
    evaluate: bool = False
    save_interim: bool = False


class Decision(NamedTuple):
    stop: Stop
    save: bool
    owes_evaluation: bool = False
    is_interim: bool = False  # the checkpoint is only a precaution, and the next one replaces it


def evaluates_now(timeline: Timeline, step: int, requests: Requests) -> bool:
    """Whether to evaluate after this update."""
    return _is_evaluation_due(timeline, step, requests) and not _must_hurry(
        timeline, step, requests
    )


def decide(
    timeline: Timeline, progress: Progress, requests: Requests, *, callback_stops: bool = False
) -> Decision:
    """Decides whether to save and to stop, once any evaluation of this step is over.

    Args:
      timeline: The run's schedule.
      progress: With the result of this step's evaluation, if there was one.
      requests: What the hosts have agreed on.
      callback_stops: Whether a callback asked to stop on seeing the evaluation.
    """
    config = timeline.config
    step = progress.step
    stop = requests.stop
    save = requests.save or timeline.saves(step)
    if _is_evaluation_due(timeline, step, requests):
        if _must_hurry(timeline, step, requests):
            return Decision(stop, save=True, owes_evaluation=True)
        save = save or (config.load_best_model_at_end and progress.best.step == step)
        of_callback = Stop.CALLBACK if callback_stops else Stop.NONE
        stop = max(stop, of_callback, early_stop(config, progress.best))
    saves_on_stop = stop.leaves_unfinished or (stop != Stop.NONE and config.save_strategy != "no")
    if save or saves_on_stop:
        return Decision(stop, save=True)
    return Decision(stop, requests.save_interim, is_interim=requests.save_interim)


def early_stop(config: RunConfig, best: Best) -> Stop:
    has_run_out = best.evaluations_since >= (config.early_stopping_patience or math.inf)
    return Stop.EARLY_STOPPING if has_run_out else Stop.NONE


def _is_evaluation_due(timeline: Timeline, step: int, requests: Requests) -> bool:
    return requests.evaluate or timeline.evaluates(step)


def _must_hurry(timeline: Timeline, step: int, requests: Requests) -> bool:
    """Whether there may be only seconds left, so that an evaluation is left to the resumed run."""
    return requests.stop.leaves_unfinished and step < timeline.total_steps

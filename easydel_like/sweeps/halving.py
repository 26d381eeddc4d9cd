"""Successive halving: at a few points of the run, only the best trials go on."""

import math
from collections.abc import Sequence

from easydel_core.errors import UserError
from easydel_like.reporting.sweep_file import SweepRecord


def rungs(trials: int, factor: int | None) -> list[float]:
    """Returns the shares of the run after which the trials are compared.

    There are as many as leave at most `factor` trials to finish. Eight, by 2, give [1/4, 1/2].
    """
    if factor is None:
        return []
    if isinstance(factor, bool) or not isinstance(factor, int) or factor < 2:
        raise UserError(f"halving is {factor!r}. Give 2 to keep the better half, 3 for a third.")
    count = 1
    while (trials := survivors(trials, factor)) > factor:
        count += 1
    return [factor ** (rung - count) for rung in range(count)]


def survivors(trials: int, factor: int) -> int:
    return math.ceil(trials / factor)


def step_at(share: float, total_steps: int) -> int:
    return max(round(share * total_steps), 1)


def stop_the_worse(record: SweepRecord, rung: int) -> Sequence[str]:
    """Marks the trials that end at this rung, and returns their folders."""
    assert record.halving is not None
    compared = [trial for trial in record.trials if len(trial.rung_scores) > rung]
    compared.sort(key=lambda trial: record.rank_key(trial.rung_scores[rung]))
    entrants = len(record.trials)
    for _ in range(rung + 1):  # a trial that has diverged is among the worse already
        entrants = survivors(entrants, record.halving)
    stopped = [trial for trial in compared[entrants:] if trial.status == "started"]
    for trial in stopped:
        trial.status = "stopped"
    record.rungs_decided = rung + 1
    return [trial.folder for trial in stopped]

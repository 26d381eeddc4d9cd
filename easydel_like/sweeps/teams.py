"""Trials that train side by side, in the lanes of one step."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from easydel_core.errors import UserError
from easydel_like.batching.batch import Batch
from easydel_like.console import labelled
from easydel_like.errors import TrainingDiverged
from easydel_like.planning import lanes
from easydel_like.planning.advice import advising
from easydel_like.step.shared_step import Lane, SharedStep
from easydel_like.step.state import TrainState
from easydel_like.step.train_step import StepMetrics
from easydel_like.sweeps.alike import have_one_batch
from easydel_like.sweeps.preparing import Entrant
from easydel_like.training.loop import Updates
from easydel_like.training.result import TrainResult
from easydel_like.training.running import run_alone

Outcome = TrainResult | TrainingDiverged | UserError
Seating = list[list[str | None]]  # for each team, the folder of each lane's trial


class Member(NamedTuple):
    entrant: Entrant
    updates: Updates[TrainResult]


def seating_for(alike: Sequence[Entrant], trials_per_step: int | None) -> Seating:
    """Divides trials that have one program into teams."""
    step = alike[0].run.setup.step
    has_one_batch = have_one_batch([entrant.run.config for entrant in alike])
    found = lanes.shared_step_for(step, len(alike), has_one_batch, trials_per_step)
    width = found[0].lanes if found else 1
    folders: list[str | None] = [entrant.trial.folder for entrant in alike]
    folders += [None] * (-len(folders) % width)
    return [folders[first : first + width] for first in range(0, len(folders), width)]


def train_alone(member: Member, said: set[str]) -> Outcome:
    with labelled(member.entrant.trial.folder, said):
        try:
            return run_alone(member.entrant.run, member.updates)
        except (TrainingDiverged, UserError) as error:
            return error.with_traceback(None)  # its frames would hold the devices' memory


def train_together(
    step: SharedStep,
    members: Mapping[int, Member],
    said: set[str],
    on_end: Callable[[Entrant, Outcome], None],
) -> None:
    """Trains the members, each in the lane of its number, until every one has ended.

    After a kill they may be at different steps, so those that are behind go first. A trial's
    numbers depend on its lane alone, and not on what the others hold.
    """
    batches: dict[int, Batch] = {}

    def advance(lane: int, resume: Callable[[], Batch]) -> None:
        entrant = members[lane].entrant
        batches.pop(lane, None)
        try:
            with labelled(entrant.trial.folder, said):
                batches[lane] = resume()
        except StopIteration as end:
            on_end(entrant, end.value)
        except (TrainingDiverged, UserError) as error:
            on_end(entrant, error.with_traceback(None))

    with contextlib.ExitStack() as stack, advising(step.step.job):
        for lane, member in members.items():
            stack.enter_context(contextlib.closing(member.updates))
            advance(lane, partial(next, member.updates))
        while batches:
            runs = {lane: members[lane].entrant.run for lane in sorted(batches)}
            earliest = min(run.progress.step for run in runs.values())
            due = [lane for lane, run in runs.items() if run.progress.step == earliest]
            seated = [lane if lane in due else due[0] for lane in range(step.lanes)]
            results = _update(
                step, [members[lane].entrant for lane in seated], [batches[lane] for lane in seated]
            )
            for lane in due:
                state, metrics = results[lane]
                runs[lane].learner.set_state(state)
                advance(lane, partial(members[lane].updates.send, metrics))


def _update(
    step: SharedStep, entrants: Sequence[Entrant], batches: Sequence[Batch]
) -> list[tuple[TrainState, StepMetrics]]:
    each = []
    for _, run in entrants:
        assert run.learner.state is not None
        each.append(Lane.of(run.setup.step, run.learner.state, run.learner.weights.frozen))
    learner = entrants[0].run.learner
    return step(each, learner.weights.frozen, learner.others.weights, batches)

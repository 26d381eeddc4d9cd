"""Tokenises a large source on all of a host's cores, and once for a whole pod.

Every host reads every row, which is quick, and tokenises only its own tasks. The outcomes come back
in the rows' order, so the tokens depend on neither the cores nor the hosts.
"""

import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from easydel_like.data.reading.row import Row
from easydel_like.data.tokenizing import CHUNK_CHARACTERS, CHUNK_ROWS, Outcome, Tokenizing
from easydel_like.data.workers import Recipe, Workers

MOST_WORKERS = 32  # the one process that reads and stores the rows keeps up with no more
BYTES_FOR_A_WORKER = 2**31  # of the host's memory, which leaves most of it to the run
SECONDS_BEFORE_WORKERS = 10  # which take about as long to start

Submit = Callable[[list[Row]], Future[Outcome]]
# Is given what does a task, the tasks, and how many can be done at once. It yields their outcomes.
Schedule = Callable[[Submit, Iterator[list[Row]], int], Iterator[Outcome]]


def spread(
    recipe: Recipe, schedule: Schedule, first: Row, rows: Iterator[Row]
) -> Iterator[Outcome]:
    """Yields what the rows come to, in their order."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    count = min(_cores(), MOST_WORKERS, memory // BYTES_FOR_A_WORKER or 1)
    with contextlib.closing(_Host(recipe, first, count)) as host:
        yield from schedule(host.submit, _tasks(rows), count)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _tasks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    task = []
    characters = 0
    for row in rows:
        task.append(row)
        characters += sum(len(x) for x in row.fields.values() if isinstance(x, str | list))
        if len(task) >= CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
            yield task
            task = []
            characters = 0
    if task:
        yield task


class _Host:
    """Does tasks in this process at first, and then in workers."""

    def __init__(self, recipe: Recipe, first: Row, count: int) -> None:
        self._recipe = recipe
        self._first = first
        self._here: Tokenizing | None = None
        has_workers = count > 1 and recipe.can_be_sent
        self._workers = Workers(recipe, first, count) if has_workers else None
        self._deadline = time.monotonic() + SECONDS_BEFORE_WORKERS

    def submit(self, task: list[Row]) -> Future[Outcome]:
        if self._workers and time.monotonic() > self._deadline:
            return self._workers.submit(task)
        self._here = self._here or self._recipe.tokenizing_after(copy.deepcopy(self._first))
        done: Future[Outcome] = Future()
        done.set_result(self._here.outcome_of(task))
        return done

    def close(self) -> None:
        if self._workers:
            self._workers.close()


def on_one_host(submit: Submit, tasks: Iterator[list[Row]], count: int) -> Iterator[Outcome]:
    """Does every task here, and keeps each worker one task ahead."""
    pending: list[Future[Outcome]] = []
    for task in tasks:
        pending.append(submit(task))
        while pending and (pending[0].done() or len(pending) > 2 * count):
            yield pending.pop(0).result()
    yield from (each.result() for each in pending)

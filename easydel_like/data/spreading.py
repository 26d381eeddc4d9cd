"""Tokenises a large source on all of a host's cores, and once for a whole pod.

Every host reads every row, which is quick, and tokenises only its own tasks. The outcomes come back
in the rows' order, so the tokens depend on neither the cores nor the hosts.
"""

import contextlib
import copy
import io
import itertools
import os
import pickle
import time
from collections.abc import Iterator
from concurrent.futures import Future

import jax
import numpy as np

from easydel_like.data.reading.row import Row
from easydel_like.data.tokenizing import CHUNK_CHARACTERS, CHUNK_ROWS, Outcome, Tokenizing
from easydel_like.data.workers import Recipe, Workers
from easydel_like.runtime.hosts import from_all_hosts, gather_bytes, together

MOST_WORKERS = 32  # the one process that reads and stores the rows keeps up with no more
SECONDS_BEFORE_WORKERS = 10  # which take about as long to start


def spread(
    recipe: Recipe, first: Row, rows: Iterator[Row], *, is_on_all_hosts: bool
) -> Iterator[Outcome]:
    """Yields what the rows come to. With `is_on_all_hosts`, all hosts call it with the same."""
    tasks = _tasks(rows)
    count = min(_cores(), MOST_WORKERS)
    with contextlib.closing(_Host(recipe, first, count)) as host:
        if not is_on_all_hosts:
            yield from _on_one_host(host, tasks, count)
            return
        together(lambda: None)
        yield from _on_all_hosts(host, tasks, min(from_all_hosts(count)))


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


def _on_one_host(host: _Host, tasks: Iterator[list[Row]], count: int) -> Iterator[Outcome]:
    pending: list[Future[Outcome]] = []
    for task in tasks:
        pending.append(host.submit(task))
        while pending and (pending[0].done() or len(pending) > 2 * count):
            yield pending.pop(0).result()
    yield from (each.result() for each in pending)


def _on_all_hosts(host: _Host, tasks: Iterator[list[Row]], count: int) -> Iterator[Outcome]:
    """Each round, every host does `count` tasks, while it stores the round before."""

    def start_round() -> tuple[int, list[Future[Outcome]]]:
        own = []
        total = 0
        for task in itertools.islice(tasks, count * jax.process_count()):
            if total // count == jax.process_index():
                own.append(host.submit(task))
            total += 1
        return total, own

    def sent(own: list[Future[Outcome]]) -> bytes:
        return b"".join(pickle.dumps(each.result()) for each in own)

    total, own = together(start_round)
    while total:
        following = together(start_round)
        received = io.BytesIO(gather_bytes(np.frombuffer(together(sent, own), np.uint8)).data)
        for _ in range(total):
            yield pickle.load(received)
        total, own = following

"""Long work on a thread of its own, and waiting for it on a pod."""

import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

import jax

from easydel_like.runtime.hosts import from_all_hosts, together

Result = TypeVar("Result")
SECONDS_BETWEEN_REPORTS = 2


def in_background(action: Callable[[], Result]) -> Future[Result]:
    """Starts an action that has no collectives. Unlike a pool's, it does not hold up an exit."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run, daemon=True).start()
    return outcome


def when_all_are_done(outcome: Future[Result]) -> Result:
    """Returns this host's result, or raises any host's failure. All hosts call it together.

    The hosts keep telling each other whether they are done, since a long collective times out.
    """
    while jax.process_count() > 1:
        concurrent.futures.wait([outcome], SECONDS_BETWEEN_REPORTS)
        if all(from_all_hosts(outcome.done())):
            break
    return together(outcome.result)


def on_first_host(action: Callable[[], Result]) -> Result | None:
    """Runs a long action on the first host, and returns its result there. All hosts call it."""
    if jax.process_count() == 1:
        return action()
    return when_all_are_done(in_background(action if jax.process_index() == 0 else lambda: None))

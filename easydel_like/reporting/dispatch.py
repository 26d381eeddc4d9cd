"""Calls callbacks so that none of them can end a run."""

import contextlib
import copy
from collections.abc import Iterable

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.reporting.callback import Callback, Record, Run

EVENTS = [
    name for name, member in vars(Callback).items() if name.startswith("on_") and callable(member)
]


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """Returns the callbacks as a list. Refuses what would never be called, such as a function."""
    listed = list(callbacks)
    for callback in listed:
        if isinstance(callback, type) or not any(hasattr(callback, event) for event in EVENTS):
            raise UserError(
                f"{callback!r} is no callback. "
                "Give an instance of a subclass of easydel_like.Callback."
            )
    return listed


class Callbacks:
    """Sends a run's events to this host's callbacks, and drops any that raises."""

    def __init__(self, callbacks: Iterable[Callback], run: Run) -> None:
        self._run = run
        self._active = [
            callback
            for callback in callbacks
            if run.is_main_host or getattr(callback, "on_every_host", False)
        ]

    def __call__(self, event: str, *arguments: Record | str) -> None:
        for callback in list(self._active):
            try:
                self._call(callback, event, *arguments)
            except Exception as error:
                self._active = [other for other in self._active if other is not callback]
                method = f"{type(callback).__name__}.{event}"
                # As text: a log handler may keep its arguments, and an error the run's frames.
                log.warning("%s failed, and the run goes on without it: %s", method, repr(error))
                if event != "on_end":
                    with contextlib.suppress(Exception):
                        self._call(callback, "on_end")

    def _call(self, callback: Callback, event: str, *arguments: Record | str) -> None:
        if hasattr(callback, event):
            getattr(callback, event)(self._run, *map(copy.copy, arguments))

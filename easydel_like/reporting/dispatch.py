"""Calls callbacks so that none of them can end a run."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.reporting.callback import Callback, Run

EVENTS = [name for name, member in vars(Callback).items() if name.startswith("on_") and callable(member)]


def checked_callbacks(callbacks: Iterable[Callback]) -> list[Callback]:
    """Refuses what would never be called, such as a plain function."""
    listed = list(callbacks)
    for each in listed:
        if isinstance(each, type) or not any(hasattr(each, event) for event in EVENTS):
            raise UserError(f"{each!r} is no callback. Give an instance of a subclass of easydel_like.Callback.")
    return listed


class Callbacks:
    def __init__(self, callbacks: Iterable[Callback], run: Run) -> None:
        self._run = run
        self._active = [each for each in callbacks if run.is_main_host or getattr(each, "on_every_host", False)]

    def __call__(self, event: str, *arguments: Any) -> None:
        for callback in list(self._active):
            try:
                self._call(callback, event, *arguments)
            except Exception as error:
                self._active = [each for each in self._active if each is not callback]
                # The text, since a log handler may keep its arguments, and an error keeps the frames of the run.
                name, reason = type(callback).__name__, repr(error)
                log.warning("%s.%s failed, and the run goes on without it: %s", name, event, reason)
                if event != "on_end":
                    with contextlib.suppress(Exception):
                        self._call(callback, "on_end")

    def _call(self, callback: Callback, event: str, *arguments: Any) -> None:
        if hasattr(callback, event):
            getattr(callback, event)(self._run, *map(copy.copy, arguments))

"""Calls callbacks so that none of them can end a run."""

from collections.abc import Iterable
from typing import Any

from easydel_like.console import log
from easydel_like.reporting.callback import Callback, Run


class Callbacks:
    def __init__(self, callbacks: Iterable[Callback], run: Run) -> None:
        self._run = run
        self._active = [each for each in callbacks if run.is_main_host or getattr(each, "on_every_host", False)]

    def __call__(self, event: str, *arguments: Any) -> None:
        for callback in list(self._active):
            try:
                if hasattr(callback, event):
                    getattr(callback, event)(self._run, *arguments)
            except Exception as error:
                self._active.remove(callback)
                log.warning("%s.%s failed, and the run goes on without it: %r", type(callback).__name__, event, error)

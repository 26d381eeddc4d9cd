"""SIGTERM, Ctrl-C and the time limit, as requests that a run answers at the end of an update."""

import enum
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Self

Handler = Callable[[int, FrameType | None], object] | int | None


class Stop(enum.IntEnum):
    """Why a run ends early. Where hosts differ, the largest wins."""

    NONE = 0
    CALLBACK = 1
    EARLY_STOPPING = 2
    TIME_LIMIT = 3
    SIGINT = 4
    SIGTERM = 5

    @property
    def leaves_unfinished(self) -> bool:
        """Whether the run is to be resumed later, and so leaves a checkpoint but no export."""
        return self >= Stop.TIME_LIMIT


class Interruption:
    """While entered, holds back the first signal. A second Ctrl-C interrupts at once."""

    def __init__(self, time_limit: float | None) -> None:
        self._deadline = time.monotonic() + (time_limit or float("inf"))
        self._signalled = Stop.NONE
        self._earlier_handlers: dict[signal.Signals, Handler] = {}

    @property
    def reason(self) -> Stop:
        """Why the run should stop now, or `Stop.NONE`."""
        if self._signalled:
            return self._signalled
        return Stop.TIME_LIMIT if time.monotonic() > self._deadline else Stop.NONE

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            for number in (signal.SIGINT, signal.SIGTERM):
                self._earlier_handlers[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and self._signalled == Stop.SIGINT:
            raise KeyboardInterrupt
        self._signalled = Stop[signal.Signals(number).name]

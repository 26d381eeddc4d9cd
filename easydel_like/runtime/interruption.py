"""Signals and the time limit, as requests that a run answers at a point where it can save.

A signal is answered between updates, and wherever long work calls `heed_signals`. A user's code
cannot call that, so `abandonable` runs it.
"""

import contextlib
import enum
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Self, TypeVar

from jax.sharding import Mesh

from easydel_like.runtime.hosts import Votes, from_all_hosts

Handler = Callable[[int, FrameType | None], object] | int | None
Result = TypeVar("Result")
SECONDS_BETWEEN_LOOKS = 1.0  # at the hosts' signals, while a user's code runs


class Stop(enum.IntEnum):
    """Why a run ends early. Where hosts differ, the largest wins."""

    NONE = 0
    CALLBACK = 1
    EARLY_STOPPING = 2
    PAUSED = 3  # by a sweep, to compare its trials
    TIME_LIMIT = 4
    SIGINT = 5
    SIGHUP = 6
    SIGTERM = 7

    @property
    def leaves_unfinished(self) -> bool:
        """Whether the run is to be resumed later, and so leaves a checkpoint but no export."""
        return self >= Stop.PAUSED

    @property
    def is_signal(self) -> bool:
        return self >= Stop.SIGINT


class Abandoned(BaseException):
    """Raised on all hosts in work that a signal cuts short. `except Exception` lets it through."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Interruption:
    """While entered, holds signals back. A second Ctrl-C interrupts at once.

    Runs that go side by side enter the same one, and may leave it in any order.
    """

    def __init__(self, time_limit: float | None, mesh: Mesh) -> None:
        self._deadline = time.monotonic() + (time_limit or float("inf"))
        self._votes = Votes(mesh)
        self._signalled = Stop.NONE
        self._agreed = Stop.NONE  # the signal that all hosts know of
        self._is_in_users_code = False
        self._entries = 0
        self._earlier_handlers: dict[signal.Signals, Handler] = {}

    @property
    def reason(self) -> Stop:
        """Why the run should stop now, or `Stop.NONE`."""
        if self._signalled:
            return self._signalled
        return Stop.TIME_LIMIT if time.monotonic() > self._deadline else Stop.NONE

    def __enter__(self) -> Self:
        self._entries += 1
        is_main_thread = threading.current_thread() is threading.main_thread()
        if self._entries == 1 and is_main_thread:  # no other may handle signals
            numbers = [signal.SIGINT, signal.SIGTERM]
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, the run goes on
                numbers.append(signal.SIGHUP)
            self._earlier_handlers = {each: signal.signal(each, self._note) for each in numbers}
            _entered.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._entries -= 1
        if self._entries:
            return
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self in _entered:
            _entered.remove(self)

    def heed(self) -> None:
        (stop,) = self._votes([int(self._signalled)])
        if stop:
            raise Abandoned(Stop(stop))

    def run_abandonable(self, action: Callable[[], Result]) -> Result:
        """Runs the action on the main thread, where it may use alarms, while another watches."""
        has_ended = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(has_ended,), daemon=True)
        watcher.start()
        try:
            with self._in_users_code():
                return action()
        finally:
            has_ended.set()
            watcher.join()
            if self._agreed:
                raise Abandoned(self._agreed)

    @contextlib.contextmanager
    def _in_users_code(self) -> Iterator[None]:
        try:
            self._is_in_users_code = True
            yield
        finally:
            self._is_in_users_code = False

    def _watch(self, has_ended: threading.Event) -> None:
        """Waits until every host's action has ended, or any host has had a signal."""
        while not self._agreed:
            own = [has_ended.wait(SECONDS_BETWEEN_LOOKS), int(self._signalled)]
            ended, signalled = zip(*from_all_hosts(own), strict=True)
            if all(ended):
                return
            self._agreed = Stop(max(signalled))
        # Again and again, since the action may catch what is raised in it.
        while not has_ended.wait(SECONDS_BETWEEN_LOOKS):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self._agreed and self._is_in_users_code:
            raise Abandoned(self._agreed)
        if number == signal.SIGINT and self._signalled == Stop.SIGINT:
            raise KeyboardInterrupt
        self._signalled = max(self._signalled, Stop[signal.Signals(number).name])


_entered: list[Interruption] = []  # signals belong to the process, and so does this


def _current() -> Interruption | None:
    is_main_thread = threading.current_thread() is threading.main_thread()
    return _entered[-1] if _entered and is_main_thread else None


def heed_signals() -> None:
    """Raises `Abandoned` if a run is under way and any host has had a signal.

    Every host must call this together.
    """
    if interruption := _current():
        interruption.heed()


def abandonable(action: Callable[[], Result]) -> Result:
    """Runs a user's code, which may hang. In a run, a signal to any host raises `Abandoned` in it.

    Every host must call this together, and the action must have no collectives.
    """
    interruption = _current()
    return interruption.run_abandonable(action) if interruption else action()

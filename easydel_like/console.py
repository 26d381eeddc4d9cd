"""Messages and progress, on standard error, for a terminal, a notebook or a log file."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

SECONDS_BETWEEN_LOGGED_BARS = 20

log = logging.getLogger("easydel_like")


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=sys.stdout if in_notebook() else sys.stderr)


class _LinePerUpdate:
    """Turns a bar's redraws into whole lines, since a log file has no cursor."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        sys.stderr.flush()


log.addHandler(_AboveBars())
log.setLevel(logging.INFO)
log.propagate = False


def in_notebook() -> bool:
    return "ipykernel" in sys.modules


def progress(description: str, total: int | None = None, unit: str = "it", initial: int = 0) -> tqdm:
    """A bar to use as a context manager. It is silent wherever `log` hides ordinary messages."""
    options: dict[str, Any] = {"dynamic_ncols": True}
    if not in_notebook() and not sys.stderr.isatty():
        interval = SECONDS_BETWEEN_LOGGED_BARS
        options = {"file": _LinePerUpdate(), "mininterval": interval, "maxinterval": 3 * interval, "position": 0}
    quiet = not log.isEnabledFor(logging.INFO)
    return tqdm(desc=description, total=total, unit=unit, initial=initial, disable=quiet, **options)


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    """Announces work whose length is unknown, and then how long it took."""
    log.info("%s...", description)
    started = time.monotonic()
    yield
    log.info("%s took %.1f s", description, time.monotonic() - started)

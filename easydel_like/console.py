"""Messages and progress, for a terminal, a notebook or a log file."""

import contextlib
import io
import logging
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from tqdm import tqdm

SECONDS_BETWEEN_LOGGED_LINES = 20
SECONDS_WORTH_LOGGING = 2
SMALL_DOWNLOAD_BYTES = 10**7

log = logging.getLogger("easydel_like")


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def _stream() -> TextIO:
    """A notebook paints standard error red."""
    return sys.stdout if in_notebook() else sys.stderr


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=_stream())


log.addHandler(_AboveBars())
# This module is imported lazily, maybe after the user has chosen a level.
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
log.propagate = False
# Hugging Face's libraries ask tqdm for widgets on import, which warns in a notebook that has none.
warnings.filterwarnings("ignore", "IProgress not found")


class Bar(tqdm):
    """Redrawn in place on a screen. In a log file, which has no cursor, a whole line from time to time.

    It is text in a notebook too: that needs no extension, and is still there when the notebook is saved.
    """

    def __init__(self, *, disable: bool = False, **options: Any) -> None:
        self._is_logged = not in_notebook() and not sys.stderr.isatty()
        self._logged_at, self._logged_count = 0.0, options.get("initial", 0)
        if self._is_logged:
            options |= {"file": io.StringIO(), "ncols": 0, "position": 0}
        elif in_notebook():  # it cannot move up a line, so an inner bar borrows the outer one's
            options |= {"file": _stream(), "ncols": 110, "position": 0, "mininterval": 0.5}
        else:
            options |= {"dynamic_ncols": True}
        super().__init__(disable=disable or not log.isEnabledFor(logging.INFO), miniters=1, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if not self._is_logged:
            return super().display(msg, pos)
        elapsed, is_closing = self.format_dict["elapsed"], self.disable
        due = SECONDS_WORTH_LOGGING if is_closing else self._logged_at + SECONDS_BETWEEN_LOGGED_LINES
        if msg is None and elapsed >= due and self.n != self._logged_count:
            self._logged_at, self._logged_count = elapsed, self.n
            print(self, file=sys.stderr, flush=True)
        return True


class DownloadBar(Bar):
    """For huggingface_hub's `tqdm_class`: one bar for each large file."""

    def __init__(self, *, desc: str = "", total: int | None = None, initial: int = 0, **_: Any) -> None:
        is_small = (total or 0) < SMALL_DOWNLOAD_BYTES
        name = desc.rpartition("/")[2].partition(":")[0]  # of "(…)/main/model.safetensors: reconstructing"
        super().__init__(
            desc=f"Downloading {name}", total=total, initial=initial, unit="B", unit_scale=True, disable=is_small
        )

    def update_transfer(self, *_: Any, **__: Any) -> None:
        """Without these two, the hub opens a second bar for bytes on the network."""

    set_transfer_postfix_str = update_transfer


def progress(description: str, total: int | None = None, unit: str = "it", initial: int = 0) -> Bar:
    """A bar to use as a context manager. It is silent wherever `log` hides ordinary messages."""
    return Bar(desc=description, total=total, unit=unit, initial=initial)


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    """Announces work whose length is unknown, and then how long it took."""
    log.info("%s...", description)
    started = time.monotonic()
    yield
    log.info("%s took %.1f s", description, time.monotonic() - started)

"""Messages and progress, for a terminal, a notebook or a log file."""

import contextlib
import importlib
import io
import itertools
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO, cast

from tqdm import tqdm

SECONDS_BETWEEN_LOGGED_LINES = 20
SECONDS_BETWEEN_SIGNS_OF_LIFE = 30
SECONDS_WORTH_LOGGING = 2
SMALL_DOWNLOAD_BYTES = 10**7

log = logging.getLogger("easydel_like")


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel."""
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def _stream() -> TextIO:
    """Returns where messages go. A notebook paints standard error red."""
    return sys.stdout if in_notebook() else sys.stderr


class _Unbreakable:
    """A standard stream that discards its text once the reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._discarding_on_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._discarding_on_failure():
            self._stream.flush()

    @contextlib.contextmanager
    def _discarding_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def outliving_terminal() -> Iterator[None]:
    """While entered, printing to a closed terminal or pipe is no error, whoever prints."""
    out, err = (cast(TextIO, _Unbreakable(stream)) for stream in (sys.stdout, sys.stderr))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()  # or Python's own last flush would fail, and change the exit status


class _AboveBars(logging.Handler):
    """Prints a message without breaking the progress bars below it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), file=_stream())


log.addHandler(_AboveBars())
# This module is imported lazily, maybe after the user has chosen a level.
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)
log.propagate = False

# Hugging Face's libraries import tqdm.auto, whose first import warns in a notebook that has no
# widgets. Importing it here spares the user that, and leaves the warning filters as they were.
if in_notebook():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "IProgress not found")
        importlib.import_module("tqdm.auto")


class Bar(tqdm):
    """A progress bar. A screen redraws it in place, and a log file gets a line now and then.

    It is text in a notebook too: that needs no extension, and is kept when the notebook is saved.
    """

    def __init__(self, *, disable: bool = False, **options: Any) -> None:
        self._is_logged = not in_notebook() and not sys.stderr.isatty()
        self._logged_at = 0.0
        self._logged_count = options.get("initial", 0)
        if self._is_logged:
            options |= {"file": io.StringIO(), "ncols": 0, "position": 0}
        elif in_notebook():  # it cannot move up a line, so an inner bar borrows the outer one's
            options |= {"file": _stream(), "ncols": 110, "position": 0, "mininterval": 0.5}
        else:
            options |= {"dynamic_ncols": True}
        is_hidden = disable or not log.isEnabledFor(logging.INFO)
        super().__init__(disable=is_hidden, miniters=1, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool | None:
        """Draws the bar, or writes a log file's line if one is due."""
        if not self._is_logged:
            return super().display(msg, pos)
        elapsed = self.format_dict["elapsed"]
        if self.disable:  # tqdm sets this just before it draws a closing bar
            due = float(SECONDS_WORTH_LOGGING)
        else:
            due = self._logged_at + SECONDS_BETWEEN_LOGGED_LINES
        if msg is None and elapsed >= due and self.n != self._logged_count:
            self._logged_at = elapsed
            self._logged_count = self.n
            print(self, file=sys.stderr, flush=True)
        return True


class DownloadBar(Bar):
    """The bar of a large file's download, for huggingface_hub's `tqdm_class`."""

    def __init__(
        self, *, desc: str = "", total: int | None = None, initial: int = 0, **_: object
    ) -> None:
        is_small = (total or 0) < SMALL_DOWNLOAD_BYTES
        # `desc` is like "(…)/main/model.safetensors: reconstructing".
        name = desc.rpartition("/")[2].partition(":")[0]
        super().__init__(
            desc=f"Downloading {name}",
            total=total,
            initial=initial,
            unit="B",
            unit_scale=True,
            disable=is_small,
        )

    def update_transfer(self, *_: object, **__: object) -> None:
        """Does nothing. Without these two, the hub opens a second bar for bytes on the network."""

    set_transfer_postfix_str = update_transfer


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hides the messages of work that is done a second time."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@contextlib.contextmanager
def labelled(label: str, said: set[str] | None = None) -> Iterator[None]:
    """Starts each message with the name of one of several runs, and hides those already `said`."""

    def with_label(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if said is not None:
            if message in said:
                return False
            said.add(message)
        separator = "\n" if "\n" in message else " "
        record.msg, record.args = f"[{label}]{separator}{message}", ()
        return True

    log.addFilter(with_label)
    try:
        yield
    finally:
        log.removeFilter(with_label)


def as_table(rows: Sequence[Sequence[str]]) -> str:
    """Returns rows of cells as lines, with the columns aligned. A row may be short."""
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def progress(description: str, total: int | None = None, unit: str = "it", initial: int = 0) -> Bar:
    """Returns a bar to use in a `with`. It is silent wherever `log` hides ordinary messages."""
    return Bar(desc=description, total=total, unit=unit, initial=initial)


@contextlib.contextmanager
def stage(description: str) -> Iterator[None]:
    """Announces work whose length is unknown, shows that it goes on, and says how long it took."""
    log.info("%s...", description)
    started = time.monotonic()
    finished = threading.Event()

    def keep_telling() -> None:
        while not finished.wait(SECONDS_BETWEEN_SIGNS_OF_LIFE):
            log.info("%s: still at it after %.0f s", description, time.monotonic() - started)

    teller = threading.Thread(target=keep_telling, daemon=True)
    teller.start()
    try:
        yield
    finally:
        finished.set()
        teller.join()
    log.info("%s took %.1f s", description, time.monotonic() - started)


def note_no_effect(names: Iterable[str]) -> None:
    """Tells the user which settings change nothing here, if there are any."""
    if distinct := list(dict.fromkeys(names)):
        log.info("No effect here: %s.", ", ".join(distinct))

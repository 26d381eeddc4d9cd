"""`metrics.jsonl`: a line of JSON for each logged step and each evaluation."""

import contextlib
import json
import math
import os
import tempfile
import time
from collections.abc import Iterable, Iterator

from etils import epath

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.io.paths import is_remote
from easydel_like.reporting.callback import Record

METRICS = "metrics.jsonl"
SECONDS_BETWEEN_UPLOADS = 60


def _line(record: Record) -> str:
    """Returns a record as a line of JSON, which has no NaN or infinity: those become null."""
    not_finite = [
        key
        for key, value in record.items()
        if isinstance(value, float) and not math.isfinite(value)
    ]
    return json.dumps(record | dict.fromkeys(not_finite)) + "\n"


def read_metrics(output_dir: str | os.PathLike[str]) -> list[Record]:
    """Returns the lines of a run's `metrics.jsonl`, or none if there is no such file."""
    return list(stream_metrics(output_dir))


def stream_metrics(output_dir: str | os.PathLike[str]) -> Iterator[Record]:
    """Yields the lines of a run's `metrics.jsonl`, but for a last one that a kill cut short."""
    path = epath.Path(output_dir) / METRICS
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                record = json.loads(line)
            except ValueError:
                if line.strip() and line.endswith(b"\n"):
                    raise UserError(
                        f"{path}, line {number}, is not valid JSON. Remove that line."
                    ) from None
                continue
            if not isinstance(record, dict) or not isinstance(record.get("step"), int):
                raise UserError(f"{path}, line {number}, has no `step`. Remove that line.")
            yield record


class MetricsFile:
    """Writes `metrics.jsonl`, starting it again with the `earlier` records.

    An object in a bucket cannot grow, so there the lines gather in a temporary file, which is
    uploaded whole from time to time.
    """

    def __init__(self, output_dir: epath.Path, earlier: Iterable[Record]) -> None:
        self._path = output_dir / METRICS
        self._is_remote = is_remote(self._path)
        self._uploaded_at = time.monotonic()
        self._is_behind = False
        if self._is_remote:
            self._scratch = tempfile.TemporaryDirectory()
            self._local = epath.Path(self._scratch.name, METRICS)
        else:
            self._local = self._path
        unfinished = self._local.parent / f".{METRICS}.unfinished"
        with self._explaining():
            with open(unfinished, "w", encoding="utf-8") as file:
                file.writelines(map(_line, earlier))
            unfinished.replace(self._local)
        self.flush()

    def append(self, record: Record) -> None:
        with self._explaining(), open(self._local, "a", encoding="utf-8") as file:
            file.write(_line(record))
        if time.monotonic() - self._uploaded_at > SECONDS_BETWEEN_UPLOADS:
            self.flush()

    def flush(self) -> None:
        """Uploads the file to its bucket. A failure is a warning: the next upload makes it good."""
        if not self._is_remote:
            return
        try:
            self._path.write_bytes(self._local.read_bytes())
        except Exception as error:  # a bucket's client raises its own kinds
            if not self._is_behind:
                log.warning(
                    "%s could not be uploaded (%s). The run goes on, and tries again.",
                    self._path,
                    str(error),
                )
            self._is_behind = True
        else:
            self._is_behind = False
        self._uploaded_at = time.monotonic()

    def close(self) -> None:
        self.flush()
        if self._is_behind:
            log.warning("%s lacks the run's last lines: its last upload failed.", self._path)
        if self._is_remote:
            self._scratch.cleanup()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"{self._local} could not be written ({error}). Checkpoints are intact."
            raise OSError(message) from None

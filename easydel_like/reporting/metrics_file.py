"""`metrics.jsonl`: a line of JSON for each logged step and each evaluation."""

import contextlib
import json
import math
import os
import time
from collections.abc import Iterator

from etils import epath

from easydel_core.errors import UserError
from easydel_like.reporting.callback import Record

METRICS = "metrics.jsonl"
SECONDS_BETWEEN_UPLOADS = 60


def _line(record: Record) -> str:
    """JSON has no NaN or infinity, so they are written as null."""
    finite = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in record.items()}
    return json.dumps(finite) + "\n"


def read_metrics(output_dir: str | os.PathLike[str]) -> list[Record]:
    return list(stream_metrics(output_dir))


def stream_metrics(output_dir: str | os.PathLike[str]) -> Iterator[Record]:
    """A last line that a kill cut short is left out."""
    path = epath.Path(output_dir) / METRICS
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                record = json.loads(line)
            except ValueError:
                if line.strip() and line[-1:] == b"\n":
                    raise UserError(f"{path}, line {number}, is not valid JSON. Remove that line.") from None
                continue
            if not isinstance(record, dict) or not isinstance(record.get("step"), int):
                raise UserError(f"{path}, line {number}, has no `step`. Remove that line.")
            yield record


class MetricsFile:
    def __init__(self, output_dir: epath.Path, earlier: list[Record]) -> None:
        """Starts the file again with the `earlier` records."""
        self._path, self._uploaded = output_dir / METRICS, time.monotonic()
        self._is_remote = "://" in os.fspath(self._path)
        self._lines = list(map(_line, earlier))
        if self._is_remote:
            self.flush()
            return
        unfinished = output_dir / f".{METRICS}.unfinished"
        with self._explaining():
            unfinished.write_text("".join(self._lines))
            unfinished.replace(self._path)

    def append(self, record: Record) -> None:
        if self._is_remote:  # an object cannot grow, so it is uploaded whole from time to time
            self._lines.append(_line(record))
            if time.monotonic() - self._uploaded > SECONDS_BETWEEN_UPLOADS:
                self.flush()
        else:
            with self._explaining(), open(self._path, "a", encoding="utf-8") as file:
                file.write(_line(record))

    def flush(self) -> None:
        if self._is_remote:
            with self._explaining():
                self._path.write_text("".join(self._lines))
            self._uploaded = time.monotonic()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"{self._path} could not be written ({error}). Checkpoints are intact.") from None

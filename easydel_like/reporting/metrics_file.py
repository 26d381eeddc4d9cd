"""`metrics.jsonl`: a line of JSON for each logged step and each evaluation."""

import json
import math
import os
import time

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
    """A last line that a kill cut short is left out."""
    path = epath.Path(output_dir) / METRICS
    records, lines = [], path.read_bytes().splitlines(keepends=True) if path.exists() else []
    for number, line in enumerate(lines, start=1):
        try:
            records += [json.loads(line)] if line.strip() else []
        except ValueError:
            if line.endswith(b"\n"):
                raise UserError(f"{path}, line {number}, is not valid JSON. Remove that line.") from None
    return records


class MetricsFile:
    def __init__(self, output_dir: epath.Path, earlier: list[Record]) -> None:
        """Starts the file again with the `earlier` records."""
        self._path, self._uploaded = output_dir / METRICS, time.monotonic()
        self._is_remote = "://" in os.fspath(self._path)
        self._lines = list(map(_line, earlier))
        unfinished = output_dir / f".{METRICS}.unfinished"
        unfinished.write_text("".join(self._lines))
        unfinished.replace(self._path)

    def append(self, record: Record) -> None:
        if self._is_remote:  # an object cannot grow, so it is uploaded whole from time to time
            self._lines.append(_line(record))
            if time.monotonic() - self._uploaded > SECONDS_BETWEEN_UPLOADS:
                self.flush()
        else:
            with open(self._path, "a", encoding="utf-8") as file:
                file.write(_line(record))

    def flush(self) -> None:
        if self._is_remote:
            self._path.write_text("".join(self._lines))
            self._uploaded = time.monotonic()

"""The rows behind an entry's prompts, as lines of JSON that are read when a round needs them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from easydel_like.data.example import PromptRow
from easydel_like.data.reading.row import Fields


def as_line(row: PromptRow) -> bytes | None:
    """Returns a row as a line of JSON, or None if that would change it, as it would a date."""
    try:
        line = json.dumps(row)
    except (TypeError, ValueError):
        return None
    return f"{line}\n".encode() if json.loads(line) == list(row) else None


class StoredRows(Sequence[PromptRow]):
    """The rows of a file. Those that JSON cannot hold have an empty line, and stay `in_memory`."""

    def __init__(self, path: Path, in_memory: Mapping[int, PromptRow]) -> None:
        self._bytes = np.memmap(path, np.uint8, "r")
        self._in_memory = in_memory
        with path.open("rb") as lines:
            self._ends = np.cumsum(np.fromiter(map(len, lines), np.int64))

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: Any) -> Any:
        if index in self._in_memory:
            return self._in_memory[index]
        line = self._bytes[self._ends[index - 1] if index else 0 : self._ends[index]]
        row = PromptRow(*json.loads(line.tobytes()))
        return row._replace(columns=Fields(row.columns))

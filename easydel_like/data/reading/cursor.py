"""A place in a stream's rows, which a checkpoint can hold."""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.data.reading.row import Row, from_arrow
from easydel_like.data.reading.sources import Source


class Place(NamedTuple):
    """How far a pass over a source has come."""

    rows: int = 0
    has_ended: bool = False
    state: Any = None  # an `IterableDataset`'s own, with which it need not read the past again


class Cursor:
    """Reads a source from any place. Without a saved state, it skips the rows before that."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._rows: Iterator[Row] | None = None
        self._dataset: Any = None
        self._taken = 0
        self._is_used = False

    def take(self, count: int, start: Place) -> tuple[list[Row], Place]:
        """Returns up to `count` rows from a place, and the place after them."""
        if start.has_ended:
            return [], start
        rows, self._rows = self._rows, None  # an error leaves it at no known place
        skipped = start.rows - self._taken
        if rows is None or skipped < 0 or (skipped and self._dataset is not None):
            rows = self._opened(start)
            skipped = 0
        taken = list(itertools.islice(rows, skipped, skipped + count))
        self._rows = rows
        self._taken = start.rows + len(taken)
        has_ended = len(taken) < count
        return taken, Place(self._taken, has_ended, None if has_ended else self._state())

    def _opened(self, start: Place) -> Iterator[Row]:
        source = self.source
        if source.is_read_once and self._is_used:
            raise UserError(
                f"{source.name} is a generator, which has ended or passed row {start.rows + 1:,}, "
                "and cannot be read again. Give a function that makes it, or an IterableDataset."
            )
        self._is_used = True
        if source.dataset is None:
            return itertools.islice(source.rows(), start.rows, None)
        self._dataset = source.dataset.with_format(None)  # a copy, since a loaded state stays
        skipped = start.rows
        if start.state:
            self._dataset.load_state_dict(start.state)
            skipped = 0
        records = enumerate(itertools.islice(self._dataset, skipped, None), start.rows + 1)
        return (from_arrow(record, f"{source.name}, row {number}") for number, record in records)

    def _state(self) -> Any:
        if self._dataset is None:
            return None
        try:
            return json.loads(json.dumps(self._dataset.state_dict()))
        except (TypeError, ValueError):  # it holds something that a manifest cannot
            return None

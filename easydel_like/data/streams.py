"""Data that is read and tokenised while training goes on, a block of rows at a time.

A block follows from the rows alone, so the order depends on neither `max_steps` nor the hosts.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.data import store
from easydel_like.data.counts import HELD_OUT, Counts
from easydel_like.data.examples import Examples
from easydel_like.data.reading.cursor import Cursor, Place
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import Source
from easydel_like.data.selection import filtered, shares_of
from easydel_like.data.store import Report, Stored
from easydel_like.data.tokenizing import MOST_ROWS_DROPPED_ON_END, Tokenizing


class Start(NamedTuple):
    """Where a block starts."""

    number: int
    places: list[Place]  # in each entry
    read: int = 0  # rows, in all earlier blocks
    dropped: int = 0


class Block(NamedTuple):
    """Some rows of each entry, tokenised. They are shuffled and packed among themselves."""

    start: Start
    examples: Examples
    following: Start
    warnings: Mapping[tuple[int, str], str] = {}  # by entry and kind


class Stream:
    """The entries of `datasets`, each giving its share of every block.

    An entry with a weight starts again when it ends. Without weights the shares are equal, and the
    entries start again when all have ended.

    Args:
      config: The run.
      sources: Each entry's rows.
      passes: Each entry's tokenising, with a tokenizer that no other thread uses.
      vocab_size: The rows of the model's embedding.
      warnings_of: Is given an entry's name and report, and returns its warnings by kind.

    Attributes:
      first: The first block, once `begin` has been called.
    """

    first: Block

    def __init__(
        self,
        config: RunConfig,
        sources: Sequence[Source],
        passes: Sequence[Tokenizing],
        vocab_size: int,
        warnings_of: Callable[[str, Report], dict[str, str]],
    ) -> None:
        self._config = config
        self._cursors = [Cursor(source) for source in sources]
        self._passes = passes
        self._vocab_size = vocab_size
        self._warnings_of = warnings_of
        weights = shares_of(config.datasets)
        self._has_weights = weights is not None
        shares = weights or [1 / len(sources)] * len(sources)
        self._counts = [math.ceil(config.streaming_buffer_size * share) for share in shares]
        self._after_first: list[Place] = []
        self._evaluation: Examples | None = None

    def first_rows(self) -> tuple[list[Stored], bool]:
        """Tokenises each entry's first rows, and returns whether any entry has more."""
        taken = [cursor.take(count, Place()) for cursor, count in self._each_entry()]
        has_more = not all(place.has_ended for _, place in taken)
        for number, (rows, place) in enumerate(taken):
            if has_more and place.has_ended:  # a short generator can be repeated from memory
                again = partial(map, copy.deepcopy, copy.deepcopy(rows))  # reading marks a row
                self._cursors[number] = Cursor(Source(self._cursors[number].source.name, again))
                taken[number] = self._filled(number, rows, place)
        self._after_first = [place for _, place in taken]
        return [self._tokenized(n, rows) for n, (rows, _) in enumerate(taken)], has_more

    def begin(self, train: Examples, evaluation: Examples | None, counts: Counts) -> None:
        """Takes what is left of the first rows, and the rows that no later block may have."""
        self._evaluation = evaluation
        start = Start(0, [Place()] * len(self._cursors))
        following = Start(1, self._after_first, counts.read, sum(counts.dropped.values()))
        self.first = Block(start, train, following)
        for tokenizing in self._passes:
            tokenizing.drops_bad_rows = True

    def block(self, start: Start) -> Block:
        """Reads the block at a place, or the next one that has any examples."""
        if start.number == 0:
            return self.first
        block = self._block(start)
        while not len(block.examples):
            read = block.following.read - start.read
            # One empty block is no sign: the last may have ended with the data's last row.
            is_dry = read == 0 and block.start.number > start.number
            if is_dry or read >= MOST_ROWS_DROPPED_ON_END:
                reasons = " ".join([*block.warnings.values(), "Check the data."])
                raise UserError(f"The stream gave no example in its next {read:,} rows. {reasons}")
            block = self._block(block.following)
        return block._replace(start=start)

    def _each_entry(self) -> Iterator[tuple[Cursor, int]]:
        return zip(self._cursors, self._counts, strict=True)

    def _block(self, start: Start) -> Block:
        places = start.places
        if all(place.has_ended for place in places):
            places = [Place()] * len(places)
        parts = []
        ends = []
        counts = Counts()
        warnings: dict[tuple[int, str], str] = {}
        for number, (cursor, count) in enumerate(self._each_entry()):
            rows, end = self._filled(number, *cursor.take(count, places[number]))
            stored = self._tokenized(number, rows)
            parts += stored.parts
            ends.append(end)
            counts = Counts.total([counts, stored.report.counts])
            found = self._warnings_of(cursor.source.name, stored.report)
            warnings |= {(number, kind): text for kind, text in found.items()}
        examples = self._selected(Examples(parts), counts)
        dropped = start.dropped + sum(counts.dropped.values())
        following = Start(start.number + 1, ends, start.read + counts.read, dropped)
        return Block(start, examples, following, warnings)

    def _filled(self, number: int, rows: list[Row], end: Place) -> tuple[list[Row], Place]:
        """Starts an entry with a weight again, as often as its share of a block needs."""
        while self._has_weights and len(rows) < self._counts[number]:
            more, end = self._cursors[number].take(self._counts[number] - len(rows), Place())
            if not more:
                break
            rows = rows + more
        return rows, end

    def _tokenized(self, number: int, rows: list[Row]) -> Stored:
        produce = partial(self._passes[number].run_block, self._cursors[number].source.name, rows)
        return store.build(produce, self._vocab_size, store.cache_folder(self._config), key=None)

    def _selected(self, examples: Examples, counts: Counts) -> Examples:
        config = self._config
        if not len(examples):
            return examples
        examples = filtered(examples, config, counts, is_block=True)
        if self._evaluation is None or (config.test_datasets and config.train_on_test_rows):
            return examples
        is_held_out = np.isin(examples.origins, self._evaluation.origins)
        counts.drop(HELD_OUT, int(is_held_out.sum()))
        return examples.select(np.flatnonzero(~is_held_out))

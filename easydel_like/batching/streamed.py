"""Which groups of a stream each update takes, and the place that a checkpoint holds."""

import atexit
import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.batching.batches import Batches
from easydel_like.console import log
from easydel_like.data import ExampleGroup
from easydel_like.data.examples import Examples
from easydel_like.data.reading.cursor import Place
from easydel_like.data.streams import Block, Start, Stream
from easydel_like.data.terminal import printable
from easydel_like.runtime.background import in_background
from easydel_like.runtime.hosts import require_agreement, together
from easydel_like.runtime.interruption import abandonable

SECONDS_AT_EXIT = 30  # for a block that is being read, whose libraries crash if Python ends first

Unit = list[ExampleGroup]  # a packed row, or one group


class StreamFailed(UserError):
    """A stream could not give the next rows."""


class _Position(NamedTuple):
    block: Block
    units: Batches  # of the block, one to an update
    taken: int


class StreamedUnits:
    """Hands out a stream's units in order, while the next block is read in the background.

    Every host calls it together.

    Args:
      stream: Gives the blocks.
      units_of: Packs and shuffles a block's examples, into updates of one unit each.
      per_draw: The units that are taken at a time.
      draws: How often the run takes them.

    Attributes:
      first: The units of the first block.
    """

    def __init__(
        self, stream: Stream, units_of: Callable[[Examples], Batches], per_draw: int, draws: int
    ) -> None:
        self.first = units_of(stream.first.examples)
        self._stream = stream
        self._units_of = units_of
        self._per_draw = per_draw
        self._draws = draws
        # After so many draws. The loop runs a draw ahead of the step that it saves.
        self._positions: dict[int, _Position] = {}
        self._blocks: dict[int, Future[Block]] = {}  # by number
        self._warned: set[tuple[int, str]] = set()

    def draw(self, number: int) -> list[Unit]:
        """Returns the units of a draw. Each must follow the one before, or a call to `go_to`."""
        block, units, taken = self._positions[number]
        drawn: list[Unit] = []
        while len(drawn) < self._per_draw:
            if taken == units.steps_per_epoch:
                block = self._block(block.following)
                units = self._units_of(block.examples)
                taken = 0
            # As an epoch of its own, each block has another order.
            [indices] = units.layout(block.start.number * units.steps_per_epoch + taken)
            drawn.append([block.examples.group(index) for index in indices])
            taken += 1
        before = self._positions[number]
        self._positions = {number: before, number + 1: _Position(block, units, taken)}
        if (self._draws - number - 1) * self._per_draw > units.steps_per_epoch - taken:
            self._start_reading(block.following)
        return drawn

    def counts(self, draws: int) -> dict[str, int]:
        """Returns the metrics of the blocks that so many draws have reached."""
        following = self._positions[draws].block.following
        return {"rows_read": following.read, "rows_dropped": following.dropped}

    def place(self, draws: int) -> dict[str, Any]:
        """Returns the place after so many draws, as JSON."""
        block, _, taken = self._positions[draws]
        return block.start._asdict() | {"taken": taken, "digest": block.examples.fingerprint}

    def go_to(self, draws: int, place: dict[str, Any] | None) -> None:
        """Goes to a place that `place` gave, or to the start. Only its own block is tokenised."""
        if place is None:
            self._positions = {draws: _Position(self._stream.first, self.first, 0)}
            return
        places = [Place(*each) for each in place["places"]]
        start = Start(place["number"], places, place["read"], place["dropped"])
        block = self._block(start)
        if block.examples.fingerprint != place["digest"] and any(x.state for x in places):
            # A data set's own state loses what a shuffle or a batched map was holding.
            del self._blocks[start.number]
            block = self._block(start._replace(places=[x._replace(state=None) for x in places]))
        if block.examples.fingerprint != place["digest"]:
            raise UserError(
                f"After {start.read:,} rows, the stream gives other tokens than it gave the "
                "checkpoint's run. Restore the data, and seed any shuffle in it. Or start a new "
                "run from the checkpoint's export."
            )
        self._positions = {draws: _Position(block, self._units_of(block.examples), place["taken"])}

    def _start_reading(self, start: Start) -> Future[Block]:
        if start.number not in self._blocks:
            concurrent.futures.wait(self._blocks.values())  # the stream reads one at a time
            latest = dict(list(self._blocks.items())[-2:])
            reading = in_background(partial(self._read, start))
            self._blocks = latest | {start.number: reading}
            _finish_before_exit(reading)
        return self._blocks[start.number]

    def _read(self, start: Start) -> Block:
        try:
            return self._stream.block(start)
        except UserError as error:
            raise UserError(printable(str(error))) from None
        except Exception as error:  # a user's generator or a bucket's client raises its own kinds
            raise UserError(f"The stream raised {error!r} after {start.read:,} rows.") from error

    def _block(self, start: Start) -> Block:
        reading = self._start_reading(start)
        abandonable(partial(concurrent.futures.wait, [reading]))
        try:
            block = together(reading.result)
            require_agreement({f"block {start.number} of the stream": block.examples.fingerprint})
        except UserError as error:
            del self._blocks[start.number]  # another attempt may fare better
            raise StreamFailed(str(error)) from error.__cause__
        for kind in block.warnings.keys() - self._warned:
            log.warning("%s", block.warnings[kind])
        self._warned |= block.warnings.keys()
        return block


def _finish_before_exit(reading: Future[Block]) -> None:
    wait = partial(concurrent.futures.wait, [reading], SECONDS_AT_EXIT)
    atexit.register(wait)
    reading.add_done_callback(lambda _: atexit.unregister(wait))

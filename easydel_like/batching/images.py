"""The images of some rows, as arrays: what each token needs of them, and their packed patches."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
from einops import rearrange

from easydel_core.errors import UserError
from easydel_core.mesh import round_up
from easydel_like.data.example import Example
from easydel_like.data.images.imager import Picture
from easydel_like.models.tokens import ImageTokens, Patches
from easydel_like.models.towers.tower import Tower

NO_TOWER = (
    "There is an image, but the model was opened without its vision tower. Set load_vision_tower: "
    "true. A checkpoint of a run on text alone must be exported first."
)
TOKEN_MULTIPLE = 8
DECODING_THREADS = 8


@dataclasses.dataclass(frozen=True)
class ImageRoom:
    """All that is static in a batch's images.

    Attributes:
      shards: The parts that a micro-batch's rows are split into. Each has one row of patches.
      tokens: The most placeholders in one part.
      merge: As in `Tower`.
      depth: Likewise.
      window: Likewise.
    """

    shards: int
    tokens: int
    merge: int
    depth: int
    window: int | None

    @classmethod
    def of(cls, tower: Tower | None, shards: int, tokens: int) -> Self:
        if tower is None:
            raise UserError(NO_TOWER)
        tokens = round_up(max(tokens, 1), TOKEN_MULTIPLE)
        return cls(shards, tokens, tower.merge, tower.depth, tower.window)

    @property
    def patches(self) -> int:
        return self.tokens * self.merge**2


class Placed(NamedTuple):
    """An example in a row, from `start` on. It leaves out its first `shared` tokens."""

    example: Example
    row: int
    start: int
    shared: int = 0


def image_arrays(
    placed: Sequence[Placed], rows: int, length: int, room: ImageRoom
) -> tuple[ImageTokens, Patches]:
    """Returns the arrays of one data shard's rows, as [rows, length] and [1, patches]."""
    tokens = np.zeros((len(ImageTokens._fields), rows, length), np.int32)
    tokens[0] = -1
    packer = _PatchPacker(room)
    shown = [x for each in placed for x in each.example.images if x.stop > each.shared]
    with ThreadPoolExecutor(DECODING_THREADS) as threads:
        tiles = threads.map(Picture.tiles, shown)
        for example, row, start, shared in placed:
            own = _positions(example)
            for picture in example.images:
                if picture.stop > shared:
                    own.slot[_placeholders(example, picture)] = packer.add(next(tiles))
            end = start + len(example.input_ids) - shared
            tokens[:, row, start:end] = np.stack(own)[:, shared:]
    return ImageTokens._make(tokens), packer.patches()


def lag_after(pictures: Iterable[Picture]) -> int:
    """Returns how far three-axis positions are behind the count of tokens, after these images."""
    grids = (x for x in pictures if x.columns)
    return sum(x.tokens - max(x.columns, x.tokens // x.columns) for x in grids)


def _placeholders(example: Example, picture: Picture) -> np.ndarray:
    """A tiled image has other tokens between its placeholders."""
    span = example.input_ids[picture.start : picture.stop]
    return picture.start + np.flatnonzero(span == picture.imager.token_id)


class _HostTokens(NamedTuple):
    """`ImageTokens` for one example, while it is filled in."""

    slot: np.ndarray
    ahead: np.ndarray
    lag: np.ndarray
    row: np.ndarray
    column: np.ndarray


def _positions(example: Example) -> _HostTokens:
    own = _HostTokens._make(np.zeros((len(_HostTokens._fields), len(example.input_ids)), np.int32))
    own.slot[:] = -1
    for picture in example.images:
        span = slice(picture.start, picture.stop)
        counted = np.arange(picture.stop - picture.start)
        own.ahead[span] = counted[::-1]
        if picture.columns:
            own.lag[span] += counted
            own.row[span], own.column[span] = np.divmod(counted, picture.columns)
            own.lag[picture.stop :] += lag_after([picture])
    return own


class _PatchPacker:
    """Lays tiles end to end: window by window, and within that token by token."""

    def __init__(self, room: ImageRoom) -> None:
        self._room = room
        shape = (room.tokens, room.merge**2)
        self._pixels = np.zeros((*shape, room.depth), np.float32)
        self._numbers = np.zeros((*shape, len(Patches._fields) - 1), np.int32)
        self._filled = 0

    def add(self, tiles: list[np.ndarray]) -> np.ndarray:
        """Returns the slot of each of an image's tokens."""
        return np.concatenate([self._add_tile(tile) for tile in tiles])

    def _add_tile(self, tile: np.ndarray) -> np.ndarray:
        merge = self._room.merge
        rows, columns, depth = tile.shape
        if depth != self._room.depth or rows % merge or columns % merge:
            raise UserError("The base's image processor does not fit its tower. Restore its files.")
        row, column = np.indices((rows, columns))
        side = (self._room.window or max(rows, columns)) * merge
        window = row // side * math.ceil(columns / side) + column // side
        first = self._filled + 1  # a number that no earlier tile or window has
        numbers = np.broadcast_arrays(first, first + window, row, column, rows, columns)

        def by_token(grid: np.ndarray) -> np.ndarray:
            return rearrange(grid, "(row y) (column x) n -> (row column) (y x) n", y=merge, x=merge)

        order = np.argsort(window[::merge, ::merge].ravel(), kind="stable")
        slots = self._filled + np.argsort(order)
        self._pixels[slots] = by_token(tile)
        self._numbers[slots] = by_token(np.stack(numbers, axis=-1))
        self._filled += len(slots)
        return slots

    def patches(self) -> Patches:
        pixels = self._pixels.reshape(1, self._room.patches, -1)
        numbers = rearrange(self._numbers, "tokens patches n -> n 1 (tokens patches)")
        return Patches._make([pixels, *numbers])

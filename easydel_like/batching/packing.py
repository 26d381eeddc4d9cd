"""Best-fit decreasing packing of examples into rows."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

LENGTH_MULTIPLE = 64


def row_length_for(tokens: int) -> int:
    """Returns the shortest usual length of a row that holds so many tokens."""
    return math.ceil(tokens / LENGTH_MULTIPLE) * LENGTH_MULTIPLE


def power_of_two_above(size: int) -> int:
    """Returns the least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


class Packed(NamedTuple):
    """Examples assigned to rows. Row r holds those at `members[bounds[r]:bounds[r + 1]]`."""

    members: np.ndarray
    bounds: np.ndarray

    @property
    def row_count(self) -> int:
        return len(self.bounds) - 1

    def row(self, number: int) -> np.ndarray:
        return self.members[self.bounds[number] : self.bounds[number + 1]]


def best_fit(lengths: Iterable[int], capacity: int) -> list[int]:
    """Returns each length's row, which is the fullest that has room for it.

    Rows are indexed by their room, so the time is linear in the count of lengths.
    """
    rows_by_room: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the sorted keys of rows_by_room that have a row
    chosen = []
    row_count = 0
    for length in lengths:
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            row = row_count
            room = capacity
            row_count += 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        chosen.append(row)
        if left := room - length:
            if not rows_by_room[left]:
                bisect.insort(rooms, left)
            rows_by_room[left].append(row)
    return chosen


def pack(lengths: np.ndarray, capacity: int) -> Packed:
    """Packs examples into rows of `capacity` tokens.

    Rows are ordered by their earliest example, and a row's examples keep their order.
    """
    # Examples that fill a row alone, as all of a token file's do, need no search.
    rows = np.arange(len(lengths)) + len(lengths)
    short = np.flatnonzero(lengths < capacity)
    longest_first = short[np.argsort(-lengths[short], kind="stable")]
    rows[longest_first] = best_fit(lengths[longest_first].tolist(), capacity)
    _, earliest, row_of = np.unique(rows, return_index=True, return_inverse=True)
    leaders = earliest[row_of]  # for each example, the earliest one in its row
    members = np.argsort(leaders, kind="stable")
    row_starts = np.flatnonzero(np.diff(leaders[members], prepend=-1))
    return Packed(members, np.append(row_starts, len(lengths)))


def most_rows(updates: np.ndarray, capacity: int, at_least: int = 1) -> int:
    """Returns the most rows that `pack` needs for any one update.

    `updates` holds lengths, of shape [updates, examples]. A length of 0 is no example.
    """
    updates = -np.sort(-updates, axis=1)
    # An upper bound for all updates at once spares most of them the packing. Whichever example
    # opens the last row, each earlier row is too full for it, and holds only examples before it.
    tokens_before = np.cumsum(updates, axis=1, dtype=np.int64) - updates
    earlier_rows = np.minimum(
        tokens_before // (capacity - updates + 1), np.arange(updates.shape[1])
    )
    upper_bounds = np.where(updates > 0, earlier_rows + 1, 0).max(axis=1)
    most = at_least
    for index in np.argsort(-upper_bounds):
        if upper_bounds[index] <= most:
            break
        lengths = filter(None, updates[index].tolist())
        most = max(most, 1 + max(best_fit(lengths, capacity)))
    return most

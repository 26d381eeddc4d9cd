"""Best-fit decreasing packing of examples into rows."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Packed(NamedTuple):
    """Row r holds the examples `members[bounds[r]:bounds[r + 1]]`."""

    members: np.ndarray
    bounds: np.ndarray

    @property
    def row_count(self) -> int:
        return len(self.bounds) - 1

    def row(self, number: int) -> np.ndarray:
        return self.members[self.bounds[number] : self.bounds[number + 1]]


def best_fit(lengths: Iterable[int], capacity: int) -> list[int]:
    """Each length's row: the fullest that has room. Rows are indexed by their room, so the time is linear."""
    rows_with: defaultdict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the sorted keys of rows_with that have a row
    chosen, opened = [], 0
    for length in lengths:
        place = bisect.bisect_left(rooms, length)
        if place == len(rooms):
            row, room, opened = opened, capacity, opened + 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place]
        chosen.append(row)
        if left := room - length:
            if not rows_with[left]:
                bisect.insort(rooms, left)
            rows_with[left].append(row)
    return chosen


def pack(lengths: np.ndarray, capacity: int) -> Packed:
    """Rows are ordered by their earliest example, and a row's examples keep their order."""
    # Examples that fill a row alone, as all of a token file's do, need no search.
    rows = np.arange(len(lengths)) + len(lengths)
    short = np.flatnonzero(lengths < capacity)
    longest_first = short[np.argsort(-lengths[short], kind="stable")]
    rows[longest_first] = best_fit(lengths[longest_first].tolist(), capacity)
    _, earliest, row_of = np.unique(rows, return_index=True, return_inverse=True)
    leaders = earliest[row_of]
    members = np.argsort(leaders, kind="stable")
    return Packed(members, np.append(np.flatnonzero(np.diff(leaders[members], prepend=-1)), len(lengths)))


def most_rows(groups: np.ndarray, capacity: int, at_least: int = 1) -> int:
    """The most rows that `pack` needs for any one line of `groups`, in which a length of 0 is no example."""
    groups = -np.sort(-groups, axis=1)
    # An upper bound for all groups at once spares most of them the packing. Whichever example opens the last row,
    # each earlier row is too full for it, and holds only examples that come before it.
    before = np.cumsum(groups, axis=1, dtype=np.int64) - groups
    earlier_rows = np.minimum(before // (capacity - groups + 1), np.arange(groups.shape[1]))
    bounds = np.where(groups > 0, earlier_rows + 1, 0).max(axis=1)
    for index in np.argsort(-bounds):
        if bounds[index] <= at_least:
            break
        at_least = max(at_least, 1 + max(best_fit(filter(None, groups[index].tolist()), capacity)))
    return at_least

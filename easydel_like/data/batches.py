"""Each update's rows, as a pure function of the seed and the step."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.data.examples import Examples
from easydel_like.data.packing import most_rows, pack

IGNORED = -100
LENGTH_MULTIPLE = 64


class Batch(NamedTuple):
    """int32 arrays of shape [rows, length]."""

    input_ids: np.ndarray  # 0 on padding
    labels: np.ndarray  # unshifted; IGNORED where unsupervised, on padding and on an example's first token
    segment_ids: np.ndarray  # 1, 2, ... for a row's examples, 0 on padding


class Batches:
    """An update takes `rows_per_update` packed rows or, without packing, that many examples.

    Without packing or `pad_to_sequence_len`, an update's own examples share as few rows as they can. Examples in a row
    do not see each other, so this changes only the amount of padding.
    """

    def __init__(
        self,
        examples: Examples,
        *,
        sequence_len: int,
        rows_per_update: int,
        packing: bool,
        pad_to_sequence_len: bool,
        shuffle: bool,
        seed: int,
    ) -> None:
        longest = int(examples.lengths.max(initial=1))
        if longest > sequence_len:
            raise UserError(f"An example has {longest} tokens, and sequence_len is {sequence_len}. Raise it.")
        self._examples, self._per_update, self._shuffle, self._seed = examples, rows_per_update, shuffle, seed
        self._packed = pack(examples.lengths, sequence_len) if packing else None
        self._compact = not packing and not pad_to_sequence_len
        rounded = -(-longest // LENGTH_MULTIPLE) * LENGTH_MULTIPLE
        self._length = min(rounded, sequence_len) if self._compact else sequence_len
        self._units = self._packed.row_count if self._packed else len(examples)
        self._order = lru_cache(maxsize=2)(self._epoch_order)
        self._layout = lru_cache(maxsize=4)(self._update_layout)
        self.steps_per_epoch = -(-self._units // rows_per_update)

    @cached_property
    def efficiency(self) -> float:
        """The share of an epoch's positions that hold a token, leaving out the filler rows of the last update."""
        rows = self.steps_per_epoch * self.shape(self.steps_per_epoch)[0] if self._compact else self._units
        return float(self._examples.lengths.sum(dtype=np.int64)) / max(rows * self._length, 1)

    def shape(self, total_steps: int) -> tuple[int, int]:
        """The rows and the length that hold every update of a run."""
        if not self._compact or not self._units:
            return self._per_update, self._length
        rows = 1
        steps = total_steps if self._shuffle else min(total_steps, self.steps_per_epoch)
        for epoch, first in enumerate(range(0, steps, self.steps_per_epoch)):
            lengths = self._examples.lengths[self._order(epoch)[: (steps - first) * self._per_update]]
            updates = np.pad(lengths, (0, -len(lengths) % self._per_update)).reshape(-1, self._per_update)
            rows = most_rows(updates, self._length, at_least=rows)
            if rows == self._per_update:
                break
        return rows, self._length

    def rows(self, step: int, numbers: Sequence[int], length: int) -> Batch:
        """The given rows of a 0-based step. Numbers beyond the update's rows give rows of padding."""
        layout = self._layout(step)
        input_ids, segment_ids = np.zeros((2, len(numbers), length), np.int32)
        labels = np.full_like(input_ids, IGNORED)
        for row, number in enumerate(numbers):
            end = 0
            for segment, index in enumerate(layout[number] if number < len(layout) else (), start=1):
                ids, supervised = self._examples[index]
                start, end = end, end + len(ids)
                input_ids[row, start:end] = ids
                labels[row, start:end] = np.where(supervised, ids, IGNORED)
                segment_ids[row, start:end] = segment
        return Batch(input_ids, labels, segment_ids)

    def examples_in(self, step: int) -> int:
        return sum(map(len, self._layout(step)))

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._units)
        # RandomState's stream is frozen, so a run resumes in the same order under any NumPy.
        return np.random.RandomState([self._seed, epoch]).permutation(self._units)

    def _update_layout(self, step: int) -> list[np.ndarray]:
        """The examples in each row."""
        if not self._units:
            return []
        epoch, update = divmod(step, self.steps_per_epoch)
        units = self._order(epoch)[update * self._per_update : (update + 1) * self._per_update]
        if self._packed:
            return [self._packed.row(unit) for unit in units]
        if not self._compact:
            return list(units[:, None])
        shared = pack(self._examples.lengths[units], self._length)
        return [units[shared.row(number)] for number in range(shared.row_count)]

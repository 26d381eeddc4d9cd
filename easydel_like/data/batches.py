"""Each update's rows, as a pure function of the seed and the step."""

import math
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
    """Rows of tokens. Every array has the shape [rows, length].

    Attributes:
      input_ids: int32, and 0 on padding.
      labels: int32 and unshifted. They are `IGNORED` where unsupervised, on padding, and on the
        first token of each sequence.
      segment_ids: int32, and 0 on padding. Sequence s of a row's g-th group has the id
        1 + g * group_size + s.
      numbers: float32, by name. A group's number stands at each of its positions, and 0 on padding.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray
    numbers: dict[str, np.ndarray]


class Batches:
    """The batches of a run, in any order and on any host.

    An update takes `rows_per_update` packed rows or, without packing, that many examples. Without
    packing or `pad_to_sequence_len`, an update's own examples share as few rows as they can.
    Examples in a row do not see each other, so this changes only the amount of padding.

    Attributes:
      steps_per_epoch: The updates that take every example once.
      group_size: The sequences in each example.
      number_names: The keys of each batch's `numbers`, sorted.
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
            raise UserError(
                f"An example has {longest} tokens, and sequence_len is {sequence_len}. Raise it."
            )
        self._examples = examples
        self._rows_per_update = rows_per_update
        self._shuffle = shuffle
        self._seed = seed
        self._packed = pack(examples.lengths, sequence_len) if packing else None
        self._packs_each_update = not packing and not pad_to_sequence_len
        self._length = sequence_len
        if self._packs_each_update:
            rounded = math.ceil(longest / LENGTH_MULTIPLE) * LENGTH_MULTIPLE
            self._length = min(rounded, sequence_len)
        # A unit is what gets shuffled: a packed row, or an example.
        self._unit_count = self._packed.row_count if self._packed else len(examples)
        self._order = lru_cache(maxsize=2)(self._epoch_order)
        self._layout = lru_cache(maxsize=4)(self._update_layout)
        self.steps_per_epoch = math.ceil(self._unit_count / rows_per_update)
        self.group_size: int = examples.group_size
        self.number_names: tuple[str, ...] = examples.number_names

    @cached_property
    def efficiency(self) -> float:
        """The share of an epoch's positions that hold a token, the last update's filler aside."""
        rows = self._unit_count
        if self._packs_each_update:
            update_rows, _ = self.shape(self.steps_per_epoch)
            rows = self.steps_per_epoch * update_rows
        tokens = float(self._examples.lengths.sum(dtype=np.int64))
        return tokens / max(rows * self._length, 1)

    def shape(self, total_steps: int) -> tuple[int, int]:
        """Returns the rows and the length that hold every update of a run."""
        per_update = self._rows_per_update
        if not self._packs_each_update or not self._unit_count:
            return per_update, self._length
        rows = 1
        steps = total_steps if self._shuffle else min(total_steps, self.steps_per_epoch)
        for epoch, first_step in enumerate(range(0, steps, self.steps_per_epoch)):
            taken = self._order(epoch)[: (steps - first_step) * per_update]
            lengths = np.pad(self._examples.lengths[taken], (0, -len(taken) % per_update))
            rows = most_rows(lengths.reshape(-1, per_update), self._length, at_least=rows)
            if rows == per_update:
                break
        return rows, self._length

    def rows(self, step: int, row_numbers: Sequence[int], length: int) -> Batch:
        """Returns some rows of a step, counted from 0. Rows beyond the update's are padding."""
        shape = (len(row_numbers), length)
        batch = Batch(
            input_ids=np.zeros(shape, np.int32),
            labels=np.full(shape, IGNORED, np.int32),
            segment_ids=np.zeros(shape, np.int32),
            numbers={name: np.zeros(shape, np.float32) for name in self.number_names},
        )
        layout = self._layout(step)
        for row, row_number in enumerate(row_numbers):
            if row_number < len(layout):
                self._fill_row(batch, row, layout[row_number])
        return batch

    def examples_in(self, step: int) -> int:
        """Returns how many examples, or groups, a step takes."""
        return sum(map(len, self._layout(step)))

    def _fill_row(self, batch: Batch, row: int, example_indices: np.ndarray) -> None:
        position = 0
        segment_id = 1
        for index in example_indices:
            group_start = position
            for input_ids, supervised in self._examples.sequences(index):
                span = slice(position, position + len(input_ids))
                batch.input_ids[row, span] = input_ids
                batch.labels[row, span] = np.where(supervised, input_ids, IGNORED)
                batch.segment_ids[row, span] = segment_id
                position = span.stop
                segment_id += 1
            if self.number_names:
                for name, value in self._examples.numbers(index).items():
                    batch.numbers[name][row, group_start:position] = value

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._unit_count)
        # RandomState's stream is frozen, so a run resumes in the same order under any NumPy.
        return np.random.RandomState([self._seed, epoch]).permutation(self._unit_count)

    def _update_layout(self, step: int) -> list[np.ndarray]:
        """Returns the indices of the examples in each row of a step."""
        if not self._unit_count:
            return []
        epoch, update = divmod(step, self.steps_per_epoch)
        first = update * self._rows_per_update
        units = self._order(epoch)[first : first + self._rows_per_update]
        if self._packed:
            return [self._packed.row(unit) for unit in units]
        if not self._packs_each_update:
            return list(units[:, None])
        shared = pack(self._examples.lengths[units], self._length)
        return [units[shared.row(number)] for number in range(shared.row_count)]

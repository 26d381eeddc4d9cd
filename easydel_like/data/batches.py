"""Each update's rows, as a pure function of the seed and the step."""

import abc
import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from easydel_core.errors import UserError
from easydel_like.data.examples import Example, Examples
from easydel_like.data.packing import most_rows, pack, row_length_for
from easydel_like.data.pair_rows import cheapest_rows

IGNORED = -100
TARGET_WEIGHT = "target_weight"  # among a batch's numbers, if the data has weights
SAMPLED_UPDATES = 256  # on which the length of a row of pairs is chosen
MOST_EPOCHS_SEARCHED = 1000  # for the update with the most rows; a longer run assumes the worst


class Batch(NamedTuple):
    """Rows of tokens. Every array has the shape [rows, length].

    Attributes:
      input_ids: int32, and 0 on padding.
      labels: int32 and unshifted. They are `IGNORED` where unsupervised, on padding, and on the
        first token of each sequence.
      segment_ids: int32, and 0 on padding. Sequence s of a row's g-th group has the id
        1 + g * group_size + s.
      numbers: float32, by name. A group's number stands at each of its positions, and 0 on padding.
        `TARGET_WEIGHT` is instead the weight of the token that each position predicts.
      shared_lengths: int32, if prompts are shared. A sequence leaves out so many of its first
        tokens, and sees those of the nearest earlier sequence that is whole.
      mismatched: For an objective that asks for them, the same prompts with each other's answers.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray
    numbers: dict[str, np.ndarray]
    shared_lengths: np.ndarray | None = None
    mismatched: "Batch | None" = None

    @classmethod
    def empty(
        cls, shape: tuple[int, int], number_names: Sequence[str], shares_prompts: bool
    ) -> "Batch":
        """Returns rows that are all padding."""
        return cls(
            input_ids=np.zeros(shape, np.int32),
            labels=np.full(shape, IGNORED, np.int32),
            segment_ids=np.zeros(shape, np.int32),
            numbers={name: np.zeros(shape, np.float32) for name in number_names},
            shared_lengths=np.zeros(shape, np.int32) if shares_prompts else None,
        )


class Updates(abc.ABC):
    """Examples in the rows of each update. A subclass says which examples share a row.

    Attributes:
      steps_per_epoch: The updates that take every example once.
      group_size: The sequences in each example.
      has_spare_rows: Whether an update often leaves its last micro-batches empty, to be skipped.
      opening: The tokens that all prompts start with, if a row holds them only once.
      layout: Gives the indices of the examples in each row of a step.
    """

    steps_per_epoch: int

    def __init__(self, examples: Examples, shared_lengths: np.ndarray | None = None) -> None:
        self.examples = examples
        self.group_size: int = examples.group_size
        self.layout = lru_cache(maxsize=4)(self._update_layout)
        self._shared_lengths = shared_lengths
        self.has_spare_rows = False
        self.opening = 0
        self._added_numbers: Mapping[str, np.ndarray] = {}

    @abc.abstractmethod
    def shape(self, total_steps: int) -> tuple[int, int]:
        """Returns the rows and the length that hold every update of a run."""

    @abc.abstractmethod
    def _update_layout(self, step: int) -> list[np.ndarray]:
        """Returns the indices of the examples in each row of a step."""

    @property
    def number_names(self) -> tuple[str, ...]:
        """The keys of each batch's `numbers`, sorted."""
        weights = [TARGET_WEIGHT] if self.examples.has_weights else []
        return tuple(sorted([*self.examples.number_names, *self._added_numbers, *weights]))

    @property
    def shares_prompts(self) -> bool:
        return self._shared_lengths is not None

    def with_numbers(self, numbers: Mapping[str, np.ndarray]) -> Self:
        """Returns the same batches with more numbers, given for each example."""
        other = copy.copy(self)
        other._added_numbers = {**self._added_numbers, **numbers}
        return other

    def rows(self, step: int, row_numbers: Sequence[int], length: int) -> Batch:
        """Returns some rows of a step, counted from 0. Rows beyond the update's are padding."""
        batch = Batch.empty((len(row_numbers), length), self.number_names, self.shares_prompts)
        layout = self.layout(step)
        for row, row_number in enumerate(row_numbers):
            if row_number < len(layout):
                self._fill_row(batch, row, layout[row_number])
        return batch

    def examples_in(self, step: int) -> int:
        """Returns how many examples, or groups, a step takes."""
        return sum(map(len, self.layout(step)))

    def _fill_row(self, batch: Batch, row: int, example_indices: np.ndarray) -> None:
        position = 0
        segment_id = 1
        for index in example_indices:
            group_start = position
            for place, sequence in enumerate(self._sequences(index)):
                shared = 0
                if self.opening and group_start:
                    shared = self.opening
                elif place and self._shared_lengths is not None:
                    shared = int(self._shared_lengths[index])
                input_ids, supervised = sequence.cut(shared, len(sequence.input_ids))
                span = slice(position, position + len(input_ids))
                batch.input_ids[row, span] = input_ids
                batch.labels[row, span] = np.where(supervised, input_ids, IGNORED)
                batch.segment_ids[row, span] = segment_id
                if batch.shared_lengths is not None:
                    batch.shared_lengths[row, span] = shared
                position = span.stop
                segment_id += 1
            if batch.numbers:
                added = {name: values[index] for name, values in self._added_numbers.items()}
                for name, value in (self.examples.numbers(index) | added).items():
                    batch.numbers[name][row, group_start:position] = value
            if self.examples.has_weights:
                of_targets = self.examples.weights(index)[1:]
                batch.numbers[TARGET_WEIGHT][row, group_start : position - 1] = of_targets

    def _sequences(self, index: int) -> list[Example]:
        return self.examples.sequences(index)


class Batches(Updates):
    """The batches of a run, in any order and on any host.

    An update takes `rows_per_update` packed rows or, without packing, that many examples. Without
    packing or `pad_to_sequence_len`, an update's own examples share as few rows as they can.
    Examples in a row do not see each other, so this changes only the amount of padding.

    Where examples are a prompt with answers, `sequence_len` limits each sequence, so a row may be
    longer. With `share_prompts` it holds each prompt once. With `reshuffle` off, every epoch has
    the first one's order.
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
        share_prompts: bool = False,
        reshuffle: bool = True,
        data_shards: int = 1,
        rows_per_micro_batch: int | None = None,
    ) -> None:
        shared_lengths = None
        self._lengths = examples.lengths
        if share_prompts and examples.prompt_lengths is not None:
            # Each answer keeps the prompt's last token, which predicts the answer's first.
            shared_lengths = np.maximum(examples.prompt_lengths - 1, 0)
            self._lengths = examples.lengths - (examples.group_size - 1) * shared_lengths
        super().__init__(examples, shared_lengths)

        longest = int(self._lengths.max(initial=1))
        has_pairs = examples.prompt_lengths is not None and self.group_size > 1
        limit = sequence_len
        if has_pairs and not packing:
            limit *= self.group_size
        elif has_pairs and longest > limit:
            limit = row_length_for(longest)
        if longest > limit:
            raise UserError(
                f"An example has {longest} tokens, and sequence_len is {sequence_len}. Raise it."
            )
        self._rows_per_update = rows_per_update
        self._shuffle = shuffle
        self._reshuffle = reshuffle
        self._seed = seed
        self._packed = pack(self._lengths, limit) if packing else None
        self._packs_each_update = not packing and not pad_to_sequence_len
        # A unit is what gets shuffled: a packed row, or an example.
        self._unit_count = self._packed.row_count if self._packed else len(examples)
        self._order = lru_cache(maxsize=2)(self._epoch_order)
        self.steps_per_epoch = math.ceil(self._unit_count / rows_per_update)
        self._length = limit
        self._mean_rows = 0.0
        if self._packs_each_update and has_pairs and self._unit_count:
            sampled = self._order(0)[: SAMPLED_UPDATES * rows_per_update]
            self._lengths, self.opening, self._length, self._mean_rows = cheapest_rows(
                examples,
                shared_lengths,
                np.split(sampled, range(rows_per_update, len(sampled), rows_per_update)),
                limit=limit,
                rows_per_micro_batch=rows_per_micro_batch or rows_per_update,
                data_shards=data_shards,
            )
            self.has_spare_rows = True
        elif self._packs_each_update:
            self._length = min(row_length_for(longest), limit)

    def _lengths_by_update(self, examples: np.ndarray) -> np.ndarray:
        per_update = self._rows_per_update
        lengths = np.pad(self._lengths[examples], (0, -len(examples) % per_update))
        return lengths.reshape(-1, per_update)

    @cached_property
    def efficiency(self) -> float:
        """The share of an epoch's positions that hold a token, the last update's filler aside."""
        rows: float = self._unit_count
        if self._mean_rows:
            rows = self.steps_per_epoch * self._mean_rows
        elif self._packs_each_update:
            update_rows, _ = self.shape(self.steps_per_epoch)
            rows = self.steps_per_epoch * update_rows
        tokens = float(self._lengths.sum(dtype=np.int64)) + rows * self.opening
        return tokens / max(rows * self._length, 1)

    def shape(self, total_steps: int) -> tuple[int, int]:
        per_update = self._rows_per_update
        if not self._packs_each_update or not self._unit_count:
            return per_update, self._length
        rows = 1
        steps = (
            total_steps
            if self._shuffle and self._reshuffle
            else min(total_steps, self.steps_per_epoch)
        )
        if steps > MOST_EPOCHS_SEARCHED * self.steps_per_epoch:
            return min(per_update, self._unit_count), self._length
        for epoch, first_step in enumerate(range(0, steps, self.steps_per_epoch)):
            taken = self._order(epoch)[: (steps - first_step) * per_update]
            room = self._length - self.opening
            rows = most_rows(self._lengths_by_update(taken), room, at_least=rows)
            if rows == per_update:
                break
        return rows, self._length

    def _epoch_order(self, epoch: int) -> np.ndarray:
        if not self._shuffle:
            return np.arange(self._unit_count)
        # RandomState's stream is frozen, so a run resumes in the same order under any NumPy.
        return np.random.RandomState([self._seed, epoch]).permutation(self._unit_count)

    def _update_layout(self, step: int) -> list[np.ndarray]:
        if not self._unit_count:
            return []
        epoch, update = divmod(step, self.steps_per_epoch)
        first = update * self._rows_per_update
        units = self._order(epoch if self._reshuffle else 0)[first : first + self._rows_per_update]
        if self._packed:
            return [self._packed.row(unit) for unit in units]
        if not self._packs_each_update:
            return list(units[:, None])
        shared = pack(self._lengths[units], self._length - self.opening)
        return [units[shared.row(number)] for number in range(shared.row_count)]

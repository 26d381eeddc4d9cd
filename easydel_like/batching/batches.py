"""Which stored groups each update takes, as a pure function of the seed and the step."""

import math
from functools import cached_property, lru_cache

import numpy as np

from easydel_core.errors import UserError
from easydel_like.batching.packing import most_rows, pack, row_length_for
from easydel_like.batching.pair_rows import cheapest_rows
from easydel_like.batching.rows import Update
from easydel_like.data import Examples

SAMPLED_UPDATES = 256  # on which the length of a row of pairs is chosen
MOST_EPOCHS_SEARCHED = 1000  # for the update with the most rows; a longer run assumes the worst


class Batches:
    """The batches of a run, in any order and on any host.

    An update takes `rows_per_update` packed rows or, without packing, that many examples. Without
    packing or `pad_to_sequence_len`, an update's own examples share as few rows as they can.
    Examples in a row do not see each other, so this changes only the amount of padding.

    Where examples are a prompt with answers, `sequence_len` limits each sequence, so a row may be
    longer. With `share_prompts` it holds each prompt once. With `reshuffle` off, every epoch has
    the first one's order.

    Attributes:
      steps_per_epoch: The updates that take every group once.
      has_spare_rows: Whether an update often leaves its last micro-batches empty, to be skipped.
      common_prefix: The tokens that all prompts start with, if a row holds them only once.
      layout: Gives the indices of the groups in each row of a step.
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
        self.examples = examples
        self.has_spare_rows = False
        self.common_prefix = 0
        self.layout = lru_cache(maxsize=4)(self._update_layout)
        group_size = examples.layout.size
        shared_lengths = None
        self._lengths = examples.lengths
        if share_prompts and examples.prefix_lengths is not None:
            # Each answer keeps the prompt's last token, which predicts the answer's first.
            shared_lengths = np.maximum(examples.prefix_lengths - 1, 0)
            self._lengths = examples.lengths - (group_size - 1) * shared_lengths
        self.shares_prompts = shared_lengths is not None

        longest = int(self._lengths.max(initial=1))
        has_pairs = examples.layout.has_several_answers
        limit = sequence_len
        if has_pairs and not packing:
            limit *= group_size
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
            self._lengths, self.common_prefix, self._length, self._mean_rows = cheapest_rows(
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

    def update(self, step: int) -> Update:
        """Returns the groups of a step, counted from 0."""
        return Update(self.examples.group, self.layout(step), self.common_prefix)

    def examples_in(self, step: int) -> int:
        """Returns how many groups a step takes."""
        return sum(map(len, self.layout(step)))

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
        tokens = float(self._lengths.sum(dtype=np.int64)) + rows * self.common_prefix
        return tokens / max(rows * self._length, 1)

    def shape(self, total_steps: int) -> tuple[int, int]:
        """Returns the rows and the length that hold every update of a run."""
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
            room = self._length - self.common_prefix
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
        shared = pack(self._lengths[units], self._length - self.common_prefix)
        return [units[shared.row(number)] for number in range(shared.row_count)]

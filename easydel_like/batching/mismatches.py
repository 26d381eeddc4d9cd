"""Each update's prompts with each other's answers, from which KTO estimates a KL divergence."""

from collections.abc import Sequence

import numpy as np

from easydel_like.batching.batches import Batches
from easydel_like.batching.packing import pack, row_length_for
from easydel_like.batching.rows import Update, packed
from easydel_like.data import Example, ExampleGroup


class MismatchedBatches:
    """Follows batches that are the same in every epoch, and whose groups have one answer each.

    In the order of the data, each prompt of an update gets the answer before its own, and the
    first gets the last. So the pairing depends on neither the mesh nor the rows. An example that
    is alone in its update gets an answer from outside it.
    """

    has_spare_rows = False
    shares_prompts = False
    common_prefix = 0

    def __init__(self, matched: Batches, sequence_len: int) -> None:
        self.examples = examples = matched.examples
        assert examples.prefix_lengths is not None
        self.steps_per_epoch = matched.steps_per_epoch
        self._updates = [
            np.sort(np.concatenate(matched.layout(step))) for step in range(self.steps_per_epoch)
        ]
        self._partners = np.roll(np.arange(len(examples)), 1)
        for members in self._updates:
            if len(members) > 1:
                self._partners[members] = np.roll(members, 1)

        answer_lengths = examples.lengths + examples.overflow_lengths - examples.prefix_lengths
        whole = examples.prefix_lengths + answer_lengths[self._partners]
        self._lengths = np.minimum(whole, sequence_len)
        _, own_length = matched.shape(1)
        longest = row_length_for(int(self._lengths.max(initial=1)))
        self._length = max(own_length, min(longest, sequence_len))

    def shape(self, total_steps: int) -> tuple[int, int]:
        steps = range(min(total_steps, self.steps_per_epoch))
        return max(len(self.update(step).rows) for step in steps), self._length

    def update(self, step: int) -> Update:
        members = self._updates[step % self.steps_per_epoch]
        rows = pack(self._lengths[members], self._length)
        return Update(self._group, [members[rows.row(row)] for row in range(rows.row_count)])

    def _group(self, index: int) -> ExampleGroup:
        own, partner = map(self.examples.group, (index, self._partners[index]))
        return _with_answer_of(own, partner, self._lengths[index])


def mismatched_update(groups: Sequence[ExampleGroup], length: int) -> Update:
    """Gives each of an update's groups the answer of the one before it."""
    partners = [groups[-1], *groups[:-1]]
    mismatched = [_with_answer_of(*pair, length) for pair in zip(groups, partners, strict=True)]
    return packed(mismatched, length, shares_prompts=False)


def _with_answer_of(own: ExampleGroup, partner: ExampleGroup, longest: int) -> ExampleGroup:
    [other] = partner.examples
    answer = np.concatenate([other.input_ids[len(other.prompt) :], partner.overflow])
    example = Example.of_answer(own.examples[0].start(own.examples[0].prompt_length), answer)
    return ExampleGroup([example.cut(0, longest)], own.extras)

"""Each update's prompts with each other's answers, from which KTO estimates a KL divergence."""

import numpy as np

from easydel_like.data.batches import Batches, Updates
from easydel_like.data.examples import Example
from easydel_like.data.packing import pack, row_length_for


class MismatchedBatches(Updates):
    """Follows batches that are the same in every epoch, and whose examples have one answer each.

    In the order of the data, each prompt of an update gets the answer before its own, and the
    first gets the last. So the pairing depends on neither the mesh nor the rows. An example that
    is alone in its update gets an answer from outside it.
    """

    def __init__(self, matched: Batches, sequence_len: int) -> None:
        examples = matched.examples
        assert examples.prompt_lengths is not None
        super().__init__(examples)
        self.steps_per_epoch = matched.steps_per_epoch
        self._prompt_lengths = examples.prompt_lengths
        self._updates = [
            np.sort(np.concatenate(matched.layout(step))) for step in range(self.steps_per_epoch)
        ]
        self._partners = np.roll(np.arange(len(examples)), 1)
        for members in self._updates:
            if len(members) > 1:
                self._partners[members] = np.roll(members, 1)

        whole = examples.prompt_lengths + examples.answer_lengths[self._partners]
        self._lengths = np.minimum(whole, sequence_len)
        _, own_length = matched.shape(1)
        longest = row_length_for(int(self._lengths.max(initial=1)))
        self._length = max(own_length, min(longest, sequence_len))

    def shape(self, total_steps: int) -> tuple[int, int]:
        steps = range(min(total_steps, self.steps_per_epoch))
        return max(len(self.layout(step)) for step in steps), self._length

    def _update_layout(self, step: int) -> list[np.ndarray]:
        members = self._updates[step % self.steps_per_epoch]
        rows = pack(self._lengths[members], self._length)
        return [members[rows.row(number)] for number in range(rows.row_count)]

    def _sequences(self, index: int) -> list[Example]:
        prompt = self.examples[index].input_ids[: self._prompt_lengths[index]]
        answer = self.examples.answer(self._partners[index])
        ids = np.concatenate([prompt, answer])[: self._lengths[index]]
        return [Example(ids, np.arange(len(ids)) >= max(len(prompt), 1))]

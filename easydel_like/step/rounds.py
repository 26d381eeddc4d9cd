"""Which prompts each round of an online run answers, and which updates the round serves."""

from typing import NamedTuple, Self

import numpy as np

from easydel_core.errors import UserError
from easydel_like.batching.batches import Batches
from easydel_like.config import RunConfig
from easydel_like.data import Examples


class RoundSize(NamedTuple):
    """A round is a set of completions that are drawn together."""

    samples: int  # of each prompt
    per_update: int  # completions
    updates: int = 1  # that share out the round
    iterations: int = 1  # how often each of them is made

    @classmethod
    def of(cls, config: RunConfig, per_update: int) -> Self:
        if not config.has_rewards:
            return cls(1, per_update)
        samples = config.samples_per_prompt
        size = config.generation_batch_size or per_update * (config.updates_per_generation or 1)
        if size % per_update:
            raise UserError(
                f"generation_batch_size is {size}, and an update takes {per_update} completions. "
                f"Make it a multiple of {per_update}."
            )
        if size % samples:
            raise UserError(
                f"A round has {size} completions, which num_generations ({samples}) does not "
                f"divide. Batch sizes count completions: make theirs a multiple of {samples}."
            )
        return cls(samples, per_update, size // per_update, config.num_iterations)

    @property
    def prompts(self) -> int:
        return self.per_update * self.updates // self.samples

    @property
    def steps(self) -> int:
        """The optimiser's steps that one round serves."""
        return self.updates * self.iterations


class PromptBatches(Batches):
    """The prompts of each step, which are those of its round. Each is a row of the layout."""

    def __init__(self, prompts: Examples, size: RoundSize, config: RunConfig) -> None:
        super().__init__(
            prompts,
            sequence_len=config.sequence_len,
            rows_per_update=size.prompts,
            packing=False,
            pad_to_sequence_len=True,
            shuffle=config.shuffle,
            seed=config.seed,
        )
        self._size = size
        # A short round would have other statistics, so the prompts that are left over wait.
        self._rounds_per_epoch = (
            len(prompts) // size.prompts if config.has_rewards else self.steps_per_epoch
        )
        self.steps_per_epoch = self._rounds_per_epoch * size.steps
        if len(prompts) and not self.steps_per_epoch:
            raise UserError(
                f"A round takes {size.prompts} prompts, and the data has {len(prompts)}. Add "
                "prompts, or lower the batch size."
            )

    def examples_in(self, step: int) -> int:
        return len(self.layout(step)) * self._size.samples // self._size.updates

    def _update_layout(self, step: int) -> list[np.ndarray]:
        epoch, number = divmod(step // self._size.steps, self._rounds_per_epoch)
        first = number * self._size.prompts
        return list(self._order(epoch)[first : first + self._size.prompts, None])

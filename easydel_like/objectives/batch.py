"""A batch as an objective sees it."""

import math
from collections.abc import Iterable
from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from easydel_core.errors import UserError, did_you_mean
from easydel_like.data.example import WEIGHT
from easydel_like.models.tokens import Tokens

SHORTEST_SEQUENCE = 2  # a token, and one to predict


@jax.tree_util.register_pytree_node_class
class Numbers(dict[str, Array]):
    """A dict of the groups' numbers that says where a missing one has to come from."""

    def __missing__(self, name: str) -> Array:
        hint = did_you_mean(name, self) or " Return it in a Group from the objective's examples."
        raise UserError(f"The groups have no number {name!r}.{hint}")

    def tree_flatten(self) -> tuple[list[Array], tuple[str, ...]]:
        names = tuple(sorted(self))
        return [self[name] for name in names], names

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], arrays: Iterable[Array]) -> "Numbers":
        return cls(zip(names, arrays, strict=True))


@struct.dataclass
class TokenBatch:
    """Rows of tokens. A row may hold several groups, and their sequences do not see each other.

    Each array has a value for each position. Positions may be reordered along a row, so do not
    shift or slice them: `targets` and `mask` are shifted already. Where answers
    have one prompt, a sequence may leave out its start, and see that of an earlier one.

    Attributes:
      tokens: The model's input. `tokens.position` counts from the start of each sequence.
      targets: The token that each position predicts.
      mask: 1 where that token is supervised, and 0 elsewhere and on padding.
      segment_ids: Numbers a row's sequences from 1, with 0 on padding.
      numbers: The numbers of `Group`, by name, repeated at each of the group's positions.
      group_size: The sequences in a group.

    Example:
      >>> totals = batch.sum_per_sequence(models.policy(batch).log_probs())
      >>> margins = (totals[..., 0] - totals[..., 1]) * batch.group_mask
    """

    tokens: Tokens
    targets: Int[Array, "*rows length"]
    mask: Float[Array, "*rows length"]
    segment_ids: Int[Array, "*rows length"]
    numbers: dict[str, Float[Array, "*rows length"]]
    group_size: int = struct.field(pytree_node=False, default=1)

    def sum_per_sequence(
        self, values: Float[Array, "*rows length"]
    ) -> Float[Array, "*rows groups group_size"]:
        """Adds up a value over each sequence's positions.

        Args:
          values: A number for each position, such as its log-probability.

        Returns:
          The sums, in the order of each group's sequences. There is room for as many groups as a
          row could hold; `group_mask` says which are real, and the rest are 0.
        """
        *rows, length = self.segment_ids.shape
        groups = math.ceil(length / (SHORTEST_SEQUENCE * self.group_size))
        sum_row = partial(jax.ops.segment_sum, num_segments=1 + groups * self.group_size)
        sums = jax.vmap(sum_row)(
            values.astype(jnp.float32).reshape(-1, length), self.segment_ids.reshape(-1, length)
        )
        return sums[:, 1:].reshape(*rows, groups, self.group_size)

    @property
    def weights(self) -> Float[Array, "*rows length"]:
        """`mask`, times any weight that the data gives the target's row or message."""
        if WEIGHT not in self.numbers:
            return self.mask
        return self.mask * self.numbers[WEIGHT]

    @property
    def place_in_group(self) -> Int[Array, "*rows length"]:
        """Which of its group's sequences each position belongs to, from 0."""
        return (self.segment_ids - 1) % self.group_size

    @property
    def group_mask(self) -> Float[Array, "*rows groups"]:
        """1 for each real group, and 0 for the unused places beside them."""
        return (self._group_lengths > 0).astype(jnp.float32)

    def group_number(self, name: str) -> Float[Array, "*rows groups"]:
        """Returns one of the groups' numbers once for each group, and 0 in the unused places.

        Args:
          name: Its key in `Group.numbers`.
        """
        return self.sum_per_sequence(self.numbers[name] * self.sequence_starts)[..., 0]

    @property
    def sequence_starts(self) -> Float[Array, "*rows length"]:
        """1 at the first position of each sequence, and 0 elsewhere and on padding."""
        tokens = self.tokens
        is_first = tokens.position == 0 if tokens.gap is None else tokens.index == tokens.gap.end
        return (is_first & (self.segment_ids > 0)).astype(jnp.float32)

    def at_positions(
        self, values: Float[Array, "*rows groups group_size"]
    ) -> Float[Array, "*rows length"]:
        """Repeats each sequence's value at its positions. Padding gets the row's first value.

        Args:
          values: A number for each sequence, laid out as `sum_per_sequence` does.
        """
        by_sequence = values.reshape(*values.shape[:-2], -1)
        return jnp.take_along_axis(by_sequence, jnp.maximum(self.segment_ids - 1, 0), axis=-1)

    @property
    def _group_lengths(self) -> Float[Array, "*rows groups"]:
        return self.sum_per_sequence(jnp.ones_like(self.mask)).sum(-1)

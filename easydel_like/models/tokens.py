"""A batch as the decoder sees it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from easydel_core import noise


class Tokens(NamedTuple):
    """Every field is [batch, length] and speaks of one token, so rows can be reordered or cut anywhere."""

    ids: jax.Array
    index: jax.Array  # type: ignore[assignment]  # its place in the row
    position: jax.Array  # its place in its example
    example_length: jax.Array  # 0 for padding
    seeds: jax.Array | None = None  # None turns dropout off

    @classmethod
    def of(cls, ids: jax.Array, segment_ids: jax.Array, seeds: jax.Array | None = None) -> "Tokens":
        """`segment_ids` numbers the examples in a row, with 0 for padding. A padding token sees only itself."""
        index = lax.broadcasted_iota(jnp.int32, ids.shape, 1)
        padding = segment_ids == 0
        is_first = padding | (segment_ids != jnp.roll(segment_ids, 1, axis=1))
        is_last = padding | (segment_ids != jnp.roll(segment_ids, -1, axis=1))
        first = lax.cummax(jnp.where(is_first, index, 0), axis=1)
        last = lax.cummin(jnp.where(is_last, index, ids.shape[1] - 1), axis=1, reverse=True)
        return cls(ids, index, index - first, jnp.where(padding, 0, last - first + 1), seeds)

    def fold(self, value: jax.Array | int) -> "Tokens":
        """The same tokens with seeds for another use of dropout."""
        return self if self.seeds is None else self._replace(seeds=noise.fold(self.seeds, value))

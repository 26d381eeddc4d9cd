"""Attention's cache in generation, and the attention of one new token to it."""

import dataclasses
import math
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from easydel_core.kernels import decode
from easydel_core.kernels.common import MASKED, capped
from easydel_core.kernels.decode import Columns, PerRow, Stack
from easydel_core.mesh import constrain, layout, per_device

MOST_PARTS = 4
SHORTEST_PART = 48
LAYER_AXES = ("batch", "heads", None, None)
Entries = Float[Array, "batch tokens heads width"]


@struct.dataclass
class TokenRing:
    """An entry for each of a row's last tokens. The token at position p lies in slot p % slots.

    An entry holds a key and a value side by side, so that narrow heads fill a TPU's registers. In
    decoding, `array` is that of a whole stack of layers, so that only the new token is written.
    """

    array: Float[Array, "*layers batch heads slots width"]
    layer: Int[Array, ""] | None = None

    @classmethod
    def empty(cls, batch: int, heads: int, slots: int, width: int, dtype: DTypeLike) -> Self:
        return cls(constrain(jnp.zeros((batch, heads, slots, width), dtype), LAYER_AXES))

    def of_prompts(self, entries: Entries, position: Int[Array, "batch tokens"]) -> Self:
        """Returns one layer's ring after prompts that are padded on the left."""
        index = entries.shape[1] - 1 - _ages(position[:, -1], self.array.shape[-2])
        kept = jnp.take_along_axis(entries, jnp.maximum(index, 0)[:, :, None, None], axis=1)
        return dataclasses.replace(self, array=constrain(kept.swapaxes(1, 2), LAYER_AXES))

    def with_token(self, entries: Entries, position: PerRow, *, pallas: bool) -> Self:
        """Returns the ring after one more token of each row."""
        of_stack = layout(self.array.shape, (None, *LAYER_AXES))
        _, rows, heads, *_ = of_stack
        in_specs = (of_stack, PartitionSpec(), PartitionSpec(rows), PartitionSpec(rows, heads))
        write = per_device(decode.write if pallas else _write, in_specs, of_stack)
        slot = position % self.array.shape[-2]
        return dataclasses.replace(self, array=write(self.array, self.layer, slot, entries[:, 0]))

    def alone(self) -> Self:
        """Returns a copy of this layer's part, which loops over other layers can carry."""
        assert self.layer is not None
        return type(self)(lax.dynamic_index_in_dim(self.array, self.layer), jnp.int32(0))

    def attend(
        self,
        q: Float[Array, "batch 1 query_heads depth"],
        position: PerRow,
        reach: PerRow,
        *,
        keys: Columns,
        values: Columns,
        soft_cap: float | None = None,
        sinks: Float[Array, " query_heads"] | None = None,
        chosen: Bool[Array, "batch slots"] | None = None,
        pallas: bool = False,
    ) -> Float[Array, "batch 1 query_heads value_depth"]:
        """Computes `softmax(q @ k.T) @ v` for each row's newest token, which the ring holds.

        Args:
          q: The queries, already scaled.
          position: Each row's newest token's.
          reach: How many tokens before it that token sees.
          keys: Which columns of an entry are its key.
          values: Which are its value.
          soft_cap: If given, scores are `soft_cap * tanh(scores / soft_cap)`.
          sinks: For each head, a logit that joins the softmax's denominator.
          chosen: If given, only these slots are seen. The Pallas kernel has no such mask.
          pallas: Whether to use the Pallas kernel.
        """
        batch, _, query_heads, depth = q.shape
        grouped = q.reshape(batch, self.array.shape[2], -1, depth)
        if sinks is None:
            sinks = jnp.full(query_heads, MASKED)
        # Where `tp` does not divide the key heads, it splits each one's queries.
        of_queries = layout(grouped.shape, ("batch", "heads", "heads", None))
        rows, heads, members, _ = of_queries
        per_row = PartitionSpec(rows)
        in_specs = (
            of_queries,
            PartitionSpec(None, rows, heads),
            PartitionSpec(),
            per_row,
            per_row,
            PartitionSpec(heads, members),
        )
        kernel = decode.attend if pallas and chosen is None else _attend
        local = partial(kernel, keys=keys, values=values, soft_cap=soft_cap)
        sinks = sinks.reshape(grouped.shape[1:3])
        operands = (grouped, self.array, self.layer, position, reach, sinks)
        masks = () if chosen is None else (chosen,)
        attend = per_device(local, (*in_specs, *[per_row] * len(masks)), of_queries)
        return attend(*operands, *masks).reshape(batch, 1, query_heads, -1)


def _ages(position: PerRow, slots: int) -> Int[Array, "batch slots"]:
    """Returns how many tokens ago each slot was written, or over `position` if it never was."""
    return (position[:, None] - jnp.arange(slots)) % slots


# The kernels' plain references.


def _write(stack: Stack, layer: Array, slot: PerRow, entries: Array) -> Stack:
    where = stack.at[layer, jnp.arange(len(slot)), :, slot]
    return where.set(entries, indices_are_sorted=True, unique_indices=True)


def _attend(
    q: Array,
    stack: Stack,
    layer: Array,
    position: PerRow,
    reach: PerRow,
    sinks: Array,
    chosen: Array | None = None,
    *,
    keys: Columns,
    values: Columns,
    soft_cap: float | None,
) -> Array:
    slots = stack.shape[-2]
    dot = partial(jnp.einsum, preferred_element_type=jnp.float32)

    def attend_to_first(count: int) -> Array:
        entries = lax.dynamic_index_in_dim(stack, layer, keepdims=False)[:, :, :count]
        scores = capped(dot("bhgd,bhsd->bhgs", q, entries[..., slice(*keys)]), soft_cap)
        is_visible = _ages(position, slots)[:, :count] <= reach[:, None]
        if chosen is not None:
            is_visible &= chosen[:, :count]
        scores = jnp.where(is_visible[:, None, None], scores, MASKED)
        log_sum = jnp.logaddexp(jax.nn.logsumexp(scores, -1), sinks)
        weights = jnp.exp(scores - log_sum[..., None]).astype(q.dtype)
        return dot("bhgs,bhsd->bhgd", weights, entries[..., slice(*values)]).astype(q.dtype)

    # Only the part that some row has reached is read.
    part = max(math.ceil(slots / MOST_PARTS), SHORTEST_PART)
    branches = [partial(attend_to_first, start + part) for start in range(0, slots, part)]
    return lax.switch(position.max() // part, branches)

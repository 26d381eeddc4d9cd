"""What the attention kernels share: their operands, the mask rule, and which blocks to skip."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# Inside the kernels, heads come before tokens. Queries are already scaled. The values, and so the
# output, may have another depth than the queries and keys.
QueryArray: TypeAlias = Float[Array, "batch heads queries depth"]
KeyValueArray: TypeAlias = Float[Array, "batch kv_heads keys depth"]
KeyIndices: TypeAlias = Int[Array, "batch keys"]  # each key's index in its row
QueryStatistic: TypeAlias = Float[Array, "batch heads queries"]
Sinks: TypeAlias = Float[Array, " heads"]  # logits that join each softmax, and have no value

HEAD_STRIDE = 0x2545F491  # head h adds h * HEAD_STRIDE to a query's dropout seed


class Gap(NamedTuple):
    """For each token, a half-open range of indices inside its example that it does not see.

    Answers that follow one shared prompt have the earlier answers as their gap. A token whose
    `start` equals its `end` has none. Where all of a row's prompts share their opening too, the
    groups between that and the token's own prompt are an `earlier` gap.
    """

    start: Int[Array, "batch queries"]
    end: Int[Array, "batch queries"]
    earlier: "Gap | None" = None


def gaps_in(gap: Gap | None) -> list[Gap]:
    """Returns a gap and those before it, the nearest first."""
    return [] if gap is None else [gap, *gaps_in(gap.earlier)]


class Queries(NamedTuple):
    """Each query's mask and dropout seed.

    A query sees the keys whose index is from `first` to `last`, both included, but for those in its
    gap. That one rule covers causality, packing, sliding windows, shared prompts and images.
    With a `choice`, which only `blockwise` takes, it sees only those of them that are chosen.
    """

    first: Int[Array, "batch queries"]
    last: Int[Array, "batch queries"]
    seeds: Int[Array, "batch queries"]
    gap: Gap | None = None
    choice: Int[Array, "batch queries count"] | None = None  # as in `easydel_core.choosing`

    def see(self, keys: Int[Array, "..."]) -> Bool[Array, "..."]:
        """Returns the mask for key indices that broadcast against the fields."""
        visible = (self.first <= keys) & (keys <= self.last)
        for gap in gaps_in(self.gap):
            visible &= (keys < gap.start) | (gap.end <= keys)
        return visible

    def map(self, function: Callable[[Array], Array]) -> "Queries":
        """Applies a function to each of its arrays."""
        return jax.tree.map(function, self)


@dataclasses.dataclass(frozen=True)
class Options:
    """The settings that an attention kernel is compiled for."""

    block_q: int
    block_k: int
    soft_cap: float | None = None
    dropout: float = 0.0
    interpret: bool = False
    unit: int = 1  # the keys in a unit of a choice


class Gradients(NamedTuple):
    """The gradients of attention's three inputs."""

    q: QueryArray
    k: KeyValueArray
    v: KeyValueArray


class BlockKernel(Protocol):
    """The two passes of attention, as the modules `blockwise` and `flash` provide them."""

    def forward(
        self,
        q: QueryArray,
        k: KeyValueArray,
        v: KeyValueArray,
        queries: Queries,
        keys: KeyIndices,
        options: Options,
    ) -> tuple[QueryArray, QueryStatistic]:
        """Returns the output, and the log-sum-exp of each query's scores."""

    def backward(
        self,
        q: QueryArray,
        k: KeyValueArray,
        v: KeyValueArray,
        queries: Queries,
        keys: KeyIndices,
        lse: QueryStatistic,
        delta: QueryStatistic,
        d_out: QueryArray,
        options: Options,
    ) -> Gradients:
        """Returns the gradients that flow through these keys.

        The log-sum-exp `lse` and `delta = sum(out * d_out, -1)` may cover more keys than these,
        as they do in a ring.
        """


class Span(NamedTuple):
    """Half-open ranges of block numbers."""

    starts: Int[Array, "..."]
    ends: Int[Array, "..."]


def output_shape(q: QueryArray, v: KeyValueArray) -> tuple[int, ...]:
    """Returns the shape of attention's result, which has the depth of the values."""
    return (*q.shape[:-1], v.shape[-1])


def assert_operands(
    q: QueryArray,
    k: KeyValueArray,
    v: KeyValueArray,
    queries: Queries,
    keys: KeyIndices,
    options: Options,
) -> None:
    """Checks what every kernel assumes. A TPU reads a block past an array's end in silence."""
    chex.assert_rank([q, k, v], 4)
    batch, heads, length, depth = q.shape
    kv_heads = k.shape[1]
    chex.assert_shape(k, (batch, kv_heads, keys.shape[1], depth))
    chex.assert_shape(v, (batch, kv_heads, keys.shape[1], None))
    chex.assert_shape(jax.tree.leaves(queries), (batch, length, ...))
    chex.assert_shape(keys, (batch, None))
    chex.assert_type([k, v], q.dtype)
    chex.assert_type(jax.tree.leaves((queries, keys)), int)
    chex.assert_is_divisible(heads, kv_heads)
    chex.assert_is_divisible(length, options.block_q)
    chex.assert_is_divisible(keys.shape[1], options.block_k)


def live_blocks(
    queries: Queries, keys: KeyIndices, block_q: int, block_k: int
) -> Bool[Array, "batch query_blocks key_blocks"]:
    """Marks the pairs of blocks that need computing. In the others, no query sees any key."""
    blocks, lowest, highest = _in_blocks(queries, keys, block_q, block_k)
    if blocks.gap is None:
        return (lowest <= blocks.last.max(-1)) & (blocks.first.min(-1) <= highest)
    # Neighbours' gaps can lie far apart, so each query is asked by itself.
    low = jnp.maximum(blocks.first, lowest[..., None])
    high = jnp.minimum(blocks.last, highest[..., None])
    for gap in gaps_in(blocks.gap):
        high = jnp.where((gap.start <= high) & (high < gap.end), gap.start - 1, high)
    return (low <= high).any(-1)


def unmasked_blocks(
    queries: Queries, keys: KeyIndices, block_q: int, block_k: int
) -> Bool[Array, "batch query_blocks key_blocks"]:
    """Marks pairs of blocks in which every query sees every key."""
    blocks, lowest, highest = _in_blocks(queries, keys, block_q, block_k)
    unmasked = (blocks.first.max(-1) <= lowest) & (highest <= blocks.last.min(-1))
    for start, end, _ in gaps_in(blocks.gap):
        is_clear = (highest < start.min(-1)) | (end.max(-1) <= lowest)
        unmasked &= is_clear | (start == end).all(-1)
    return unmasked


def _in_blocks(
    queries: Queries, keys: KeyIndices, block_q: int, block_k: int
) -> tuple[Queries, Int[Array, "batch 1 key_blocks"], Int[Array, "batch 1 key_blocks"]]:
    """Returns the queries as [batch, blocks, 1, block_q], and each key block's extreme indices."""
    batch = len(keys)
    keys = keys.reshape(batch, 1, -1, block_k)
    blocks = queries._replace(choice=None).map(lambda field: field.reshape(batch, -1, 1, block_q))
    return blocks, keys.min(-1), keys.max(-1)


def span(live: Bool[Array, "... blocks"]) -> Span:
    """Finds the range that holds the true entries of the last axis. It is empty if none is."""
    starts = live.argmax(-1)
    ends = jnp.where(live.any(-1), live.shape[-1] - live[..., ::-1].argmax(-1), 0)
    return Span(starts, ends)

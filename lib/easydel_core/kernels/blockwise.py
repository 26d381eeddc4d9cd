"""Attention block by block in plain `jax.numpy`: the reference for `flash`.

The forward pass is an online softmax. A block of queries walks over the blocks of keys that it
sees, and keeps a running max of its scores, a sum of exponentials and a weighted sum of values.
When the max grows, both sums are rescaled. The backward pass computes each tile of scores again,
and gets its softmax from the saved log-sum-exp. So memory is linear in the length.

In einsum patterns, b is the batch, h a key head, g one of the query heads that share it, q a
query, k a key and d the depth.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from easydel_core import noise
from easydel_core.choosing import as_mask
from easydel_core.kernels.blocks import (
    HEAD_STRIDE,
    Gradients,
    KeyIndices,
    KeyValueArray,
    Options,
    Queries,
    QueryArray,
    QueryStatistic,
    Sinks,
    assert_operands,
    live_blocks,
    output_shape,
)
from easydel_core.kernels.common import MASKED, capped, through_cap
from easydel_core.precision import precision_for

GroupedQueries: TypeAlias = Float[Array, "batch kv_heads group queries depth"]
BlockNumber: TypeAlias = Int[Array, ""]


class _Tile(NamedTuple):
    """Some queries against some keys."""

    scores: Float[Array, "batch kv_heads group queries keys"]  # capped, but not masked
    visible: Bool[Array, "batch 1 1 queries keys"]
    dropout_factor: Float[Array, "batch kv_heads group queries keys"] | float


class _OnlineSoftmax(NamedTuple):
    """The state of a block of queries. Both sums are relative to `exp(max_score)`."""

    weighted_values: GroupedQueries
    max_score: Float[Array, "batch kv_heads group queries 1"]
    sum_exp: Float[Array, "batch kv_heads group queries 1"]


class _KeyValueGradients(NamedTuple):
    """Running sums, kept transposed, which spares a CPU from transposing each tile."""

    k: Float[Array, "key_blocks batch kv_heads depth block_k"]
    v: Float[Array, "key_blocks batch kv_heads depth block_k"]


class _Visits(NamedTuple):
    """The blocks of keys that each block of queries sees something of."""

    key_blocks: Int[Array, "query_blocks key_blocks"]  # those come first, in order
    counts: Int[Array, " query_blocks"]


def _visits(queries: Queries, keys: KeyIndices, options: Options) -> _Visits:
    live = live_blocks(queries, keys, options.block_q, options.block_k).any(0)
    return _Visits(jnp.argsort(~live, stable=True), live.sum(-1))


def whole(
    q: QueryArray,
    k: KeyValueArray,
    v: KeyValueArray,
    queries: Queries,
    keys: KeyIndices,
    options: Options,
    sinks: Sinks | None = None,
) -> QueryArray:
    """Computes vanilla attention, with all scores at once."""
    tile = _tile(_grouped(q, k.shape[1]), k, queries, keys, options)
    scores = jnp.where(tile.visible, tile.scores, MASKED)
    weights = jax.nn.softmax(scores)
    if sinks is not None:
        lse = jax.nn.logsumexp(scores, -1, keepdims=True)
        weights *= jax.nn.sigmoid(lse - sinks.reshape(k.shape[1], -1, 1, 1))  # the keys' share
    out = _dot("bhgqk,bhkd->bhgqd", weights * tile.dropout_factor, v)
    return out.reshape(output_shape(q, v)).astype(q.dtype)


def forward(
    q: QueryArray,
    k: KeyValueArray,
    v: KeyValueArray,
    queries: Queries,
    keys: KeyIndices,
    options: Options,
) -> tuple[QueryArray, QueryStatistic]:
    """Computes the output, and the log-sum-exp of each query's scores."""
    assert_operands(q, k, v, queries, keys, options)
    kv_heads = k.shape[1]
    block_q = options.block_q
    block_k = options.block_k
    visits = _visits(queries, keys, options)

    def query_block(i: BlockNumber) -> tuple[Array, Array]:
        q_i = _block(_grouped(q, kv_heads), i, block_q, axis=3)
        tile_with = _tiles_of(q_i, i, queries, keys, options)

        def key_block(visit: BlockNumber, state: _OnlineSoftmax) -> _OnlineSoftmax:
            j = visits.key_blocks[i, visit]
            k_j = _block(k, j, block_k, axis=2)
            tile = tile_with(k_j, j)
            scores = jnp.where(tile.visible, tile.scores, MASKED)
            max_score = jnp.maximum(state.max_score, scores.max(-1, keepdims=True))
            weights = jnp.exp(scores - max_score)
            rescale = jnp.exp(state.max_score - max_score)
            earlier_values = rescale * state.weighted_values
            kept_weights = weights * tile.dropout_factor
            values = _dot("bhgqk,bhkd->bhgqd", kept_weights, _block(v, j, block_k, axis=2))
            return _OnlineSoftmax(
                weighted_values=earlier_values + values,
                max_score=max_score,
                sum_exp=rescale * state.sum_exp + weights.sum(-1, keepdims=True),
            )

        # The sum starts at 1, so that a block with no keys to visit does not divide by zero.
        # The first real score rescales that 1 to nothing.
        ones = jnp.ones((*q_i.shape[:-1], 1))
        zeros = jnp.zeros(output_shape(q_i, v))
        empty = _OnlineSoftmax(zeros, max_score=MASKED * ones, sum_exp=ones)
        state = lax.fori_loop(0, visits.counts[i], key_block, empty)
        out_i = (state.weighted_values / state.sum_exp).astype(q.dtype)
        return out_i, state.max_score + jnp.log(state.sum_exp)

    out, lse = lax.map(query_block, jnp.arange(len(visits.counts)))
    return _joined(out, output_shape(q, v)), _joined(lse, q.shape[:-1])


def backward(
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
    """Computes the gradients of q, k and v, as `BlockKernel.backward` describes."""
    assert_operands(q, k, v, queries, keys, options)
    chex.assert_shape([lse, delta], q.shape[:-1])
    chex.assert_shape(d_out, output_shape(q, v))
    kv_heads = k.shape[1]
    block_q = options.block_q
    block_k = options.block_k
    visits = _visits(queries, keys, options)

    def add_to_block(total: Array, j: BlockNumber, part: Array) -> Array:
        return lax.dynamic_update_index_in_dim(total, total[j] + part, j, axis=0)

    def zeros_for(x: KeyValueArray) -> Array:
        return jnp.zeros((x.shape[2] // block_k, *x.shape[:2], x.shape[3], block_k))

    def shaped_as(x: KeyValueArray, total: Array) -> KeyValueArray:
        return jnp.moveaxis(total.mT, 0, 2).reshape(x.shape).astype(x.dtype)

    def query_block(
        d_kv: _KeyValueGradients, i: BlockNumber
    ) -> tuple[_KeyValueGradients, GroupedQueries]:
        q_i, d_out_i, lse_i, delta_i = (
            _block(_grouped(x, kv_heads), i, block_q, axis=3) for x in (q, d_out, lse, delta)
        )
        tile_with = _tiles_of(q_i, i, queries, keys, options)

        def key_block(
            visit: BlockNumber, sums: tuple[GroupedQueries, _KeyValueGradients]
        ) -> tuple[GroupedQueries, _KeyValueGradients]:
            d_q_i, d_kv = sums
            j = visits.key_blocks[i, visit]
            k_j = _block(k, j, block_k, axis=2)
            v_j = _block(v, j, block_k, axis=2)
            tile = tile_with(k_j, j)
            weights = jnp.where(tile.visible, jnp.exp(tile.scores - lse_i[..., None]), 0)
            d_weights = _dot("bhgqd,bhkd->bhgqk", d_out_i, v_j) * tile.dropout_factor
            d_capped = weights * (d_weights - delta_i[..., None])
            d_scores = through_cap(d_capped, tile.scores, options.soft_cap)
            d_q_i += _dot("bhgqk,bhkd->bhgqd", d_scores, k_j)
            d_k_j = _dot("bhgqd,bhgqk->bhdk", q_i, d_scores.astype(q.dtype))
            d_k = add_to_block(d_kv.k, j, d_k_j)
            kept_weights = (weights * tile.dropout_factor).astype(q.dtype)
            d_v = add_to_block(d_kv.v, j, _dot("bhgqd,bhgqk->bhdk", d_out_i, kept_weights))
            return d_q_i, _KeyValueGradients(d_k, d_v)

        d_q_i, d_kv = lax.fori_loop(0, visits.counts[i], key_block, (jnp.zeros(q_i.shape), d_kv))
        return d_kv, d_q_i.astype(q.dtype)

    zeros = _KeyValueGradients(zeros_for(k), zeros_for(v))
    d_kv, d_q = lax.scan(query_block, zeros, jnp.arange(len(visits.counts)))
    return Gradients(_joined(d_q, q.shape), shaped_as(k, d_kv.k), shaped_as(v, d_kv.v))


def _tiles_of(
    q_i: GroupedQueries, i: BlockNumber, queries: Queries, keys: KeyIndices, options: Options
) -> Callable[[KeyValueArray, BlockNumber], _Tile]:
    """Returns what gives a block of queries its tile with a block of keys."""
    queries = queries.map(lambda field: _block(field, i, options.block_q, axis=1))
    chosen = None
    if queries.choice is not None:  # the keys are then a whole row's, in order
        chosen = as_mask(queries.choice, keys.shape[1], options.unit)[:, None, None]

    def tile_with(k_j: KeyValueArray, j: BlockNumber) -> _Tile:
        keys_j = _block(keys, j, options.block_k, axis=1)
        tile = _tile(q_i, k_j, queries._replace(choice=None), keys_j, options)
        if chosen is None:
            return tile
        return tile._replace(visible=tile.visible & _block(chosen, j, options.block_k, axis=4))

    return tile_with


def _tile(
    q: GroupedQueries, k: KeyValueArray, queries: Queries, keys: KeyIndices, options: Options
) -> _Tile:
    queries = queries.map(lambda field: field[:, None, None, :, None])
    keys = keys[:, None, None, None, :]
    dropout_factor: Array | float = 1.0
    if options.dropout:
        kv_heads, group = q.shape[1:3]
        heads = jnp.arange(kv_heads * group).reshape(kv_heads, group, 1, 1)
        seeds = queries.seeds + heads * HEAD_STRIDE
        dropout_factor = noise.dropout_factor(seeds, keys, options.dropout)
    scores = capped(_dot("bhgqd,bhkd->bhgqk", q, k), options.soft_cap)
    return _Tile(scores, queries.see(keys), dropout_factor)


def _dot(pattern: str, x: Array, y: Array) -> Array:
    """Multiplies in the dtype of `y`, and accumulates in float32."""
    with precision_for(y.dtype):
        return jnp.einsum(pattern, x.astype(y.dtype), y, preferred_element_type=jnp.float32)


def _grouped(
    x: Float[Array, "batch heads *rest"], kv_heads: int
) -> Float[Array, "batch kv_heads group *rest"]:
    """Groups the query heads by the key head that they share."""
    return x.reshape(x.shape[0], kv_heads, -1, *x.shape[2:])


def _block(x: Array, number: BlockNumber, size: int, axis: int) -> Array:
    return lax.dynamic_slice_in_dim(x, number * size, size, axis)


def _joined(
    blocks: Float[Array, "blocks batch kv_heads group block_q depth"], shape: tuple[int, ...]
) -> Array:
    """Joins the results of the query blocks, and undoes the grouping of heads."""
    return jnp.moveaxis(blocks, 0, 3).reshape(shape)

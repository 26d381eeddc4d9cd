"""Attention block by block in plain `jax.numpy`: the twin of `flash`, with memory linear in length.

Queries are [batch, heads, queries, depth] and already scaled; keys and values are [batch, kv_heads, keys, depth].
"""

import dataclasses
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import lax

from easydel_core import noise
from easydel_core.precision import precision_for

MASKED = -1e30  # finite, so that a query which sees nothing in one block gives no NaN
HEAD_STRIDE = 0x2545F491


class Queries(NamedTuple):
    """A query sees the keys whose index is from `first` to `last`: causality, packing and windows in one rule."""

    first: jax.Array
    last: jax.Array
    seeds: jax.Array  # for dropout; head h adds h * HEAD_STRIDE

    def see(self, keys: jax.Array) -> jax.Array:
        return (self.first <= keys) & (keys <= self.last)


@dataclasses.dataclass(frozen=True)
class Options:
    block_q: int
    block_k: int
    soft_cap: float | None = None
    dropout: float = 0.0
    interpret: bool = False


def assert_operands(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Queries,
    keys: jax.Array,
    options: Options,
) -> None:
    """What every block kernel assumes. On a TPU, a block past an array's end is read in silence."""
    chex.assert_rank([q, k, v], 4)
    batch, heads, length, depth = q.shape
    chex.assert_shape([k, v], (batch, k.shape[1], keys.shape[1], depth))
    chex.assert_shape(list(queries), (batch, length))
    chex.assert_shape(keys, (batch, None))
    chex.assert_type([k, v], q.dtype)
    chex.assert_type([*queries, keys], int)
    chex.assert_is_divisible(heads, k.shape[1])
    chex.assert_is_divisible(length, options.block_q)
    chex.assert_is_divisible(keys.shape[1], options.block_k)


def live_blocks(queries: Queries, keys: jax.Array, block_q: int, block_k: int) -> jax.Array:
    """bool [batch, query blocks, key blocks]: false where no query can see any key."""
    batch = keys.shape[0]
    first = queries.first.reshape(batch, -1, 1, block_q).min(-1)
    last = queries.last.reshape(batch, -1, 1, block_q).max(-1)
    keys = keys.reshape(batch, 1, -1, block_k)
    return (keys.min(-1) <= last) & (first <= keys.max(-1))


def span(live: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The start and end of the true entries along the last axis; equal if there are none."""
    return live.argmax(-1), jnp.where(live.any(-1), live.shape[-1] - live[..., ::-1].argmax(-1), 0)


def capped(scores: jax.Array, soft_cap: float | None) -> jax.Array:
    return scores if soft_cap is None else jnp.tanh(scores / soft_cap) * soft_cap


def through_cap(gradient: jax.Array, capped_scores: jax.Array, soft_cap: float | None) -> jax.Array:
    return gradient if soft_cap is None else gradient * (1 - jnp.square(capped_scores / soft_cap))


def _grouped(x: jax.Array, kv_heads: int) -> jax.Array:
    return x.reshape(x.shape[0], kv_heads, -1, *x.shape[2:])


def _dot(pattern: str, x: jax.Array, y: jax.Array) -> jax.Array:
    with precision_for(y.dtype):
        return jnp.einsum(pattern, x.astype(y.dtype), y, preferred_element_type=jnp.float32)


def _tile(
    q: jax.Array, k: jax.Array, queries: Queries, keys: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array, jax.Array | float]:
    """Capped scores, their mask and dropout's factors, [batch, kv_heads, group, queries, keys]."""
    queries = Queries(*(field[:, None, None, :, None] for field in queries))
    keys = keys[:, None, None, None, :]
    kept: jax.Array | float = 1.0
    if options.dropout:
        heads = jnp.arange(q.shape[1] * q.shape[2]).reshape(*q.shape[1:3], 1, 1)
        kept = noise.dropout_factor(queries.seeds + heads * HEAD_STRIDE, keys, options.dropout)
    return capped(_dot("bhgqd,bhkd->bhgqk", q, k), options.soft_cap), queries.see(keys), kept


def whole(q: jax.Array, k: jax.Array, v: jax.Array, queries: Queries, keys: jax.Array, options: Options) -> jax.Array:
    """Vanilla attention, with all scores at once."""
    scores, visible, kept = _tile(_grouped(q, k.shape[1]), k, queries, keys, options)
    weights = jax.nn.softmax(jnp.where(visible, scores, MASKED)) * kept
    return _dot("bhgqk,bhkd->bhgqd", weights, v).reshape(q.shape).astype(q.dtype)


def _block(x: jax.Array, number: jax.Array, size: int, axis: int) -> jax.Array:
    return lax.dynamic_slice_in_dim(x, number * size, size, axis)


def _joined(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return jnp.moveaxis(blocks, 0, 3).reshape(shape)


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, queries: Queries, keys: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array]:
    """The output, and each query's log-sum-exp."""
    assert_operands(q, k, v, queries, keys, options)
    block_q, block_k = options.block_q, options.block_k
    starts, ends = span(live_blocks(queries, keys, block_q, block_k).any(0))

    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        q_i = _block(_grouped(q, k.shape[1]), i, block_q, 3)
        queries_i = Queries(*(_block(field, i, block_q, 1) for field in queries))

        def key_block(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            out, peak, total = carry
            scores, visible, kept = _tile(
                q_i, _block(k, j, block_k, 2), queries_i, _block(keys, j, block_k, 1), options
            )
            scores = jnp.where(visible, scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            out = fade * out + _dot("bhgqk,bhkd->bhgqd", weights * kept, _block(v, j, block_k, 2))
            return out, new_peak, fade * total + weights.sum(-1, keepdims=True)

        column = jnp.ones((*q_i.shape[:-1], 1))
        out, peak, total = lax.fori_loop(starts[i], ends[i], key_block, (jnp.zeros(q_i.shape), MASKED * column, column))
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, lse = lax.map(query_block, jnp.arange(len(starts)))
    return _joined(out, q.shape), _joined(lse, q.shape[:-1])


def backward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Queries,
    keys: jax.Array,
    lse: jax.Array,
    delta: jax.Array,
    d_out: jax.Array,
    options: Options,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The gradients of q, k and v. `lse` and `delta = sum(out * d_out)` may cover more keys than these."""
    assert_operands(q, k, v, queries, keys, options)
    chex.assert_shape([lse, delta], q.shape[:-1])
    chex.assert_equal_shape([q, d_out])
    block_q, block_k = options.block_q, options.block_k
    starts, ends = span(live_blocks(queries, keys, block_q, block_k).any(0))

    def add_block(total: jax.Array, j: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(total, _block(total, j, block_k, 3) + part, j * block_k, 3)

    def query_block(d_kv: Any, i: jax.Array) -> tuple[Any, jax.Array]:
        q_i, d_out_i, lse_i, delta_i = (_block(_grouped(x, k.shape[1]), i, block_q, 3) for x in (q, d_out, lse, delta))
        queries_i = Queries(*(_block(field, i, block_q, 1) for field in queries))

        def key_block(j: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            d_q, d_k, d_v = carry
            k_j, v_j = _block(k, j, block_k, 2), _block(v, j, block_k, 2)
            scores, visible, kept = _tile(q_i, k_j, queries_i, _block(keys, j, block_k, 1), options)
            weights = jnp.where(visible, jnp.exp(scores - lse_i[..., None]), 0)
            d_weights = _dot("bhgqd,bhkd->bhgqk", d_out_i, v_j) * kept
            d_scores = through_cap(weights * (d_weights - delta_i[..., None]), scores, options.soft_cap)
            return (
                d_q + _dot("bhgqk,bhkd->bhgqd", d_scores, k_j),
                add_block(d_k, j, _dot("bhgqd,bhgqk->bhdk", q_i, d_scores.astype(q.dtype))),
                add_block(d_v, j, _dot("bhgqd,bhgqk->bhdk", d_out_i, (weights * kept).astype(q.dtype))),
            )

        d_q, d_k, d_v = lax.fori_loop(starts[i], ends[i], key_block, (jnp.zeros(q_i.shape), *d_kv))
        return (d_k, d_v), d_q.astype(q.dtype)

    # Gradients of keys and values add up as [depth, keys], which spares a CPU from transposing each tile.
    (d_k, d_v), d_q = lax.scan(query_block, (jnp.zeros(k.mT.shape), jnp.zeros(v.mT.shape)), jnp.arange(len(starts)))
    return _joined(d_q, q.shape), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype)

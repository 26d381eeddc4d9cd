"""Flash attention in Pallas, with the interface and the algorithm of its reference, `blockwise`.

The forward kernel keeps an online softmax for a block of queries in VMEM while the blocks of keys
go by. The backward kernel computes each tile's scores once more, and makes all three gradients from
them. For that it keeps the gradients of one head's keys and values whole in VMEM.

Tiles are [keys, queries]. A query's statistics then lie along the lanes, where they take few
registers, and reducing over the keys needs no shuffle between lanes.
"""

import math

import chex
import jax
import jax.numpy as jnp
from einops import rearrange, reduce
from jax import Ref, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float, Int

from easydel_core import noise
from easydel_core.kernels.blocks import (
    HEAD_STRIDE,
    Gradients,
    KeyIndices,
    KeyValueArray,
    Options,
    Queries,
    QueryArray,
    QueryStatistic,
    assert_operands,
    output_shape,
)
from easydel_core.kernels.common import LANES, MASKED, capped, through_cap, vmem_bytes
from easydel_core.kernels.flash_grid import Grid, Output, Schedule, Step, current_step
from easydel_core.mesh import round_up
from easydel_core.precision import precision_for

# What the backward kernel holds in VMEM beside its sums over the queries.
BLOCKS_HELD = 18  # of one head, for its operands and results, which are double-buffered
TILES_HELD = 4  # in float32

Tile = Float[Array, "keys queries"]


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
    batch, heads, length, _ = q.shape
    grid = Grid(q, v, queries, keys, options)
    out_shape = jax.ShapeDtypeStruct(output_shape(q, v), q.dtype)
    lse_shape = jax.ShapeDtypeStruct((batch, heads, 1, length), jnp.float32)
    row = (1, options.block_q)
    kernel = grid.bind(
        _forward_kernel,
        name="flash_attention_forward",
        inputs=[grid.q, grid.k, grid.v, grid.queries, grid.keys],
        outputs=[Output(out_shape, grid.out), Output(lse_shape, grid.statistic)],
        scratch_shapes=[(v.shape[-1], options.block_q), row, row],
        parallel_axes=4,
    )
    out, lse = kernel(q, k, v, queries.map(_as_row), _as_row(keys))
    return out, lse[:, :, 0]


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
    rows, kv_heads, key_length, _ = k.shape

    def through(k: KeyValueArray, v: KeyValueArray, keys: KeyIndices) -> Gradients:
        return _backward_call(q, k, v, queries, keys, lse, delta, d_out, options)

    # A chip's two cores share out rows and key heads, so an odd number would leave one idle.
    if rows * kv_heads % 2 and q.shape[1] // kv_heads % 2 == 0:
        k, v = (jnp.repeat(x, 2, axis=1) for x in (k, v))
        d_q, *halves = backward(q, k, v, queries, keys, lse, delta, d_out, options)
        d_k, d_v = (reduce(x, "b (h two) l d -> b h l d", "sum", two=2) for x in halves)
        return Gradients(d_q, d_k, d_v)

    slices = _key_slices(k, v, options)
    if slices == 1:
        return through(k, v, keys)

    def add_slice(d_q: QueryArray, number: Int[Array, ""]) -> tuple[QueryArray, list[Array]]:
        size = key_length // slices
        part = through(
            lax.dynamic_slice_in_dim(k, number * size, size, axis=2),
            lax.dynamic_slice_in_dim(v, number * size, size, axis=2),
            lax.dynamic_slice_in_dim(keys, number * size, size, axis=1),
        )
        return d_q + part.q, [part.k, part.v]

    d_q, parts = lax.scan(add_slice, jnp.zeros(q.shape), jnp.arange(slices))
    d_k, d_v = (rearrange(x, "slices b h l d -> b h (slices l) d") for x in parts)
    return Gradients(d_q.astype(q.dtype), d_k, d_v)


def _key_slices(k: KeyValueArray, v: KeyValueArray, options: Options) -> int:
    """Returns into how many equal slices to cut the keys, so that one's gradients fit in VMEM."""
    depths = [round_up(x.shape[-1], LANES) for x in (k, v)]
    block_bytes = max(options.block_q, options.block_k) * max(depths) * k.dtype.itemsize
    tile_bytes = options.block_q * options.block_k * 4
    room = vmem_bytes() - BLOCKS_HELD * block_bytes - TILES_HELD * tile_bytes
    most_blocks = max(room // (options.block_k * sum(depths) * 4), 1)
    blocks = k.shape[2] // options.block_k
    return next(n for n in range(math.ceil(blocks / most_blocks), blocks + 1) if blocks % n == 0)


def _backward_call(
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
    grid = Grid(q, v, queries, keys, options)
    key_blocks = (k.shape[2] // options.block_k, options.block_k)
    attention_inputs = [grid.q, grid.k, grid.v, grid.queries, grid.keys]
    kernel = grid.bind(
        _backward_kernel,
        name="flash_attention_backward",
        inputs=[*attention_inputs, grid.statistic, grid.statistic, grid.out],
        outputs=[Output(q, grid.q), Output(k, grid.d_k), Output(v, grid.d_v)],
        scratch_shapes=[
            (q.shape[-1], options.block_q),
            (*key_blocks, k.shape[-1]),
            (*key_blocks, v.shape[-1]),
        ],
        parallel_axes=2,
    )
    masks = (queries.map(_as_row), _as_row(keys))
    return Gradients(*kernel(q, k, v, *masks, _as_row(lse), _as_row(delta), d_out))


def _forward_kernel(
    schedule: Schedule,
    q: Ref,
    k: Ref,
    v: Ref,
    queries: Queries,
    keys: Ref,
    out: Ref,
    lse: Ref,
    weighted_values: Ref,
    max_score: Ref,
    sum_exp: Ref,
    *,
    size: Step,
    options: Options,
) -> None:
    """Adds one block of keys to the online softmax of a block of queries."""
    step = current_step()

    @pl.when(step.key_block == 0)
    def _start() -> None:
        weighted_values[...] = jnp.zeros_like(weighted_values)
        max_score[...] = jnp.full_like(max_score, MASKED)
        sum_exp[...] = jnp.ones_like(sum_exp)

    def accumulate(is_masked: bool) -> None:
        scores = capped(_dot("kd,qd->kq", k[...], q[...]), options.soft_cap)
        if is_masked:
            scores = jnp.where(_visible(queries, keys), scores, MASKED)
        new_max = jnp.maximum(max_score[...], scores.max(0, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(max_score[...] - new_max)
        kept_weights = weights * _dropout_factor(queries, keys, step.head(size), options)
        values = _dot("kd,kq->dq", v[...], kept_weights.astype(v.dtype))
        weighted_values[...] = rescale * weighted_values[...] + values
        sum_exp[...] = rescale * sum_exp[...] + weights.sum(0, keepdims=True)
        max_score[...] = new_max

    schedule.for_visible_tile(step, size, accumulate)

    @pl.when(step.key_block == size.key_block - 1)
    def _finish() -> None:
        out[...] = (weighted_values[...] / sum_exp[...]).T.astype(out.dtype)
        lse[...] = max_score[...] + jnp.log(sum_exp[...])


def _backward_kernel(
    schedule: Schedule,
    q: Ref,
    k: Ref,
    v: Ref,
    queries: Queries,
    keys: Ref,
    lse: Ref,
    delta: Ref,
    d_out: Ref,
    d_q: Ref,
    d_k: Ref,
    d_v: Ref,
    d_q_sum: Ref,
    d_k_sums: Ref,
    d_v_sums: Ref,
    *,
    size: Step,
    options: Options,
) -> None:
    """Adds one tile's share to the gradients of its queries, its keys and its values."""
    step = current_step()
    block = step.key_block

    @pl.when(block == 0)
    def _start_queries() -> None:
        d_q_sum[...] = jnp.zeros_like(d_q_sum)

    @pl.when(step.is_first_visit())
    def _start_keys() -> None:
        d_k_sums[block] = jnp.zeros(d_k.shape)
        d_v_sums[block] = jnp.zeros(d_v.shape)

    def accumulate(is_masked: bool) -> None:
        scores = capped(_dot("kd,qd->kq", k[...], q[...]), options.soft_cap)
        weights = jnp.exp(scores - lse[...])
        if is_masked:
            weights = jnp.where(_visible(queries, keys), weights, 0)
        dropout_factor = _dropout_factor(queries, keys, step.head(size), options)
        d_weights = _dot("kd,qd->kq", v[...], d_out[...]) * dropout_factor
        d_capped = weights * (d_weights - delta[...])
        d_scores = through_cap(d_capped, scores, options.soft_cap).astype(q.dtype)
        kept_weights = (weights * dropout_factor).astype(q.dtype)
        d_v_sums[block] += _dot("kq,qd->kd", kept_weights, d_out[...])
        d_k_sums[block] += _dot("kq,qd->kd", d_scores, q[...])
        d_q_sum[...] += _dot("kd,kq->dq", k[...], d_scores)

    schedule.for_visible_tile(step, size, accumulate)

    @pl.when(block == size.key_block - 1)
    def _finish_queries() -> None:
        d_q[...] = d_q_sum[...].T.astype(d_q.dtype)

    @pl.when(step.is_last_visit(size))
    def _finish_keys() -> None:
        d_k[...] = d_k_sums[block].astype(d_k.dtype)
        d_v[...] = d_v_sums[block].astype(d_v.dtype)


def _as_row(x: Array) -> Array:
    return x[..., None, :]


def _as_column(row: Ref) -> Int[Array, "keys 1"]:
    """Transposes a row, which must be widened to whole lanes for that."""
    return jnp.broadcast_to(row[...], (LANES, row.shape[-1])).T[:, :1]


def _visible(queries: Queries, keys: Ref) -> Bool[Array, "keys queries"]:
    return queries.map(lambda ref: ref[...]).see(_as_column(keys))


def _dropout_factor(
    queries: Queries, keys: Ref, head: Int[Array, ""] | int, options: Options
) -> Tile | float:
    if not options.dropout:
        return 1.0
    seeds = queries.seeds[...] + head * HEAD_STRIDE
    return noise.dropout_factor(seeds, _as_column(keys), options.dropout)


def _dot(pattern: str, x: Array, y: Array) -> Array:
    """Multiplies two matrices as an einsum would, and accumulates in float32."""
    left, right, result = pattern.replace("->", ",").split(",")
    (contracted,) = set(left) - set(result)
    axes = ((left.index(contracted),), (right.index(contracted),))
    with precision_for(y.dtype):
        return lax.dot_general(x, y, (axes, ((), ())), preferred_element_type=jnp.float32)

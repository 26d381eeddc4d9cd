"""Flash attention in Pallas, with the interface and the algorithm of its reference, `blockwise`.

There are three kernels. The forward kernel keeps an online softmax for a block of queries in VMEM
while the blocks of keys go by. The two backward kernels each compute the scores again: one adds up
the gradient of a block of queries, and the other those of a block of keys and values.

JAX's splash attention lacks what a ring needs: a backward pass from a given log-sum-exp, and masks
that are data.
"""

import chex
import jax
import jax.numpy as jnp
from jax import Ref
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
    live_blocks,
    output_shape,
)
from easydel_core.kernels.common import LANES, MASKED, capped, dot_transposed, through_cap
from easydel_core.kernels.flash_grid import GROUP_AXIS, HEAD_AXIS, INNER_AXIS, Grid, Output, is_live
from easydel_core.precision import precision_for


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
    live = live_blocks(queries, keys, options.block_q, options.block_k)
    grid = Grid(q, v, live, options, by_key=False)
    out_shape = jax.ShapeDtypeStruct(output_shape(q, v), q.dtype)
    lse_shape = jax.ShapeDtypeStruct((batch, heads, 1, length), jnp.float32)
    column = (options.block_q, 1)
    kernel = grid.bind(
        _forward_kernel,
        name="flash_attention_forward",
        inputs=grid.forward_inputs,
        outputs=[Output(out_shape, grid.out), Output(lse_shape, grid.statistic)],
        scratch_shapes=[(options.block_q, v.shape[-1]), column, column],
    )
    out, lse = kernel(q, k, v, jnp.stack(queries, -1), keys[:, None])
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
    depth = q.shape[-1]
    live = live_blocks(queries, keys, options.block_q, options.block_k)
    lse = lse[:, :, None]
    delta = delta[:, :, None]

    by_query = Grid(q, v, live, options, by_key=False)
    query_kernel = by_query.bind(
        _query_gradient_kernel,
        name="flash_attention_dq",
        inputs=by_query.backward_inputs,
        outputs=[Output(q, by_query.q)],
        scratch_shapes=[(options.block_q, depth)],
    )
    (d_q,) = query_kernel(q, k, v, jnp.stack(queries, -1), keys[:, None], lse, delta, d_out)

    by_key = Grid(q, v, live, options, by_key=True)
    key_kernel = by_key.bind(
        _key_gradient_kernel,
        name="flash_attention_dkv",
        inputs=by_key.backward_inputs,
        outputs=[Output(k, by_key.k), Output(v, by_key.v)],
        scratch_shapes=[(options.block_k, depth), (options.block_k, v.shape[-1])],
    )
    d_k, d_v = key_kernel(q, k, v, jnp.stack(queries, 1), keys[..., None], lse, delta, d_out)
    return Gradients(d_q, d_k, d_v)


def _forward_kernel(
    starts: Ref,
    ends: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    queries_ref: Ref,
    keys: Ref,
    out: Ref,
    lse: Ref,
    weighted_values: Ref,
    max_score: Ref,
    sum_exp: Ref,
    *,
    options: Options,
) -> None:
    """Adds one block of keys to the online softmax of a block of queries."""
    head = pl.program_id(HEAD_AXIS)

    @pl.when(pl.program_id(INNER_AXIS) == 0)
    def _start() -> None:
        weighted_values[...] = jnp.zeros_like(weighted_values)
        max_score[...] = jnp.full_like(max_score, MASKED)
        sum_exp[...] = jnp.ones_like(sum_exp)

    @pl.when(is_live(starts, ends))
    def _accumulate() -> None:
        queries = _queries_from_columns(queries_ref)
        visible = queries.see(keys[...])
        scores = capped(_dot_transposed(q[...], k[...]), options.soft_cap)
        scores = jnp.where(visible, scores, MASKED)
        new_max = jnp.maximum(max_score[...], scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - new_max)
        rescale = jnp.exp(max_score[...] - new_max)
        earlier_values = rescale * weighted_values[...]
        kept_weights = weights * _dropout_factor(queries, keys[...], head, options)
        weighted_values[...] = earlier_values + _dot(kept_weights, v[...])
        new_sum_exp = rescale * sum_exp[...] + weights.sum(-1, keepdims=True)
        max_score[...] = new_max
        sum_exp[...] = new_sum_exp

    @pl.when(pl.program_id(INNER_AXIS) == pl.num_programs(INNER_AXIS) - 1)
    def _finish() -> None:
        out[...] = (weighted_values[...] / sum_exp[...]).astype(out.dtype)
        column = max_score[...] + jnp.log(sum_exp[...])
        # The column is stored as a row. It is widened to whole lanes for the transpose.
        lse[...] = jnp.broadcast_to(column, (options.block_q, LANES)).T[:1]


def _query_gradient_kernel(
    starts: Ref,
    ends: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    queries_ref: Ref,
    keys: Ref,
    lse: Ref,
    delta: Ref,
    d_out: Ref,
    d_q: Ref,
    d_q_sum: Ref,
    *,
    options: Options,
) -> None:
    """Adds one block of keys' share to the gradient of a block of queries."""
    head = pl.program_id(HEAD_AXIS)

    @pl.when(pl.program_id(INNER_AXIS) == 0)
    def _start() -> None:
        d_q_sum[...] = jnp.zeros_like(d_q_sum)

    @pl.when(is_live(starts, ends))
    def _accumulate() -> None:
        queries = _queries_from_columns(queries_ref)
        d_weights = _dot_transposed(d_out[...], v[...])
        d_weights *= _dropout_factor(queries, keys[...], head, options)
        _, d_scores = _softmax_and_gradient(
            scores=_dot_transposed(q[...], k[...]),
            visible=queries.see(keys[...]),
            lse=lse[0][:, None],
            delta=delta[0][:, None],
            d_weights=d_weights,
            soft_cap=options.soft_cap,
        )
        d_q_sum[...] += _dot(d_scores, k[...])

    @pl.when(pl.program_id(INNER_AXIS) == pl.num_programs(INNER_AXIS) - 1)
    def _finish() -> None:
        d_q[...] = d_q_sum[...].astype(d_q.dtype)


def _key_gradient_kernel(
    starts: Ref,
    ends: Ref,
    q: Ref,
    k: Ref,
    v: Ref,
    queries_ref: Ref,
    keys: Ref,
    lse: Ref,
    delta: Ref,
    d_out: Ref,
    d_k: Ref,
    d_v: Ref,
    d_k_sum: Ref,
    d_v_sum: Ref,
    *,
    options: Options,
) -> None:
    """Adds the share of one head's block of queries to the gradients of a block of keys.

    Tiles are [keys, queries] here, which saves transposing them.
    """
    query_block = pl.program_id(INNER_AXIS)
    member = pl.program_id(GROUP_AXIS)
    group = pl.num_programs(GROUP_AXIS)
    head = pl.program_id(HEAD_AXIS) * group + member

    @pl.when((query_block == 0) & (member == 0))
    def _start() -> None:
        d_k_sum[...] = jnp.zeros_like(d_k_sum)
        d_v_sum[...] = jnp.zeros_like(d_v_sum)

    @pl.when(is_live(starts, ends))
    def _accumulate() -> None:
        queries = _queries_from_rows(queries_ref)
        dropout_factor = _dropout_factor(queries, keys[...], head, options)
        weights, d_scores = _softmax_and_gradient(
            scores=_dot_transposed(k[...], q[...]),
            d_weights=_dot_transposed(v[...], d_out[...]) * dropout_factor,
            visible=queries.see(keys[...]),
            lse=lse[...],
            delta=delta[...],
            soft_cap=options.soft_cap,
        )
        d_k_sum[...] += _dot(d_scores, q[...])
        d_v_sum[...] += _dot(weights * dropout_factor, d_out[...])

    @pl.when((query_block == pl.num_programs(INNER_AXIS) - 1) & (member == group - 1))
    def _finish() -> None:
        d_k[...] = d_k_sum[...].astype(d_k.dtype)
        d_v[...] = d_v_sum[...].astype(d_v.dtype)


def _softmax_and_gradient(
    *,
    scores: Float[Array, "m n"],
    visible: Bool[Array, "m n"],
    lse: Float[Array, "#m #n"],
    delta: Float[Array, "#m #n"],
    d_weights: Float[Array, "m n"],
    soft_cap: float | None,
) -> tuple[Float[Array, "m n"], Float[Array, "m n"]]:
    """Returns a tile's attention weights, and the gradient of its scores before the cap."""
    scores = capped(scores, soft_cap)
    weights = jnp.where(visible, jnp.exp(scores - lse), 0)
    return weights, through_cap(weights * (d_weights - delta), scores, soft_cap)


def _dropout_factor(
    queries: Queries, keys: Int[Array, "#m #n"], head: Int[Array, ""], options: Options
) -> Float[Array, "m n"] | float:
    if not options.dropout:
        return 1.0
    return noise.dropout_factor(queries.seeds + head * HEAD_STRIDE, keys, options.dropout)


def _queries_from_columns(ref: Ref) -> Queries:
    return Queries(*(ref[:, field : field + 1] for field in range(len(Queries._fields))))


def _queries_from_rows(ref: Ref) -> Queries:
    return Queries(*(ref[field : field + 1, :] for field in range(len(Queries._fields))))


def _dot(x: Float[Array, "m k"], y: Float[Array, "k n"]) -> Float[Array, "m n"]:
    """Multiplies in the dtype of `y`, and accumulates in float32."""
    with precision_for(y.dtype):
        return jnp.dot(x.astype(y.dtype), y, preferred_element_type=jnp.float32)


def _dot_transposed(x: Float[Array, "m k"], y: Float[Array, "n k"]) -> Float[Array, "m n"]:
    with precision_for(y.dtype):
        return dot_transposed(x, y)

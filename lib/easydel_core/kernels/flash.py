"""Flash attention in Pallas, with the interface of its twin, `blockwise`.

Splash attention stops short of what a ring needs: a backward pass from a given log-sum-exp, and masks that are data.
Blocks that no query sees are neither fetched nor computed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from easydel_core import noise
from easydel_core.kernels.blockwise import (
    HEAD_STRIDE,
    MASKED,
    Options,
    Queries,
    assert_operands,
    capped,
    live_blocks,
    span,
    through_cap,
)
from easydel_core.precision import precision_for

LANES = 128
Ref = Any


def _dot_transposed(x: jax.Array, y: jax.Array) -> jax.Array:
    with precision_for(y.dtype):
        return lax.dot_general(x, y, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)


def _dot(x: jax.Array, y: jax.Array) -> jax.Array:
    with precision_for(y.dtype):
        return jnp.dot(x.astype(y.dtype), y, preferred_element_type=jnp.float32)


def _kept(queries: Queries, keys: jax.Array, head: jax.Array, options: Options) -> jax.Array | float:
    return noise.dropout_factor(queries.seeds + head * HEAD_STRIDE, keys, options.dropout) if options.dropout else 1.0


def _columns(ref: Ref) -> Queries:
    return Queries(*(ref[:, field : field + 1] for field in range(3)))


def _is_live(starts: Ref, ends: Ref) -> jax.Array:
    """The grid is (batch, head, own block, ..., other block)."""
    row, own = pl.program_id(0), pl.program_id(2)
    return (starts[row, own] <= pl.program_id(3)) & (pl.program_id(3) < ends[row, own])


def _nearest_live(starts: Ref, ends: Ref, row: jax.Array, own: jax.Array, other: jax.Array) -> jax.Array:
    """A block index that does not change outside the live span, so that nothing is fetched there."""
    return jnp.maximum(jnp.minimum(other, ends[row, own] - 1), starts[row, own])


def _forward_kernel(starts: Ref, ends: Ref, *refs: Ref, options: Options) -> None:
    q, k, v, queries_ref, keys, out, lse, sums, peak, total = refs
    head = pl.program_id(1)

    @pl.when(pl.program_id(3) == 0)
    def _start() -> None:
        sums[...], peak[...], total[...] = jnp.zeros_like(sums), jnp.full_like(peak, MASKED), jnp.ones_like(total)

    @pl.when(_is_live(starts, ends))
    def _accumulate() -> None:
        queries = _columns(queries_ref)
        scores = jnp.where(queries.see(keys[...]), capped(_dot_transposed(q[...], k[...]), options.soft_cap), MASKED)
        new_peak = jnp.maximum(peak[...], scores.max(-1, keepdims=True))
        weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
        sums[...] = fade * sums[...] + _dot(weights * _kept(queries, keys[...], head, options), v[...])
        peak[...], total[...] = new_peak, fade * total[...] + weights.sum(-1, keepdims=True)

    @pl.when(pl.program_id(3) == pl.num_programs(3) - 1)
    def _finish() -> None:
        out[...] = (sums[...] / total[...]).astype(out.dtype)
        lse[...] = jnp.broadcast_to(peak[...] + jnp.log(total[...]), (options.block_q, LANES)).T[:1]


def _tile_gradients(
    scores: jax.Array, d_weights: jax.Array, visible: jax.Array, lse: jax.Array, delta: jax.Array, cap: float | None
) -> tuple[jax.Array, jax.Array]:
    scores = capped(scores, cap)
    weights = jnp.where(visible, jnp.exp(scores - lse), 0)
    return weights, through_cap(weights * (d_weights - delta), scores, cap)


def _query_gradient_kernel(starts: Ref, ends: Ref, *refs: Ref, options: Options) -> None:
    q, k, v, queries_ref, keys, lse, delta, d_out, d_q, sums = refs
    head = pl.program_id(1)

    @pl.when(pl.program_id(3) == 0)
    def _start() -> None:
        sums[...] = jnp.zeros_like(sums)

    @pl.when(_is_live(starts, ends))
    def _accumulate() -> None:
        queries = _columns(queries_ref)
        d_weights = _dot_transposed(d_out[...], v[...]) * _kept(queries, keys[...], head, options)
        scores, visible = _dot_transposed(q[...], k[...]), queries.see(keys[...])
        _, d_scores = _tile_gradients(scores, d_weights, visible, lse[0][:, None], delta[0][:, None], options.soft_cap)
        sums[...] += _dot(d_scores, k[...])

    @pl.when(pl.program_id(3) == pl.num_programs(3) - 1)
    def _finish() -> None:
        d_q[...] = sums[...].astype(d_q.dtype)


def _key_gradient_kernel(starts: Ref, ends: Ref, *refs: Ref, options: Options) -> None:
    """Tiles are [keys, queries] here, which saves transposing them. The last grid axis is the head in its group."""
    q, k, v, queries_ref, keys, lse, delta, d_out, d_k, d_v, k_sums, v_sums = refs
    block, member, group = pl.program_id(3), pl.program_id(4), pl.num_programs(4)
    head = pl.program_id(1) * group + member

    @pl.when((block == 0) & (member == 0))
    def _start() -> None:
        k_sums[...], v_sums[...] = jnp.zeros_like(k_sums), jnp.zeros_like(v_sums)

    @pl.when(_is_live(starts, ends))
    def _accumulate() -> None:
        queries = Queries(*(queries_ref[field : field + 1, :] for field in range(3)))
        kept = _kept(queries, keys[...], head, options)
        scores, d_weights = _dot_transposed(k[...], q[...]), _dot_transposed(v[...], d_out[...]) * kept
        visible = queries.see(keys[...])
        weights, d_scores = _tile_gradients(scores, d_weights, visible, lse[...], delta[...], options.soft_cap)
        k_sums[...] += _dot(d_scores, q[...])
        v_sums[...] += _dot(weights * kept, d_out[...])

    @pl.when((block == pl.num_programs(3) - 1) & (member == group - 1))
    def _finish() -> None:
        d_k[...], d_v[...] = k_sums[...].astype(d_k.dtype), v_sums[...].astype(d_v.dtype)


class _Grid:
    """Block specs for one walk over the tiles. `place` maps grid indices to (row, head, query block, key block)."""

    def __init__(self, q: jax.Array, k: jax.Array, live: jax.Array, options: Options, *, by_key: bool) -> None:
        (batch, heads, _, depth), group = q.shape, q.shape[1] // k.shape[1]
        block_q, block_k = options.block_q, options.block_k
        self.options, self.spans = options, span(live.mT if by_key else live)
        self.shape = (batch, k.shape[1], *live.mT.shape[1:], group) if by_key else (batch, heads, *live.shape[1:])

        def place(row: Any, head: Any, own: Any, other: Any, *rest: Any) -> tuple[Any, ...]:
            *member, starts, ends = rest
            nearest = _nearest_live(starts, ends, row, own, other)
            if by_key:
                return row, head * group + jnp.where(nearest == other, member[0], 0), nearest, own
            return row, head, own, nearest

        def spec(shape: tuple[int | None, ...], index: Callable[..., tuple[Any, ...]]) -> pl.BlockSpec:
            return pl.BlockSpec(shape, lambda *indices: index(*place(*indices)))

        self.q = spec((None, None, block_q, depth), lambda b, h, i, j: (b, h, i, 0))
        self.kv = spec((None, None, block_k, depth), lambda b, h, i, j: (b, lax.div(h, group), j, 0))
        self.statistic = spec((None, None, 1, block_q), lambda b, h, i, j: (b, h, 0, i))
        if by_key:
            queries = spec((None, 3, block_q), lambda b, h, i, j: (b, 0, i))
            keys = spec((None, block_k, 1), lambda b, h, i, j: (b, j, 0))
        else:
            queries = spec((None, block_q, 3), lambda b, h, i, j: (b, i, 0))
            keys = spec((None, 1, block_k), lambda b, h, i, j: (b, 0, j))
        self.inputs = [self.q, self.kv, self.kv, queries, keys]
        self.backward_inputs = [*self.inputs, self.statistic, self.statistic, self.q]

    def call(self, kernel: Any, name: str, inputs: list[Any], outputs: list[Any], scratch: list[Any]) -> Any:
        """`outputs` pairs an array of each result's shape and dtype with its block spec."""
        spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=self.shape,
            in_specs=inputs,
            out_specs=[block for _, block in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch],
        )
        semantics: Any = ("parallel",) * 3 + ("arbitrary",) * (len(self.shape) - 3)
        call = pl.pallas_call(
            partial(kernel, options=self.options),
            out_shape=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in outputs],
            grid_spec=spec,
            compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
            interpret=self.options.interpret,
            name=name,
        )
        return partial(call, *self.spans)


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, queries: Queries, keys: jax.Array, options: Options
) -> tuple[jax.Array, jax.Array]:
    assert_operands(q, k, v, queries, keys, options)
    grid = _Grid(q, k, live_blocks(queries, keys, options.block_q, options.block_k), options, by_key=False)
    outputs = [(q, grid.q), (jax.ShapeDtypeStruct((*q.shape[:2], 1, q.shape[2]), jnp.float32), grid.statistic)]
    scratch = [(options.block_q, q.shape[-1]), (options.block_q, 1), (options.block_q, 1)]
    kernel = grid.call(_forward_kernel, "flash_attention_forward", grid.inputs, outputs, scratch)
    out, lse = kernel(q, k, v, jnp.stack(queries, -1), keys[:, None])
    return out, lse[:, :, 0]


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
    assert_operands(q, k, v, queries, keys, options)
    chex.assert_shape([lse, delta], q.shape[:-1])
    chex.assert_equal_shape([q, d_out])
    live = live_blocks(queries, keys, options.block_q, options.block_k)
    saved = (lse[:, :, None], delta[:, :, None], d_out)
    grid = _Grid(q, k, live, options, by_key=False)
    scratch = [(options.block_q, q.shape[-1])]
    kernel = grid.call(_query_gradient_kernel, "flash_attention_dq", grid.backward_inputs, [(q, grid.q)], scratch)
    (d_q,) = kernel(q, k, v, jnp.stack(queries, -1), keys[:, None], *saved)
    grid = _Grid(q, k, live, options, by_key=True)
    outputs, scratch = [(k, grid.kv), (v, grid.kv)], [(options.block_k, k.shape[-1])] * 2
    kernel = grid.call(_key_gradient_kernel, "flash_attention_dkv", grid.backward_inputs, outputs, scratch)
    d_k, d_v = kernel(q, k, v, jnp.stack(queries, 1), keys[..., None], *saved)
    return d_q, d_k, d_v

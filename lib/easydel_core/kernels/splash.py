"""JAX's splash attention, told at run time which blocks to skip.

Splash's public constructors take a mask that is fixed at compile time, but packing is data. So
this file, alone, builds splash's `MaskInfo` tables itself. Tests hold it against vanilla attention
on each supported JAX.

One table serves a whole batch because the rows are laid end to end, as one sequence whose schedule
never leaves a row. Inside a block, segment ids keep the packed examples apart.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
from einops import rearrange
from jax.experimental.pallas.ops.tpu.splash_attention import (
    BlockSizes,
    SegmentIds,
    splash_attention_kernel,
    splash_attention_mask_info,
)
from jaxtyping import Array, Bool, Int

from easydel_core.kernels.blocks import (
    KeyIndices,
    KeyValueArray,
    Options,
    Queries,
    QueryArray,
    Sinks,
    assert_operands,
    live_blocks,
    span,
)
from easydel_core.kernels.common import MASKED
from easydel_core.kernels.ring import ATTENTION
from easydel_core.precision import with_precision_for


class ExampleIds(NamedTuple):
    """For each token, a number that it shares with just the tokens of its own example."""

    of_queries: Int[Array, "batch queries"]
    of_keys: Int[Array, "batch keys"]


class _Schedule(NamedTuple):
    """For each step of splash's grid, the block to fetch, and whether to compute."""

    fetch: Int[Array, "1 outer_blocks inner_blocks"]
    compute: Int[Array, "1 outer_blocks inner_blocks"]


def attend(
    q: QueryArray,
    k: KeyValueArray,
    v: KeyValueArray,
    queries: Queries,
    keys: KeyIndices,
    sinks: Sinks | None,
    options: Options,
    *,
    examples: ExampleIds,
    window: int | None,
    block_k_compute: int,
) -> QueryArray:
    """Computes attention to keys that are in their natural order.

    Splash fetches `options.block_k` keys at a time, and multiplies `block_k_compute` at a time.
    """
    assert_operands(q, k, v, queries, keys, options)
    rows, length = keys.shape
    live = live_blocks(queries, keys, options.block_q, options.block_k)
    index = (jnp.maximum(queries.last, 0) + length * jnp.arange(rows)[:, None]).ravel()
    if window is not None:
        fills_window = (queries.last - queries.first).ravel() == window - 1
        index = jnp.where(fills_window, index, ~index)
    # Splash would divide by zero in a block of padding, so such a block visits the first keys.
    live = live.at[:, :, 0].set(live[:, :, 0] | ~live.any(-1))
    by_query = _mask_info(_schedule(live), index)
    transposed = _schedule(live.mT)
    by_key = _mask_info(_Schedule(transposed.fetch.mT, transposed.compute.mT), index)
    kernel = splash_attention_kernel.SplashAttentionKernel(
        fwd_mask_info=by_query,
        dq_mask_info=by_query,
        dkv_mask_info=by_key,
        block_sizes=_block_sizes(options, block_k_compute),
        is_mqa=False,
        save_residuals=False,
        mask_value=MASKED,
        attn_logits_soft_cap=options.soft_cap,
        residual_checkpoint_name=ATTENTION,
        mask_function=_mask_function(window),
        interpret=options.interpret,
    )
    end_to_end = "rows heads length depth -> heads (rows length) depth"
    q, k, v = (rearrange(x, end_to_end) for x in (q, k, v))
    segments = SegmentIds(q=examples.of_queries.ravel(), kv=examples.of_keys.ravel())
    if sinks is not None:
        sinks = sinks.astype(q.dtype)  # in which splash returns their gradient
    # The kernel holds traced tables, so it is passed as an argument.
    call = with_precision_for(q.dtype, type(kernel).__call__)
    out = call(kernel, q, k, v, segments, sinks)
    return rearrange(out, "heads (rows length) depth -> rows heads length depth", rows=rows)


@cache
def _mask_function(window: int | None) -> Callable[[Array, Array], Array]:
    """Returns the mask as a function of a query's and a key's index.

    A query that the window does not bind has its index complemented. That makes `query - key`
    negative, so one compiled kernel serves the layers with a window and those without.
    """
    if window is None:
        return lambda query, key: key <= query
    return lambda query, key: (key <= jnp.maximum(query, ~query)) & (query - key < window)


def _schedule(live: Bool[Array, "rows outer_blocks inner_blocks"]) -> _Schedule:
    rows, _, inner_blocks = live.shape
    starts, ends = span(live)
    # Outside the live span the block to fetch stays the same, so nothing is fetched.
    nearest = jnp.minimum(jnp.arange(inner_blocks), ends[..., None] - 1)
    nearest = jnp.maximum(nearest, starts[..., None])
    fetch = nearest + inner_blocks * jnp.arange(rows)[:, None, None]
    # The dtypes are narrow because scalar memory is small.
    return _Schedule(
        fetch=fetch.reshape(1, -1, inner_blocks).astype(jnp.int16),
        compute=live.reshape(1, -1, inner_blocks).astype(jnp.int8),
    )


def _mask_info(
    schedule: _Schedule, query_index: Int[Array, " queries"]
) -> splash_attention_mask_info.MaskInfo:
    return splash_attention_mask_info.MaskInfo(
        data_next=schedule.fetch,
        mask_next=None,
        block_mask=schedule.compute,
        partial_mask_blocks=None,
        q_sequence=query_index,  # type: ignore[arg-type]  # JAX declares a NumPy array
    )


def _block_sizes(options: Options, block_k_compute: int) -> BlockSizes:
    return BlockSizes(
        block_q=options.block_q,
        block_kv=options.block_k,
        block_kv_compute=block_k_compute,
        block_q_dkv=options.block_q,
        block_kv_dkv=options.block_k,
        block_kv_dkv_compute=block_k_compute,
        block_q_dq=options.block_q,
        block_kv_dq=options.block_k,
    )

"""JAX's splash attention, told at run time which blocks to skip.

Splash's public constructors take a mask that is fixed at compile time, but packing is data. So this file, alone,
builds splash's `MaskInfo` tables itself. Tests hold it against vanilla attention on each supported JAX.
"""

from collections.abc import Callable
from functools import cache

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.experimental.pallas.ops.tpu.splash_attention import BlockSizes, SegmentIds
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import SplashAttentionKernel
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_mask_info import MaskInfo

from easydel_core.kernels.blockwise import (
    MASKED,
    Options,
    Queries,
    assert_operands,
    live_blocks,
    span,
)
from easydel_core.kernels.ring import ATTENTION
from easydel_core.precision import with_precision_for


@cache
def _mask_function(window: int | None) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """A query's index comes complemented where the window does not bind it, so one kernel serves all layers."""
    if window is None:
        return lambda query, key: key <= query
    return lambda query, key: (key <= jnp.maximum(query, ~query)) & (query - key < window)


def _schedule(live: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For live [rows, own blocks, other blocks]: the block to fetch at each step, and whether to compute."""
    rows, _, others = live.shape
    starts, ends = span(live)
    nearest = jnp.maximum(jnp.minimum(jnp.arange(others), ends[..., None] - 1), starts[..., None])
    fetch = nearest + others * jnp.arange(rows)[:, None, None]
    # Scalar memory is small.
    return fetch.reshape(1, -1, others).astype(jnp.int16), live.reshape(1, -1, others).astype(jnp.int8)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Queries,
    keys: jax.Array,
    examples: tuple[jax.Array, jax.Array],
    window: int | None,
    options: Options,
    block_k_compute: int,
) -> jax.Array:
    """Shapes as in `blockwise`, with keys in their natural order. `examples` numbers the queries' and the keys'.

    The rows are laid end to end as one sequence, whose schedule never leaves a row.
    """
    assert_operands(q, k, v, queries, keys, options)
    rows, length = keys.shape
    live = live_blocks(queries, keys, options.block_q, options.block_k)
    index = (jnp.maximum(queries.last, 0) + length * jnp.arange(rows)[:, None]).ravel()
    if window is not None:
        index = jnp.where((queries.last - queries.first).ravel() == window - 1, index, ~index)
    live = live.at[:, :, 0].set(live[:, :, 0] | ~live.any(-1))  # splash would divide by zero in a block of padding
    fetch, compute = _schedule(live)
    by_query = MaskInfo(fetch, None, compute, None, index)  # type: ignore[arg-type]
    fetch, compute = _schedule(live.mT)
    by_key = MaskInfo(fetch.mT, None, compute.mT, None, index)  # type: ignore[arg-type]
    sizes = (options.block_q, options.block_k, block_k_compute)
    kernel = SplashAttentionKernel(
        by_query,
        by_query,
        by_key,
        block_sizes=BlockSizes(*sizes, *sizes, *sizes[:2]),
        is_mqa=False,
        save_residuals=False,
        mask_value=MASKED,
        attn_logits_soft_cap=options.soft_cap,
        residual_checkpoint_name=ATTENTION,
        mask_function=_mask_function(window),
        interpret=options.interpret,
    )
    q, k, v = (rearrange(x, "rows heads length depth -> heads (rows length) depth") for x in (q, k, v))
    segments = SegmentIds(*(ids.ravel() for ids in examples))
    call = with_precision_for(q.dtype, SplashAttentionKernel.__call__)
    out = call(kernel, q, k, v, segments)
    return rearrange(out, "heads (rows length) depth -> rows heads length depth", rows=rows)

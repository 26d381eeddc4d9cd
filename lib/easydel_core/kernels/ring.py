"""Joins a block kernel's two passes into differentiable attention, on one device or round a ring.

In a ring, each device keeps its queries while the shards of keys and values pass from neighbour
to neighbour. The device attends to each shard in turn, and merges the partial outputs by their
log-sum-exps. In the backward pass a shard's gradient travels too, and every device adds to it.

A sink is merged in the same way, as one more key whose value is zero. So the block kernels know
nothing of sinks: their backward pass only needs a log-sum-exp that includes them.
"""

from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Int

from easydel_core.kernels.blocks import (
    BlockKernel,
    Gradients,
    KeyIndices,
    KeyValueArray,
    Options,
    Queries,
    QueryArray,
    QueryStatistic,
    Sinks,
    output_shape,
)
from easydel_core.kernels.common import MASKED

ATTENTION = "attention"  # what a recomputation policy calls the output and its log-sum-exp

_Arrays = TypeVar("_Arrays")


class _Shard(NamedTuple):
    """One device's keys and values."""

    k: KeyValueArray
    v: KeyValueArray
    keys: KeyIndices


class _Partial(NamedTuple):
    """Attention to the shards that a device has seen so far."""

    out: QueryArray
    lse: QueryStatistic


class _Residuals(NamedTuple):
    q: QueryArray
    k: KeyValueArray
    v: KeyValueArray
    queries: Queries
    keys: KeyIndices
    sinks: Sinks | None
    out: QueryArray
    lse: QueryStatistic


def balanced_order(length: int, devices: int) -> Int[np.ndarray, " length"]:
    """Returns an order of tokens that gives every device the same causal work.

    A row is cut into 2n chunks, and device i of n gets chunks i and 2n - 1 - i.
    """
    chunks = np.arange(length).reshape(2 * devices, -1)
    early = chunks[:devices]
    late = chunks[devices:][::-1]
    return np.stack([early, late], axis=1).ravel()


@partial(jax.custom_vjp, nondiff_argnums=(6, 7, 8))
def attend(
    q: QueryArray,
    k: KeyValueArray,
    v: KeyValueArray,
    queries: Queries,
    keys: KeyIndices,
    sinks: Sinks | None,
    options: Options,
    kernel: BlockKernel,
    axis: str | None,
) -> QueryArray:
    """Computes attention with `kernel`, round the mesh axis `axis` if there is one."""
    out, _ = _forward(q, k, v, queries, keys, sinks, options, kernel, axis)
    return out


def _pass_on(arrays: _Arrays, axis: str) -> _Arrays:
    """Sends arrays to the next device of the ring, and returns those of the previous one."""
    size = lax.axis_size(axis)
    return lax.ppermute(arrays, axis, [(source, (source + 1) % size) for source in range(size)])


def _forward(
    q: QueryArray,
    k: KeyValueArray,
    v: KeyValueArray,
    queries: Queries,
    keys: KeyIndices,
    sinks: Sinks | None,
    options: Options,
    kernel: BlockKernel,
    axis: str | None,
) -> tuple[QueryArray, _Residuals]:
    if axis is None:
        out, lse = kernel.forward(q, k, v, queries, keys, options)
    else:
        out, lse = _forward_round_ring(q, _Shard(k, v, keys), queries, options, kernel, axis)
    if sinks is not None:
        joint_lse = jnp.logaddexp(lse, sinks[:, None])
        out *= jnp.exp(lse - joint_lse)[..., None]
        lse = joint_lse
    out = checkpoint_name(out.astype(q.dtype), ATTENTION)
    lse = checkpoint_name(lse, ATTENTION)
    return out, _Residuals(q, k, v, queries, keys, sinks, out, lse)


def _forward_round_ring(
    q: QueryArray, own: _Shard, queries: Queries, options: Options, kernel: BlockKernel, axis: str
) -> _Partial:
    def merge(so_far: _Partial, shard: _Shard) -> _Partial:
        out, lse = kernel.forward(q, shard.k, shard.v, queries, shard.keys, options)
        joint_lse = jnp.logaddexp(so_far.lse, lse)
        earlier = so_far.out * jnp.exp(so_far.lse - joint_lse)[..., None]
        latest = out * jnp.exp(lse - joint_lse)[..., None]
        return _Partial(earlier + latest, joint_lse)

    def step(_: Array, carry: tuple[_Partial, _Shard]) -> tuple[_Partial, _Shard]:
        so_far, shard = carry
        # The kernel does not depend on the transfer beside it, so the two overlap.
        return merge(so_far, shard), _pass_on(shard, axis)

    empty = _Partial(jnp.zeros(output_shape(q, own.v)), jnp.full(q.shape[:-1], MASKED))
    so_far, last_shard = lax.fori_loop(0, lax.axis_size(axis) - 1, step, (empty, own))
    return merge(so_far, last_shard)


def _backward(
    options: Options, kernel: BlockKernel, axis: str | None, saved: _Residuals, d_out: QueryArray
) -> tuple[QueryArray, KeyValueArray, KeyValueArray, None, None, Sinks | None]:
    q, k, v, queries, keys, sinks, out, lse = saved
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    d_sinks = None
    if sinks is not None:
        sink_weights = jnp.exp(sinks[:, None] - lse)
        d_sinks = -(sink_weights * delta).sum((0, 2)).astype(sinks.dtype)
    if axis is None:
        d_q, d_k, d_v = kernel.backward(q, k, v, queries, keys, lse, delta, d_out, options)
        return d_q, d_k, d_v, None, None, d_sinks

    def step(_: Array, carry: tuple[Gradients, _Shard]) -> tuple[Gradients, _Shard]:
        sums, shard = carry
        # A shard's gradient follows one step behind it, so its transfer overlaps the kernel too.
        d_k, d_v = _pass_on((sums.k, sums.v), axis)
        part = kernel.backward(q, shard.k, shard.v, queries, shard.keys, lse, delta, d_out, options)
        return Gradients(sums.q + part.q, d_k + part.k, d_v + part.v), _pass_on(shard, axis)

    zeros = Gradients(jnp.zeros(q.shape), jnp.zeros(k.shape), jnp.zeros(v.shape))
    sums, _ = lax.fori_loop(0, lax.axis_size(axis), step, (zeros, _Shard(k, v, keys)))
    d_q = sums.q.astype(q.dtype)
    # One more step brings each gradient home.
    d_k, d_v = _pass_on((sums.k.astype(k.dtype), sums.v.astype(v.dtype)), axis)
    return d_q, d_k, d_v, None, None, d_sinks


attend.defvjp(_forward, _backward)

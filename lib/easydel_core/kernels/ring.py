"""Joins a forward and a backward block kernel into differentiable attention, on one device or round a ring."""

from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from easydel_core.kernels.blockwise import MASKED, Options, Queries

ATTENTION = "attention"  # the name of the output and its log-sum-exp to a recomputation policy


def balanced_order(length: int, devices: int) -> np.ndarray:
    """An order of tokens that gives device i chunks i and 2n-1-i of 2n, so that all have equal causal work."""
    chunks = np.arange(length).reshape(2 * devices, -1)
    return np.stack([chunks[:devices], chunks[: devices - 1 : -1]], axis=1).ravel()


def _pass_on(tree: Any, axis: str) -> Any:
    size = lax.axis_size(axis)
    return lax.ppermute(tree, axis, [(source, (source + 1) % size) for source in range(size)])


@partial(jax.custom_vjp, nondiff_argnums=(5, 6, 7))
def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Queries,
    keys: jax.Array,
    options: Options,
    kernel: ModuleType,
    axis: str | None,
) -> jax.Array:
    """`kernel` is `flash` or `blockwise`. Keys and values travel round the mesh axis `axis`, if there is one."""
    return _forward(q, k, v, queries, keys, options, kernel, axis)[0]


def _forward(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    queries: Queries,
    keys: jax.Array,
    options: Options,
    kernel: ModuleType,
    axis: str | None,
) -> tuple[jax.Array, tuple[Any, ...]]:
    def absorb(so_far: tuple[jax.Array, jax.Array], visitor: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        (out, lse), (k, v, keys) = so_far, visitor
        part, part_lse = kernel.forward(q, k, v, queries, keys, options)
        joint = jnp.logaddexp(lse, part_lse)
        return out * jnp.exp(lse - joint)[..., None] + part * jnp.exp(part_lse - joint)[..., None], joint

    if axis is None:
        out, lse = kernel.forward(q, k, v, queries, keys, options)
    else:
        # The kernel does not depend on the transfer beside it, so the two overlap.
        so_far, last = lax.fori_loop(
            0,
            lax.axis_size(axis) - 1,
            lambda _, carry: (absorb(*carry), _pass_on(carry[1], axis)),
            ((jnp.zeros(q.shape), jnp.full(q.shape[:-1], MASKED)), (k, v, keys)),
        )
        out, lse = absorb(so_far, last)
    out, lse = checkpoint_name(out.astype(q.dtype), ATTENTION), checkpoint_name(lse, ATTENTION)
    return out, (q, k, v, queries, keys, out, lse)


def _backward(
    options: Options, kernel: ModuleType, axis: str | None, saved: tuple[Any, ...], d_out: jax.Array
) -> tuple[Any, ...]:
    q, k, v, queries, keys, out, lse = saved
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1)
    if axis is None:
        return *kernel.backward(q, k, v, queries, keys, lse, delta, d_out, options), None, None

    def visit(_: jax.Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        """A block's gradient follows one step behind it, so that its transfer overlaps the kernel too."""
        d_q, d_kv, (k, v, keys) = carry
        d_k, d_v = _pass_on(d_kv, axis)
        parts = kernel.backward(q, k, v, queries, keys, lse, delta, d_out, options)
        return d_q + parts[0], (d_k + parts[1], d_v + parts[2]), _pass_on((k, v, keys), axis)

    start = (jnp.zeros(q.shape), (jnp.zeros(k.shape), jnp.zeros(v.shape)), (k, v, keys))
    d_q, (d_k, d_v), _ = lax.fori_loop(0, lax.axis_size(axis), visit, start)
    return d_q.astype(q.dtype), *_pass_on((d_k.astype(k.dtype), d_v.astype(v.dtype)), axis), None, None


attend.defvjp(_forward, _backward)

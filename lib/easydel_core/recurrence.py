"""Linear recurrences: Mamba-2's scan and the gated delta rule.

Each head has a float32 state S, [key_dim, value_dim]. For every token in turn,

    S = exp(log_decay) * S
    u = value                            in Mamba-2's scan
    u = rate * (value - key @ S)         in the delta rule
    S = S + outer(key, u)
    output = query @ S

A row is cut into chunks. Matmuls do all of a chunk's tokens at once, and only the state passes from
one chunk to the next, so time and memory are linear in the length. The backward pass keeps each
chunk's first state, and computes the rest of the chunk again.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from easydel_core.kernels import delta_rule
from easydel_core.kernels.chunks import (
    CHUNK,
    FORGET,
    Decay,
    Square,
    below_diagonal,
    decay_between,
    invert,
    matmul,
)
from easydel_core.mesh import IN_USE, layout, open_axes, pad_axis, per_device

INVERSE = "chunk_inverse"  # the name of a chunk's inverted matrix to a recomputation policy

State = Float[Array, "batch heads key_dim value_dim"]
Keys = Float[Array, "batch length groups key_dim"]
Values = Float[Array, "batch length heads value_dim"]
PerHead = Float[Array, "batch length heads"]
GroupedState = Float[Array, "batch groups members key_dim value_dim"]
ChunkValues = Float[Array, "batch groups members chunk value_dim"]


def linear_recurrence(
    queries: Keys,
    keys: Keys,
    values: Values,
    log_decay: PerHead,
    position: Int[Array, "batch length"],
    *,
    rate: PerHead | None = None,
    state: State | None = None,
    chunk: int = CHUNK,
    pallas: bool = False,
) -> tuple[Values, State]:
    """Runs the recurrence at the top of this module along each row.

    A device works on whole rows, so both `tp` and `sp` split the heads here.

    Args:
        queries: What reads the state. A group serves `heads // groups` consecutive heads.
        keys: Where a token writes, in the same groups.
        values: What it writes. The matmuls take their inputs in this dtype.
        log_decay: The logarithm of the share of the state that a token keeps. It is at most 0.
        position: Each token's place in its example. The state is emptied where it is 0.
        rate: The delta rule's step size. Without it, values are added as they are.
        state: The state before these tokens. By default it is empty.
        chunk: How many tokens XLA does at once, up to 256. It changes only the rounding.
        pallas: Whether the delta rule runs as a Pallas kernel, which is interpreted off a TPU.

    Returns:
        The outputs, in the dtype of `values`, and the state after the last token.
    """
    batch, length, heads, value_dim = values.shape
    if state is None:
        state = jnp.zeros((batch, heads, keys.shape[-1], value_dim), jnp.float32)
    log_decay = jnp.maximum(log_decay.astype(jnp.float32), FORGET)
    log_decay = jnp.where(position[..., None] == 0, FORGET, log_decay)

    head_axes = _axes_that_divide(heads)
    shards = math.prod(head_axes.values())
    groups = keys.shape[2]
    copies = math.lcm(groups, shards) // groups  # so that each device has whole groups
    if copies > 1:
        queries = jnp.repeat(queries, copies, axis=2)
        keys = jnp.repeat(keys, copies, axis=2)

    (row_axes,) = layout((batch,), ("batch",))
    of_tokens = PartitionSpec(row_axes, None, tuple(head_axes) or None)
    of_state = PartitionSpec(row_axes, tuple(head_axes) or None)
    uses_kernel = pallas and rate is not None and length > 1
    local = _with_pallas if uses_kernel else partial(_with_xla, chunk)
    run = per_device(local, (of_state, of_tokens), (of_tokens, of_state))
    return run(state, _Inputs(queries, keys, values, log_decay, rate))


def _axes_that_divide(heads: int) -> dict[str, int]:
    """Returns the mesh axes over which the heads can be split, with their sizes."""
    sizes = open_axes()
    chosen: dict[str, int] = {}
    for name in (*IN_USE["heads"], *IN_USE["length"]):
        size = sizes.get(name, 1)
        if size > 1 and heads % (size * math.prod(chosen.values())) == 0:
            chosen[name] = size
    return chosen


class _Inputs(NamedTuple):
    """What each token brings. In a chunk, heads come before tokens, as [groups, members]."""

    queries: jax.Array
    keys: jax.Array
    values: jax.Array
    log_decay: jax.Array
    rate: jax.Array | None


def _with_pallas(state: State, inputs: _Inputs) -> tuple[Values, State]:
    return delta_rule.gated_delta_rule(**inputs._asdict(), state=state)


def _with_xla(chunk: int, state: State, inputs: _Inputs) -> tuple[Values, State]:
    batch, length, heads, value_dim = inputs.values.shape
    groups = inputs.keys.shape[2]
    chunk = min(chunk, length)

    def into_chunks(x: jax.Array, head_shape: tuple[int, ...]) -> jax.Array:
        # A token of zeros neither decays the state nor writes to it.
        x = pad_axis(x, 1, chunk).reshape(batch, -1, chunk, *head_shape, *x.shape[3:])
        return jnp.moveaxis(x, (1, 2), (0, 2 + len(head_shape)))

    by_head = (groups, heads // groups)
    chunks = _Inputs(
        queries=into_chunks(inputs.queries, (groups,)),
        keys=into_chunks(inputs.keys, (groups,)),
        values=into_chunks(inputs.values, by_head),
        log_decay=into_chunks(inputs.log_decay, by_head),
        rate=None if inputs.rate is None else into_chunks(inputs.rate, by_head),
    )
    first = state.reshape(batch, *by_head, *state.shape[2:])
    if length == 1:
        last, output = _one_token(first, jax.tree.map(lambda x: x[0], chunks))
        outputs = output[None]
    else:
        policy = jax.checkpoint_policies.save_only_these_names(INVERSE)
        step = jax.checkpoint(_one_chunk, policy=policy, prevent_cse=False)
        last, outputs = lax.scan(step, first, chunks)
    outputs = jnp.moveaxis(outputs, (0, 4), (1, 2)).reshape(batch, -1, heads, value_dim)
    return outputs[:, :length], last.reshape(state.shape)


def _one_token(state: GroupedState, token: _Inputs) -> tuple[GroupedState, ChunkValues]:
    """Is `_one_chunk` for a chunk of one token, which needs no matmul."""
    query = token.queries.mT[:, :, None]
    key = token.keys.mT[:, :, None]
    state *= jnp.exp(token.log_decay)[..., None]
    written = token.values.astype(jnp.float32)
    if token.rate is not None:
        written = token.rate[..., None] * (written - (key * state).sum(-2, keepdims=True))
    state += key * written
    return state, (query * state).sum(-2, keepdims=True).astype(token.values.dtype)


def _one_chunk(state: GroupedState, tokens: _Inputs) -> tuple[GroupedState, ChunkValues]:
    """Returns the state after a chunk, and the chunk's outputs."""
    dtype = tokens.values.dtype
    decay = Decay.of(tokens.log_decay)
    between = decay_between(_differences(decay.coarse) + _differences(decay.fine))

    def read(vectors: jax.Array) -> ChunkValues:
        """What the state from before the chunk answers, once it has decayed to each token."""
        return decay.from_start[..., None] * matmul("bgik,bgmkv->bgmiv", vectors, state, dtype)

    def overlap(vectors: jax.Array) -> Square:
        """How much of what token j wrote is in the answer to token i's vector."""
        return between * matmul("bgik,bgjk->bgij", vectors, tokens.keys, dtype)[:, :, None]

    written = tokens.values
    if tokens.rate is not None:
        # What a token writes depends on what the earlier ones wrote: a triangular system.
        rate = tokens.rate[..., None]
        errors = rate * (tokens.values - read(tokens.keys))
        written = _solve(below_diagonal(rate * overlap(tokens.keys)), errors, dtype)

    within = matmul("bgmij,bgmjv->bgmiv", overlap(tokens.queries), written, dtype)
    outputs = read(tokens.queries) + within
    added = matmul("bgjk,bgmjv->bgmkv", tokens.keys, decay.to_end[..., None] * written, dtype)
    return decay.from_start[..., -1, None, None] * state + added, outputs.astype(dtype)


def _differences(totals: Float[Array, "*heads chunk"]) -> Square:
    return totals[..., :, None] - totals[..., None, :]


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _solve(lower: Square, targets: ChunkValues, dtype: DTypeLike) -> ChunkValues:
    """Returns the x for which `(I + lower) @ x` is `targets`."""
    return _solve_forward(lower, targets, dtype)[0]


def _solve_forward(
    lower: Square, targets: ChunkValues, dtype: DTypeLike
) -> tuple[ChunkValues, tuple[Square, ChunkValues]]:
    inverse = checkpoint_name(invert(lower, dtype), INVERSE)
    x = matmul("...ij,...jv->...iv", inverse, targets, dtype)
    return x, (inverse, x)


def _solve_backward(
    dtype: DTypeLike, saved: tuple[Square, ChunkValues], d_x: ChunkValues
) -> tuple[Square, ChunkValues]:
    inverse, x = saved
    d_targets = matmul("...ij,...iv->...jv", inverse, d_x, dtype)
    return -matmul("...iv,...jv->...ij", d_targets, x, dtype), d_targets


_solve.defvjp(_solve_forward, _solve_backward)

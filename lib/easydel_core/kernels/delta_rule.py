"""The gated delta rule as Pallas kernels. `easydel_core.recurrence` has the maths and a reference.

A program takes one chunk of one group: its queries and keys, and the values of its few member
heads. Chunks run in order, and the state stays in VMEM between them. So do a chunk's squares, which
XLA would write out after each of its many small matmuls.

The forward pass saves each chunk's first state and its inverted matrix. The backward pass goes
through the chunks in reverse, and computes the rest again.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, PyTree

from easydel_core.kernels.chunks import (
    CHUNK,
    Decay,
    below_diagonal,
    decay_between,
    invert,
    matmul,
    places,
)
from easydel_core.kernels.common import LANES
from easydel_core.mesh import on_tpu, pad_axis

MOST_MEMBERS = 4  # heads that one program takes, which bounds its VMEM

Row = Float[Array, "members 1 width"]
Column = Float[Array, "members height 1"]
Matrices = Float[Array, "members height width"]


class _Operands(NamedTuple):
    """The kernels' inputs, or their gradients. In a kernel, each array is a block's reference."""

    queries: Any  # [batch, length, groups * key_dim]
    keys: Any
    values: Any  # [batch, length, heads * value_dim]
    state: Any  # [batch, groups, members, key_dim, value_dim]
    rate: Any  # [batch, groups, chunks, members, 1, CHUNK]
    decay: Decay  # likewise
    across: Any  # the decay across a whole chunk, repeated to a row of value_dim


class _Results(NamedTuple):
    outputs: Any
    state: Any


class _Saved(NamedTuple):
    states: Any  # [batch, groups, chunks, members, key_dim, value_dim]
    inverses: Any  # [batch, groups, chunks, members, CHUNK, CHUNK]


def gated_delta_rule(
    queries: Float[Array, "batch length groups key_dim"],
    keys: Float[Array, "batch length groups key_dim"],
    values: Float[Array, "batch length heads value_dim"],
    log_decay: Float[Array, "batch length heads"],
    rate: Float[Array, "batch length heads"],
    state: Float[Array, "batch heads key_dim value_dim"],
) -> tuple[Float[Array, "batch length heads value_dim"], Float[Array, "batch heads key_dim _"]]:
    """Returns the outputs and the last state. No log decay may lie below `chunks.FORGET`."""
    batch, length, heads, value_dim = values.shape
    *_, shared_by, key_dim = keys.shape
    sharing = heads // shared_by
    members = max(size for size in range(1, MOST_MEMBERS + 1) if sharing % size == 0)
    groups = heads // members

    # Tokens and features that are padded with zeros change nothing.
    def side_by_side(x: jax.Array, copies: int = 1) -> jax.Array:
        x = pad_axis(pad_axis(x.astype(values.dtype), 1, CHUNK), 3, LANES)
        return (x.repeat(copies, axis=2) if copies > 1 else x).reshape(*x.shape[:2], -1)

    def in_rows(x: jax.Array) -> jax.Array:
        x = pad_axis(x.astype(jnp.float32), 1, CHUNK).reshape(batch, -1, CHUNK, groups, members)
        return x.transpose(0, 3, 1, 4, 2)

    state = pad_axis(pad_axis(state, 2, LANES), 3, LANES)
    decay = jax.tree.map(lambda x: x[..., None, :], Decay.of(in_rows(log_decay)))
    outputs, last = _run(
        _Operands(
            queries=side_by_side(queries, sharing // members),
            keys=side_by_side(keys, sharing // members),
            values=side_by_side(values),
            state=state.reshape(batch, groups, members, *state.shape[2:]),
            rate=in_rows(rate)[..., None, :],
            decay=decay,
            across=decay.from_start[..., -1:].repeat(state.shape[-1], axis=-1),
        )
    )
    outputs = outputs[:, :length].reshape(batch, length, heads, -1)
    return outputs[..., :value_dim], last.reshape(state.shape)[..., :key_dim, :value_dim]


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Cuts arrays into a block for each row, group and chunk."""

    operands: _Operands
    is_reversed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.operands.rate.shape[:3])

    def blocks_of(self, x: jax.Array | jax.ShapeDtypeStruct) -> pl.BlockSpec:
        """Returns the blocks of an array in any of the three layouts of `_Operands`."""
        _, groups, chunks = self.shape

        def chunk(step: jax.Array) -> jax.Array:
            return chunks - 1 - step if self.is_reversed else step

        block: tuple[int | None, ...]
        if x.ndim == 3:
            block = (None, CHUNK, x.shape[2] // groups)
            return pl.BlockSpec(block, lambda row, group, step: (row, chunk(step), group))
        if x.ndim == 5:
            block = (None, None, *x.shape[2:])
            return pl.BlockSpec(block, lambda row, group, step: (row, group, 0, 0, 0))
        block = (None, None, None, *x.shape[3:])
        return pl.BlockSpec(block, lambda row, group, step: (row, group, chunk(step), 0, 0, 0))

    def call(self, kernel: Callable[..., None], inputs: PyTree, like: PyTree, flops: int) -> PyTree:
        """Runs a kernel whose results are shaped `like` a tree. `flops` are one program's."""
        results = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), like)
        programs = math.prod(self.shape)
        members = self.operands.state.shape[2]
        arrays = jax.tree.leaves((inputs, results))
        return pl.pallas_call(
            kernel,
            out_shape=results,
            grid=self.shape,
            in_specs=jax.tree.map(self.blocks_of, inputs),
            out_specs=jax.tree.map(self.blocks_of, results),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary")
            ),
            cost_estimate=pl.CostEstimate(
                flops=programs * flops,
                transcendentals=programs * members * CHUNK**2,
                bytes_accessed=sum(x.size * x.dtype.itemsize for x in arrays),
            ),
            interpret=not on_tpu(),
            name="delta_rule_backward" if self.is_reversed else "delta_rule_forward",
        )(*inputs)


@jax.custom_vjp
def _run(operands: _Operands) -> _Results:
    return _run_forward(operands)[0]


def _run_forward(operands: _Operands) -> tuple[_Results, tuple[_Operands, _Saved]]:
    grid = _Grid(operands, is_reversed=False)
    members, key_dim, value_dim = operands.state.shape[2:]
    dtype = operands.values.dtype
    saved = _Saved(
        states=jax.ShapeDtypeStruct((*grid.shape, members, key_dim, value_dim), dtype),
        inverses=jax.ShapeDtypeStruct((*grid.shape, members, CHUNK, CHUNK), dtype),
    )
    inverting = 2 * (CHUNK.bit_length() - 2) * CHUNK**2
    of_a_head = inverting + 3 * key_dim * value_dim + 2 * CHUNK * value_dim
    flops = 2 * CHUNK * (members * of_a_head + 2 * CHUNK * key_dim)
    like = (_Results(operands.values, operands.state), saved)
    results, saved = grid.call(_forward_kernel, (operands,), like, flops)
    return results, (operands, saved)


def _run_backward(residuals: tuple[_Operands, _Saved], d_results: _Results) -> tuple[_Operands]:
    operands, saved = residuals
    members, key_dim, value_dim = operands.state.shape[2:]
    of_a_head = 8 * key_dim * value_dim + 5 * CHUNK * value_dim
    flops = 2 * CHUNK * (members * of_a_head + 5 * CHUNK * key_dim)
    grid = _Grid(operands, is_reversed=True)
    (gradients,) = grid.call(_backward_kernel, (operands, saved, d_results), (operands,), flops)
    return (gradients,)


_run.defvjp(_run_forward, _run_backward)


class _Chunk:
    """What both passes compute from a chunk's operands and its first state.

    Each array has the member heads first. Every product takes the values' dtype, and gives float32.
    """

    def __init__(self, refs: _Operands, state: Matrices) -> None:
        members = len(state)
        self.dtype = refs.values.dtype
        self.queries = refs.queries[...][None]
        self.keys = refs.keys[...][None]
        self.rate = _as_column(refs.rate[...])
        self.from_start = _as_column(refs.decay.from_start[...])
        self.to_end = _as_column(refs.decay.to_end[...])
        coarse = refs.decay.coarse[...]
        fine = refs.decay.fine[...]
        self.between = decay_between((_as_column(coarse) - coarse) + (_as_column(fine) - fine))
        self.key_overlap = self.between * self.times_transposed(self.keys, self.keys)
        self.query_overlap = self.between * self.times_transposed(self.queries, self.keys)
        self.key_answers = self.times(self.keys, state)
        self.query_answers = self.times(self.queries, state)
        self.errors = _load_heads(refs.values, members) - self.from_start * self.key_answers

    def times(self, a: Matrices, b: Matrices) -> Matrices:
        """Returns `a @ b`."""
        return self._product("mij,mjk->mik", a, b)

    def times_transposed(self, a: Matrices, b: Matrices) -> Matrices:
        """Returns `a @ b.T`."""
        return self._product("mij,mkj->mik", a, b)

    def transposed_times(self, a: Matrices, b: Matrices) -> Matrices:
        """Returns `a.T @ b`."""
        return self.times(a.astype(jnp.float32).mT, b)

    def _product(self, subscripts: str, a: Matrices, b: Matrices) -> Matrices:
        members = max(len(a), len(b))
        a, b = (jnp.broadcast_to(x.astype(self.dtype), (members, *x.shape[1:])) for x in (a, b))
        return matmul(subscripts, a, b, self.dtype)


def _forward_kernel(refs: _Operands, results: _Results, saved: _Saved) -> None:
    @pl.when(pl.program_id(2) == 0)
    def start() -> None:
        results.state[...] = refs.state[...]

    state = results.state[...]
    chunk = _Chunk(refs, state)
    inverse = invert(below_diagonal(chunk.rate * chunk.key_overlap), chunk.dtype)
    written = chunk.times(inverse, chunk.rate * chunk.errors)
    outputs = chunk.from_start * chunk.query_answers + chunk.times(chunk.query_overlap, written)
    added = chunk.transposed_times(chunk.keys, chunk.to_end * written)

    _store_heads(results.outputs, outputs)
    results.state[...] = refs.across[...] * state + added
    saved.states[...] = state.astype(chunk.dtype)
    saved.inverses[...] = inverse


def _backward_kernel(refs: _Operands, saved: _Saved, d_results: _Results, d: _Operands) -> None:
    """Undoes `_forward_kernel` from its last line up. `d.state` passes from chunk to chunk."""

    @pl.when(pl.program_id(2) == 0)
    def start() -> None:
        d.state[...] = d_results.state[...]

    state = saved.states[...]
    inverse = saved.inverses[...]
    chunk = _Chunk(refs, state)
    written = chunk.times(inverse, chunk.rate * chunk.errors)
    d_outputs = _load_heads(d_results.outputs, len(state))
    d_next_state = d.state[...]

    d_added = chunk.times(chunk.keys, d_next_state)
    d_written = chunk.to_end * d_added + chunk.transposed_times(chunk.query_overlap, d_outputs)
    d_query_overlap = chunk.times_transposed(d_outputs, written)
    d_targets = chunk.transposed_times(inverse, d_written)
    d_lower = below_diagonal(-chunk.times_transposed(d_targets, written))
    d_key_overlap = chunk.rate * d_lower
    d_errors = chunk.rate * d_targets
    d_key_answers = -chunk.from_start * d_errors
    d_query_answers = chunk.from_start * d_outputs

    _store_heads(d.values, d_errors)
    d.state[...] = (
        refs.across[...] * d_next_state
        + chunk.transposed_times(chunk.keys, d_key_answers)
        + chunk.transposed_times(chunk.queries, d_query_answers)
    )

    d_key_products = _over_members(chunk.between * d_key_overlap)
    d_query_products = _over_members(chunk.between * d_query_overlap)
    d_queries = _over_members(chunk.times_transposed(d_query_answers, state))
    d_queries += chunk.times(d_query_products, chunk.keys)
    d_keys = _over_members(chunk.times_transposed(d_key_answers, state))
    d_keys += _over_members(chunk.times_transposed(chunk.to_end * written, d_next_state))
    d_keys += chunk.transposed_times(d_query_products, chunk.queries)
    d_keys += chunk.times(d_key_products + d_key_products.mT, chunk.keys)
    _store_heads(d.queries, d_queries)
    _store_heads(d.keys, d_keys)

    d_log_between = d_key_overlap * chunk.key_overlap
    d_log_between += below_diagonal(d_query_overlap * chunk.query_overlap)
    d_from_start = d_outputs * chunk.query_answers - d_errors * chunk.key_answers
    d.rate[...] = _row_sums(d_targets * chunk.errors) + _row_sums(d_lower * chunk.key_overlap)
    d.decay.coarse[...] = jnp.zeros_like(d.decay.coarse)
    d.decay.fine[...] = _column_sums(d_log_between.mT - d_log_between)
    d.decay.from_start[...] = _row_sums(d_from_start)
    d.decay.to_end[...] = _row_sums(d_added * written)
    d.across[...] = _column_sums(d_next_state * state.astype(jnp.float32))


def _load_heads(ref: Any, members: int) -> Matrices:
    """Reads a block in which heads lie side by side, in float32."""
    width = ref.shape[1] // members
    heads = [ref[:, member * width : (member + 1) * width] for member in range(members)]
    return jnp.stack([head.astype(jnp.float32) for head in heads])


def _store_heads(ref: Any, heads: Matrices) -> None:
    members, _, width = heads.shape
    for member in range(members):
        ref[:, member * width : (member + 1) * width] = heads[member].astype(ref.dtype)


def _as_column(row: Row) -> Column:
    """Transposes a row. Columns are not passed in, since HBM would pad each to 128 lanes."""
    rows, columns = places(row.shape[-1])
    return jnp.where(rows == columns, row, 0.0).sum(2, keepdims=True)


def _over_members(x: Matrices) -> Matrices:
    return x.sum(0, keepdims=True)


def _column_sums(x: Matrices) -> Row:
    return x.sum(1, keepdims=True)


def _row_sums(x: Matrices) -> Row:
    return _column_sums(x.mT)

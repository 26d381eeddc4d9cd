"""How the flash kernels walk over the tiles of the score matrix.

The grid is (row, key head, query head within its group, query block, key block). Each tile's kind
is prefetched into scalar memory. A tile that no query sees is neither fetched nor computed, and one
that all of them see is not masked.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool

from easydel_core.kernels.blocks import (
    KeyIndices,
    KeyValueArray,
    Options,
    Queries,
    QueryArray,
    live_blocks,
    span,
    unmasked_blocks,
)
from easydel_core.kernels.common import vmem_limit

HIDDEN = 0
MASKED_TILE = 1
UNMASKED_TILE = 2


class Step(NamedTuple):
    """A place in the grid, or the grid's size."""

    row: Array | int
    kv_head: Array | int
    member: Array | int  # which of the query heads that share the key head
    query_block: Array | int
    key_block: Array | int

    def head(self, size: "Step") -> Array | int:
        return self.kv_head * size.member + self.member

    def is_first_visit(self) -> Bool[Array, ""]:
        """Whether no earlier step has met this block of keys."""
        return jnp.logical_and(self.member == 0, self.query_block == 0)

    def is_last_visit(self, size: "Step") -> Bool[Array, ""]:
        """Whether no later step meets it."""
        is_last_member = self.member == size.member - 1
        return jnp.logical_and(is_last_member, self.query_block == size.query_block - 1)


def current_step() -> Step:
    """Tells a kernel where it is."""
    return Step(*map(pl.program_id, range(len(Step._fields))))


class Schedule(NamedTuple):
    """What is in scalar memory."""

    starts: Ref | Array  # [rows, query blocks]: the span of key blocks that are fetched
    ends: Ref | Array
    kinds: Ref | Array  # of every tile. It is flat, since each axis of scalar memory is padded.

    def for_visible_tile(self, step: Step, size: Step, compute: Callable[[bool], None]) -> None:
        """Calls `compute(is_masked)` unless the step's tile is hidden."""
        tile = (step.row * size.query_block + step.query_block) * size.key_block + step.key_block
        kind = self.kinds[tile]
        pl.when(kind == MASKED_TILE)(lambda: compute(True))
        pl.when(kind == UNMASKED_TILE)(lambda: compute(False))

    def fetched_block(self, step: Step) -> Array:
        """Clamps the key block to the span. Pallas fetches nothing while the index stays."""
        start = self.starts[step.row, step.query_block]
        end = self.ends[step.row, step.query_block]
        return jnp.maximum(jnp.minimum(step.key_block, end - 1), start)


class Output(NamedTuple):
    """A kernel's result: an array of its shape and dtype, and how it is cut into blocks."""

    like: Array | jax.ShapeDtypeStruct
    spec: pl.BlockSpec


BlockIndex = tuple[Array | int, ...]


class Grid:
    """The grid and the block specs for some queries and keys."""

    def __init__(
        self, q: QueryArray, v: KeyValueArray, queries: Queries, keys: KeyIndices, options: Options
    ) -> None:
        rows, heads, length, depth = q.shape
        _, kv_heads, key_length, value_depth = v.shape
        block_q = options.block_q
        block_k = options.block_k
        size = Step(rows, kv_heads, heads // kv_heads, length // block_q, key_length // block_k)
        self.size = size
        self._options = options

        live = live_blocks(queries, keys, block_q, block_k)
        unmasked = unmasked_blocks(queries, keys, block_q, block_k)
        kinds = jnp.where(live, jnp.where(unmasked, UNMASKED_TILE, MASKED_TILE), HIDDEN)
        self._schedule = Schedule(*span(live), kinds.ravel())

        def of_queries(step: Step, _: Array) -> BlockIndex:
            return step.row, step.head(size), step.query_block, 0

        def of_keys(step: Step, fetched: Array) -> BlockIndex:
            return step.row, step.kv_head, fetched, 0

        def of_finished_keys(step: Step, _: Array) -> BlockIndex:
            """Stays on the first block until the sums are whole, so each block is written once."""
            return step.row, step.kv_head, jnp.where(step.is_last_visit(size), step.key_block, 0), 0

        self.q = _spec((None, None, block_q, depth), of_queries)
        self.k = _spec((None, None, block_k, depth), of_keys)
        self.v = _spec((None, None, block_k, value_depth), of_keys)
        self.out = _spec((None, None, block_q, value_depth), of_queries)
        self.d_k = _spec((None, None, block_k, depth), of_finished_keys)
        self.d_v = _spec((None, None, block_k, value_depth), of_finished_keys)
        self.statistic = _spec(
            (None, None, 1, block_q),
            lambda step, _: (step.row, step.head(size), 0, step.query_block),
        )
        query_row = _spec((None, 1, block_q), lambda step, _: (step.row, 0, step.query_block))
        self.queries = jax.tree.map(lambda _: query_row, queries)
        self.keys = _spec((None, 1, block_k), lambda step, fetched: (step.row, 0, fetched))

    def bind(
        self,
        kernel: Callable[..., None],
        *,
        name: str,
        inputs: Sequence[pl.BlockSpec | Queries],
        outputs: Sequence[Output],
        scratch_shapes: Sequence[tuple[int, ...]],
        parallel_axes: int,
    ) -> Callable[..., Sequence[Array]]:
        """Returns a function that runs `kernel` over this grid, with float32 scratch buffers.

        The grid's first `parallel_axes` axes may be shared between a chip's cores.
        """
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=tuple(self.size),
            in_specs=inputs,
            out_specs=[output.spec for output in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch_shapes],
        )
        semantics: list[Literal["parallel", "arbitrary"]] = [
            "parallel" if axis < parallel_axes else "arbitrary" for axis in range(len(self.size))
        ]
        call = pl.pallas_call(
            partial(kernel, size=self.size, options=self._options),
            out_shape=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in outputs],
            grid_spec=grid_spec,
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=tuple(semantics), vmem_limit_bytes=vmem_limit()
            ),
            interpret=self._options.interpret,
            name=name,
        )
        return partial(call, self._schedule)


def _spec(
    shape: tuple[int | None, ...], block_of: Callable[[Step, Array], BlockIndex]
) -> pl.BlockSpec:
    """Returns a spec whose block follows from the step and the key block that it fetches."""

    def index(*arguments: Array | Schedule) -> BlockIndex:
        *place, schedule = arguments
        assert isinstance(schedule, Schedule)
        step = Step._make(place)
        return block_of(step, schedule.fetched_block(step))

    return pl.BlockSpec(shape, index)

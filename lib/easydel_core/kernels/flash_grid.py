"""How the flash kernels walk over the tiles of the score matrix.

The grid is (row, head, outer block, inner block). A kernel accumulates the results of one outer
block while it steps through the inner blocks. The span of inner blocks that are live is prefetched
into scalar memory, so that the others are neither fetched nor computed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Bool

from easydel_core.kernels.blocks import KeyValueArray, Options, Queries, QueryArray, span

ROW_AXIS = 0
HEAD_AXIS = 1
OUTER_AXIS = 2
INNER_AXIS = 3
GROUP_AXIS = 4  # only in a walk by key: the query heads that share the key head


class Output(NamedTuple):
    """A kernel's result: an array of its shape and dtype, and how it is cut into blocks."""

    like: Array | jax.ShapeDtypeStruct
    spec: pl.BlockSpec


class _Tile(NamedTuple):
    """The tile that a step of the grid works on."""

    row: Array
    head: Array
    query_block: Array
    key_block: Array


def is_live(starts: Ref, ends: Ref) -> Bool[Array, ""]:
    """Tells a kernel whether its current inner block lies in the live span."""
    row = pl.program_id(ROW_AXIS)
    outer = pl.program_id(OUTER_AXIS)
    has_started = starts[row, outer] <= pl.program_id(INNER_AXIS)
    return has_started & (pl.program_id(INNER_AXIS) < ends[row, outer])


def _nearest_live(starts: Ref, ends: Ref, row: Array, outer: Array, inner: Array) -> Array:
    """Clamps an inner block to the live span. Pallas fetches nothing while the index stays."""
    return jnp.maximum(jnp.minimum(inner, ends[row, outer] - 1), starts[row, outer])


def _tile_by_query(
    row: Array, head: Array, outer: Array, inner: Array, starts: Ref, ends: Ref
) -> _Tile:
    return _Tile(row, head, outer, _nearest_live(starts, ends, row, outer, inner))


def _tile_by_key(
    group: int,
    row: Array,
    kv_head: Array,
    outer: Array,
    inner: Array,
    member: Array,
    starts: Ref,
    ends: Ref,
) -> _Tile:
    nearest = _nearest_live(starts, ends, row, outer, inner)
    head = kv_head * group + jnp.where(nearest == inner, member, 0)
    return _Tile(row, head, nearest, outer)


class Grid:
    """The grid and the block specs of one walk, whose outer blocks are queries or keys."""

    def __init__(
        self,
        q: QueryArray,
        v: KeyValueArray,
        live: Bool[Array, "batch query_blocks key_blocks"],
        options: Options,
        *,
        by_key: bool,
    ) -> None:
        batch, heads, _, depth = q.shape
        _, query_blocks, key_blocks = live.shape
        _, kv_heads, _, value_depth = v.shape
        group = heads // kv_heads
        block_q = options.block_q
        block_k = options.block_k
        fields = len(Queries._fields)
        self._options = options
        self._live = span(live.mT if by_key else live)
        self._shape: tuple[int, ...]
        self._tile_at: Callable[..., _Tile]
        if by_key:
            # Tiles are [keys, queries], so the queries' masks are rows and the keys are a column.
            self._shape = (batch, kv_heads, key_blocks, query_blocks, group)
            self._tile_at = partial(_tile_by_key, group)
            queries = self._spec((None, fields, block_q), lambda t: (t.row, 0, t.query_block))
            keys = self._spec((None, block_k, 1), lambda t: (t.row, t.key_block, 0))
        else:
            self._shape = (batch, heads, query_blocks, key_blocks)
            self._tile_at = _tile_by_query
            queries = self._spec((None, block_q, fields), lambda t: (t.row, t.query_block, 0))
            keys = self._spec((None, 1, block_k), lambda t: (t.row, 0, t.key_block))

        def of_queries(tile: _Tile) -> tuple[Array | int, ...]:
            return tile.row, tile.head, tile.query_block, 0

        def of_keys(tile: _Tile) -> tuple[Array | int, ...]:
            return tile.row, lax.div(tile.head, group), tile.key_block, 0

        self.q = self._spec((None, None, block_q, depth), of_queries)
        self.k = self._spec((None, None, block_k, depth), of_keys)
        self.v = self._spec((None, None, block_k, value_depth), of_keys)
        self.out = self._spec((None, None, block_q, value_depth), of_queries)
        self.statistic = self._spec(
            (None, None, 1, block_q), lambda t: (t.row, t.head, 0, t.query_block)
        )
        self.forward_inputs = [self.q, self.k, self.v, queries, keys]
        self.backward_inputs = [*self.forward_inputs, self.statistic, self.statistic, self.out]

    def _spec(
        self, shape: tuple[int | None, ...], block_of: Callable[[_Tile], tuple[Array | int, ...]]
    ) -> pl.BlockSpec:
        return pl.BlockSpec(shape, lambda *step: block_of(self._tile_at(*step)))

    def bind(
        self,
        kernel: Callable[..., None],
        *,
        name: str,
        inputs: Sequence[pl.BlockSpec],
        outputs: Sequence[Output],
        scratch_shapes: Sequence[tuple[int, int]],
    ) -> Callable[..., Sequence[Array]]:
        """Returns a function that runs `kernel` over this grid, with float32 scratch buffers."""
        grid_spec = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(self._live),
            grid=self._shape,
            in_specs=inputs,
            out_specs=[output.spec for output in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch_shapes],
        )
        semantics: list[Literal["parallel", "arbitrary"]] = [
            "parallel" if axis < INNER_AXIS else "arbitrary" for axis in range(len(self._shape))
        ]
        call = pl.pallas_call(
            partial(kernel, options=self._options),
            out_shape=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like, _ in outputs],
            grid_spec=grid_spec,
            compiler_params=pltpu.CompilerParams(dimension_semantics=tuple(semantics)),
            interpret=self._options.interpret,
            name=name,
        )
        return partial(call, self._live.starts, self._live.ends)

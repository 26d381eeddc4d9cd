"""Multiplies rows that are sorted by expert, each by its own expert's matrix.

`pallas` is megablox's `gmm`, and `plain` is its reference. In both, `group_sizes` counts each
expert's rows. The results of any rows after those mean nothing, and may be NaN.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import chex
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox
from jaxtyping import Array, Float, Int

from easydel_core.kernels.common import LANES
from easydel_core.mesh import on_tpu, pad_axis, round_up
from easydel_core.precision import precision_for, with_precision_for

MOST_TILE_ROWS = 512
MOST_TILE_ROW_BYTES = 2048

Tiles = tuple[int, int, int]  # rows, inputs and outputs
Tiling = Tiles | Callable[[int, int, int], Tiles]


@dataclasses.dataclass(frozen=True)
class _TileEachSide:
    """Chooses tiles for each pass anew. It compares by value, since `gmm` is jitted on it."""

    tile_rows: int
    widest: int

    def __call__(self, rows: int, inputs: int, outputs: int) -> Tiles:
        return self.tile_rows, _even_tile(inputs, self.widest), _even_tile(outputs, self.widest)


def pallas(
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "experts inputs outputs"],
    group_sizes: Int[Array, " experts"],
) -> Float[Array, "rows outputs"]:
    """Runs the Pallas kernel, which visits a tile of rows once for each expert that it holds."""
    _assert_operands(x, matrices, group_sizes)
    experts, inputs, outputs = matrices.shape
    # A tile that two experts share is computed twice, so tiles stay well below the mean group.
    half_a_group = len(x) // experts // 2
    tile_rows = min(max(half_a_group // LANES, 1) * LANES, MOST_TILE_ROWS)
    widest = MOST_TILE_ROW_BYTES // x.dtype.itemsize
    # The backward pass swaps inputs and outputs, so one width must serve both.
    tile_width = min(_even_tile(inputs, widest), _even_tile(outputs, widest))
    tiling: Tiling = (tile_rows, tile_width, tile_width)
    if min(inputs, outputs) <= LANES:  # an adapter's factor, whose rank must not narrow both sides
        tiling = _TileEachSide(tile_rows, widest)
    gmm = partial(
        megablox.gmm,
        preferred_element_type=x.dtype,
        tiling=tiling,
        interpret=not on_tpu(),
    )
    padded = pad_axis(x, 0, tile_rows)
    return with_precision_for(x.dtype, gmm)(padded, matrices, group_sizes)[: len(x)]


def plain(
    x: Float[Array, "rows inputs"],
    matrices: Float[Array, "experts inputs outputs"],
    group_sizes: Int[Array, " experts"],
) -> Float[Array, "rows outputs"]:
    """Pads each group to whole tiles, and multiplies all tiles in one batched matmul.

    A tile has about the mean group's size, so the padding at most doubles the work.
    """
    _assert_operands(x, matrices, group_sizes)
    rows, inputs = x.shape
    experts = len(matrices)
    tile_rows = max(rows // experts, 1)
    tiles = min(rows, math.ceil(rows / tile_rows) + experts)
    group_ends = jnp.cumsum(group_sizes)
    tiles_per_group = -(-group_sizes // tile_rows)
    tile_ends = jnp.cumsum(tiles_per_group)
    expert_of_row = jnp.searchsorted(group_ends, jnp.arange(rows), side="right")
    expert_of_tile = jnp.searchsorted(tile_ends, jnp.arange(tiles), side="right")
    expert_of_tile = jnp.minimum(expert_of_tile, experts - 1)  # the last tiles may be unused
    padding_so_far = tile_ends * tile_rows - group_ends
    slots = jnp.arange(rows) + jnp.pad(padding_so_far, (1, 0))[expert_of_row]
    padded = jnp.zeros((tiles * tile_rows, inputs), x.dtype).at[slots].set(x, unique_indices=True)
    with precision_for(x.dtype):
        products = padded.reshape(tiles, tile_rows, -1) @ matrices[expert_of_tile]
    return products.reshape(tiles * tile_rows, -1)[slots]


def _even_tile(size: int, widest: int) -> int:
    """Returns the width, in whole lanes, that cuts `size` into the fewest and most even tiles."""
    tiles = math.ceil(size / widest)
    return round_up(math.ceil(size / tiles), LANES)


def _assert_operands(x: Array, matrices: Array, group_sizes: Array) -> None:
    chex.assert_rank(x, 2)
    chex.assert_shape(matrices, (len(group_sizes), x.shape[1], None))
    chex.assert_type(matrices, x.dtype)
    chex.assert_type(group_sizes, int)

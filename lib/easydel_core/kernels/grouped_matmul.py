"""Rows sorted by expert, each times its own expert's matrix: megablox `gmm`, and its plain twin."""

import math
from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox

from easydel_core.mesh import on_tpu, pad_axis, round_up
from easydel_core.precision import precision_for, with_precision_for

LANES = 128


def _assert_operands(x: jax.Array, matrices: jax.Array, group_sizes: jax.Array) -> None:
    chex.assert_rank(x, 2)
    chex.assert_shape(matrices, (len(group_sizes), x.shape[1], None))
    chex.assert_type(matrices, x.dtype)
    chex.assert_type(group_sizes, int)


def pallas(x: jax.Array, matrices: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """x: [rows, inputs]; matrices: [experts, inputs, outputs]; `group_sizes` [experts] sums to the rows."""
    _assert_operands(x, matrices, group_sizes)
    # A tile that two experts share is computed twice, so tiles stay well below the mean group.
    rows = min(max(len(x) // len(matrices) // 2 // LANES, 1) * LANES, 512)
    widest = 2048 // x.dtype.itemsize
    inputs, outputs = (round_up(math.ceil(size / math.ceil(size / widest)), LANES) for size in matrices.shape[1:])
    tiling = (rows, min(inputs, outputs), min(inputs, outputs))  # the backward pass swaps the last two
    interpret = not on_tpu()
    gmm = partial(megablox.gmm, preferred_element_type=x.dtype, tiling=tiling, interpret=interpret)
    return with_precision_for(x.dtype, gmm)(pad_axis(x, 0, rows), matrices, group_sizes)[: len(x)]


def plain(x: jax.Array, matrices: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """Pads each group to whole tiles of about the mean group's size, which at most doubles the routed work."""
    _assert_operands(x, matrices, group_sizes)
    rows, experts = len(x), len(matrices)
    size = max(rows // experts, 1)
    tiles = min(rows, math.ceil(rows / size) + experts)
    group_ends, tile_ends = jnp.cumsum(group_sizes), jnp.cumsum(-(-group_sizes // size))
    expert_of_row = jnp.searchsorted(group_ends, jnp.arange(rows), side="right")
    expert_of_tile = jnp.minimum(jnp.searchsorted(tile_ends, jnp.arange(tiles), side="right"), experts - 1)
    padding = tile_ends * size - group_ends
    slots = jnp.arange(rows) + jnp.pad(padding, (1, 0))[expert_of_row]
    spread = jnp.zeros((tiles * size, x.shape[1]), x.dtype).at[slots].set(x, unique_indices=True)
    with precision_for(x.dtype):
        products = spread.reshape(tiles, size, -1) @ matrices[expert_of_tile]
    return products.reshape(tiles * size, -1)[slots]

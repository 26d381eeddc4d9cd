"""Chooses each query's keys by an indexer's scores, in memory that is linear in the length.

Keys are chosen in units of some neighbouring tokens. A choice names each unit by its first token.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from easydel_core.kernels.blocks import Queries
from easydel_core.kernels.common import LANES
from easydel_core.mesh import layout, pad_axis, per_device
from easydel_core.precision import precision_for

NONE = -LANES  # in a choice, in place of a unit; no key lies there
MOST_QUERIES = 128  # that are scored at once
MOST_SCORES = 2**26  # of all their heads

IndexQueries = Float[Array, "batch queries heads depth"]
HeadWeights = Float[Array, "batch queries heads"]
UnitKeys = Float[Array, "batch units depth"]
Starts = Int[Array, "batch units"]  # of each unit, or `NONE` where there is none
Choice = Int[Array, "batch queries count"]


def best_units(
    queries: IndexQueries,
    weights: HeadWeights,
    keys: UnitKeys,
    starts: Starts,
    visible: Queries,
    *,
    count: int,
    unit: int,
) -> Choice:
    """Returns the `count` best units of those that each query sees whole.

    A unit's score is the sum over heads of `weight * relu(query @ key)`. The earlier wins a tie.
    """
    per_query = layout(queries.shape[:2], ("batch", "length"))
    per_row = PartitionSpec(per_query[0])
    local = partial(_best_in_chunks, count=count, unit=unit)
    in_specs = (per_query, per_query, per_row, per_row, per_query)
    inputs = lax.stop_gradient((queries, weights, keys, starts, visible))
    return per_device(local, in_specs, per_query)(*inputs)


def _best_in_chunks(
    queries: IndexQueries,
    weights: HeadWeights,
    keys: UnitKeys,
    starts: Starts,
    visible: Queries,
    *,
    count: int,
    unit: int,
) -> Choice:
    batch, length, heads, _ = queries.shape
    fitting = MOST_SCORES // (batch * heads * keys.shape[1])
    size = min(max(fitting // 8 * 8, 8), MOST_QUERIES, length)

    def in_chunks(x: Array) -> Array:
        return pad_axis(x, 1, size).reshape(batch, -1, size, *x.shape[2:]).swapaxes(0, 1)

    def best(chunk: tuple[IndexQueries, HeadWeights, Queries]) -> Choice:
        queries, weights, visible = chunk
        with precision_for(keys.dtype):
            dots = jnp.einsum("bqhd,bud->bqhu", queries, keys, preferred_element_type=jnp.float32)
        scores = (jax.nn.relu(dots) * weights[..., None]).sum(2)
        visible = visible.map(lambda field: field[..., None])
        is_whole = visible.see(starts[:, None]) & visible.see(starts[:, None] + unit - 1)
        # `top_k` would rank -0.0 below 0.0.
        scores = jnp.where(is_whole, jnp.where(scores == 0, 0, scores), -jnp.inf)
        top, places = lax.top_k(scores, min(count, keys.shape[1]))
        chosen = jnp.take_along_axis(starts[:, None], places, axis=-1)
        return jnp.where(top > -jnp.inf, chosen, NONE)

    chosen = lax.map(best, jax.tree.map(in_chunks, (queries, weights, visible)))
    return chosen.swapaxes(0, 1).reshape(batch, -1, chosen.shape[-1])[:, :length]


def as_mask(choice: Choice, keys: int, unit: int) -> Bool[Array, "batch queries keys"]:
    """Marks the keys of each query's units. It is for a block of queries at a time.

    A place's high and low digits are one-hot apart, and meet in a matmul. A scatter would write the
    places one by one on a TPU.
    """
    high = jax.nn.one_hot(choice // LANES, math.ceil(keys / LANES), dtype=jnp.bfloat16)
    low = jax.nn.one_hot(choice % LANES, LANES, dtype=jnp.bfloat16)
    counts = jnp.einsum("bqnh,bqnl->bqhl", high, low, precision="default")
    is_start = counts.reshape(*choice.shape[:2], -1)[..., :keys] > 0
    padded = jnp.pad(is_start, ((0, 0), (0, 0), (unit - 1, 0)))
    return jnp.stack([padded[..., shift : shift + keys] for shift in range(unit)]).any(0)

"""Pallas kernels for decoding, which read and write one layer of a stacked cache where it lies.

With XLA's own scatter and matmul, the compiler copies the cache into another layout, and then each
layer out of it. The attention kernel also reads no block beyond a row's length.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from easydel_core.kernels.common import LANES, MASKED, capped, vmem_limit
from easydel_core.mesh import on_tpu, round_up
from easydel_core.precision import precision_for

BLOCK_BYTES = 2**20  # of the cache; a copy this long runs at the memory's full rate
WRITTEN_SLOTS = 16  # a tile of bfloat16 has this many rows, and is the least that can be written

Stack = Float[Array, "layers batch heads slots width"]
PerRow = Int[Array, " batch"]
Columns = tuple[int, int]  # the start and the end of a part of each entry


def write(
    stack: Stack, layer: Int[Array, ""], slot: PerRow, entries: Float[Array, "batch heads width"]
) -> Stack:
    """Puts each row's entry into its slot, in place."""
    _, batch, heads, slots, width = stack.shape
    tile = min(WRITTEN_SLOTS, slots)

    def kernel(layer: Array, slot: Array, old: Array, new: Array, result: Array) -> None:
        place = lax.broadcasted_iota(jnp.int32, old.shape, 1)
        is_new = place == lax.rem(slot[pl.program_id(0)], tile)
        # Older chips select only among 32-bit values.
        merged = jnp.where(is_new, new[...], old[...].astype(jnp.float32))
        result[...] = merged.astype(result.dtype)

    of_stack = pl.BlockSpec(
        (None, None, heads, tile, width),
        lambda row, layer, slot: (layer[0], row, 0, lax.div(slot[row], tile), 0),
    )
    of_entry = pl.BlockSpec((None, heads, 1, width), lambda row, *_: (row, 0, 0, 0))
    moved = 2 * batch * heads * tile * width
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(stack.shape, stack.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(2, (batch,), [of_stack, of_entry], of_stack),
        input_output_aliases={2: 0},
        cost_estimate=pl.CostEstimate(
            flops=moved, transcendentals=0, bytes_accessed=moved * stack.dtype.itemsize
        ),
        interpret=not on_tpu(),
        name="cache_write",
    )(layer[None], slot, stack, entries[:, :, None].astype(jnp.float32))


def attend(
    q: Float[Array, "batch heads group depth"],
    stack: Stack,
    layer: Int[Array, ""],
    position: PerRow,
    reach: PerRow,
    sinks: Float[Array, "heads group"],
    *,
    keys: Columns,
    values: Columns,
    soft_cap: float | None,
) -> Float[Array, "batch heads group value_depth"]:
    """Attends to each row's newest entry, and to the `reach` before it."""
    batch, heads, group, _ = q.shape
    slots, width = stack.shape[-2:]
    # Columns are read in whole registers. The queries get zeros for those that are no keys.
    read_keys = _in_whole_lanes(keys, width)
    read_values = _in_whole_lanes(values, width)
    q = jnp.pad(q, [(0, 0)] * 3 + [(keys[0] - read_keys[0], read_keys[1] - keys[1])])
    fitting = BLOCK_BYTES // (heads * width * stack.dtype.itemsize) // LANES * LANES
    block = min(max(fitting, LANES), slots)

    def last_block(row: Array, position: Array) -> Array:
        return lax.div(jnp.minimum(position[row], slots - 1), block)

    def of_row(depth: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, heads, group, depth), lambda row, *_: (row, 0, 0, 0))

    # A block that is asked for twice in a row is fetched once.
    of_stack = pl.BlockSpec(
        (None, None, heads, block, width),
        lambda row, step, layer, position, _: (
            (layer[0], row, 0, jnp.minimum(step, last_block(row, position)), 0)
        ),
    )
    of_sinks = pl.BlockSpec((heads, group, 1), lambda *_: (0, 0, 0))
    result_width = read_values[1] - read_values[0]
    sums = [(heads, group, 1), (heads, group, 1), (heads, group, result_width)]
    with precision_for(q.dtype):
        result = pl.pallas_call(
            partial(_attend_to_block, slots, read_keys, read_values, soft_cap),
            out_shape=jax.ShapeDtypeStruct((batch, heads, group, result_width), q.dtype),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=3,
                grid=(batch, pl.cdiv(slots, block)),
                in_specs=[of_row(q.shape[-1]), of_stack, of_sinks],
                out_specs=of_row(result_width),
                scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=vmem_limit()
            ),
            interpret=not on_tpu(),
            name="decode_attention",
        )(layer[None], position, reach, q, stack, sinks[..., None])
    return result[..., values[0] - read_values[0] : values[1] - read_values[0]]


def _in_whole_lanes(columns: Columns, width: int) -> Columns:
    return columns[0] // LANES * LANES, min(round_up(columns[1], LANES), width)


def _attend_to_block(
    slots: int,
    keys: Columns,
    values: Columns,
    soft_cap: float | None,
    layer: Array,
    positions: Array,
    reaches: Array,
    q: Array,
    entries: Array,
    sinks: Array,
    result: Array,
    max_score: Array,
    sum_exp: Array,
    weighted_values: Array,
) -> None:
    """One step of an online softmax. A sink is a score that is there from the start."""
    row = pl.program_id(0)
    step = pl.program_id(1)
    block = entries.shape[1]
    position = positions[row]

    @pl.when(step == 0)
    def start() -> None:
        max_score[...] = sinks[...]
        sum_exp[...] = jnp.where(sinks[...] > MASKED, 1.0, 0.0)
        weighted_values[...] = jnp.zeros_like(weighted_values)

    @pl.when(step * block <= position)
    def add_block() -> None:
        k = entries[:, :, keys[0] : keys[1]]
        v = entries[:, :, values[0] : values[1]]
        scores = jnp.einsum("hgd,hsd->hgs", q[...], k, preferred_element_type=jnp.float32)
        slot = step * block + lax.broadcasted_iota(jnp.int32, scores.shape, 2)
        age = lax.rem(position, slots) - slot
        is_visible = (jnp.where(age < 0, age + slots, age) <= reaches[row]) & (slot < slots)
        scores = jnp.where(is_visible, capped(scores, soft_cap), MASKED)
        if slots % block:  # what lies beyond the array may be NaN
            is_inside = step * block + lax.broadcasted_iota(jnp.int32, v.shape, 1) < slots
            v = jnp.where(is_inside, v.astype(jnp.float32), 0).astype(v.dtype)

        new_max = jnp.maximum(max_score[...], scores.max(-1, keepdims=True))
        weights = jnp.where(is_visible, jnp.exp(scores - new_max), 0)
        rescale = jnp.exp(max_score[...] - new_max)
        added = jnp.einsum(
            "hgs,hsd->hgd", weights.astype(v.dtype), v, preferred_element_type=jnp.float32
        )
        max_score[...] = new_max
        sum_exp[...] = rescale * sum_exp[...] + weights.sum(-1, keepdims=True)
        weighted_values[...] = rescale * weighted_values[...] + added

    @pl.when(step == pl.num_programs(1) - 1)
    def finish() -> None:
        result[...] = (weighted_values[...] / sum_exp[...]).astype(result.dtype)

"""The fused linear cross-entropy in Pallas, with the interface of its twin, `logits`.

The projection keeps an online log-sum-exp as its tiles are made. The backward kernels form the logits' gradient in
VMEM on its way into their matmuls, so it never reaches HBM. Keeping one chunk's logits spares a second projection.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from easydel_core.kernels.blockwise import capped
from easydel_core.kernels.logits import Slopes, Summary, assert_operands, gradient, summarize
from easydel_core.mesh import device_kind, on_tpu

LANES = 128
TOKEN_MULTIPLE = 128
ROW_MULTIPLE = 512
# Tiles of (tokens, rows, width), chosen from the schedules that benchmarks/kernel_schedule.py prints.
PROJECTION_TILE = (512, 512, 2048)
GRADIENT_TILE = (512, 512, 1024)
VMEM_BYTES = 32 * 2**20
SMALL_VMEM_WIDTH = 512  # a v4 has only half as much
Ref = Any


def _has_small_vmem() -> bool:
    return device_kind() == "TPU v4"


def _tile(limits: Sequence[int], x: jax.Array, table: jax.Array) -> list[int]:
    """For each dimension, its largest divisor within the limit that fills whole lanes; failing that, all of it."""
    sizes = (len(x), *table.shape)
    width = min(limits[2], SMALL_VMEM_WIDTH) if _has_small_vmem() else limits[2]
    limits = (*limits[:2], width * 2 // x.dtype.itemsize)
    return [
        next((block for block in range(limit, 0, -LANES) if size % block == 0), size)
        for size, limit in zip(sizes, limits, strict=True)
    ]


def _rows(z: jax.Array, block: jax.Array) -> jax.Array:
    return block * z.shape[1] + lax.broadcasted_iota(jnp.int32, (1, z.shape[1]), 1)


def _combine(old: Summary, new: Summary) -> Summary:
    peak = jnp.maximum(old.peak, new.peak)
    fade_old, fade_new = jnp.exp(old.peak - peak), jnp.exp(new.peak - peak)
    mass, moment = old.mass * fade_old + new.mass * fade_new, old.moment * fade_old + new.moment * fade_new
    best = jnp.where(new.peak > old.peak, new.best, old.best)
    return Summary(peak, mass, moment, old.total + new.total, old.target + new.target, best)


def _projection_kernel(
    valid: Ref, x: Ref, table: Ref, targets: Ref, z: Ref, *sums: Ref, soft_cap: float | None
) -> None:
    block, step = pl.program_id(1), pl.program_id(2)
    product = lax.dot_general(x[...], table[...], (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
    z[...] = jnp.where(step == 0, 0, z[...]) + product

    @pl.when(step == pl.num_programs(2) - 1)
    def _summarize() -> None:
        z[...] = tile = capped(z[...], soft_cap)
        new = summarize(tile, _rows(tile, block), targets[...], valid[0])
        joint = _combine(Summary(*(ref[...] for ref in sums)), new)
        for ref, first, later in zip(sums, new, joint, strict=True):
            ref[...] = jnp.where(block == 0, first, later)


def _tile_gradient(valid: Ref, z: Ref, targets: Ref, slopes: Ref, block: jax.Array, cap: float | None) -> jax.Array:
    columns = Slopes(*(slopes[:, field : field + 1] for field in range(len(Slopes._fields))))
    return gradient(z[...], _rows(z, block), targets[...], valid[0], columns, cap)


def _input_gradient_kernel(
    valid: Ref, z: Ref, targets: Ref, slopes: Ref, table: Ref, d_x: Ref, sums: Ref, *, soft_cap: float | None
) -> None:
    block = pl.program_id(2)
    d_z = _tile_gradient(valid, z, targets, slopes, block, soft_cap).astype(table.dtype)
    sums[...] = jnp.where(block == 0, 0, sums[...]) + jnp.dot(d_z, table[...], preferred_element_type=jnp.float32)

    @pl.when(block == pl.num_programs(2) - 1)
    def _finish() -> None:
        d_x[...] = sums[...].astype(d_x.dtype)


def _table_gradient_kernel(
    valid: Ref, z: Ref, targets: Ref, slopes: Ref, x: Ref, before: Ref, d_table: Ref, *, soft_cap: float | None
) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _start() -> None:
        d_table[...] = before[...]

    d_z = _tile_gradient(valid, z, targets, slopes, pl.program_id(0), soft_cap).T.astype(x.dtype)
    d_table[...] += jnp.dot(d_z, x[...], preferred_element_type=jnp.float32)


def _call(
    kernel: Any,
    name: str,
    order: str,
    sizes: dict[str, tuple[int, int]],
    valid: jax.Array,
    inputs: Sequence[tuple[jax.Array, str]],
    outputs: Sequence[tuple[Any, str]],
    scratch: Sequence[Any] = (),
    aliases: dict[int, int] | None = None,
) -> Any:
    """Runs one tiled matmul over the axes t (tokens), v (rows) and d (width), nested in `order`.

    `sizes` gives each axis's extent and tile. Operands name their axes, with "." for one that is not tiled.
    """
    steps = {axis: extent // tile for axis, (extent, tile) in sizes.items()}

    def spec(array: Any, axes: str) -> pl.BlockSpec:
        shape = tuple(size if axis == "." else sizes[axis][1] for size, axis in zip(array.shape, axes, strict=True))
        return pl.BlockSpec(shape, lambda *at: tuple(0 if axis == "." else at[order.index(axis)] for axis in axes))

    def traffic(array: Any, axes: str) -> int:
        """A block is moved again for each step of an outer axis that it lacks."""
        outer = order[: max(order.index(axis) for axis in axes if axis != ".")]
        repeats = [steps[axis] for axis in outer if axis not in axes]
        return array.size * array.dtype.itemsize * (repeats[0] if repeats else 1)

    logits = sizes["t"][0] * sizes["v"][0]
    cost = pl.CostEstimate(
        flops=2 * logits * sizes["d"][0],
        transcendentals=logits * (1 if order[-1] == "d" else steps["d"]),
        bytes_accessed=sum(traffic(*operand) for operand in (*inputs, *outputs)),
    )
    semantics: Any = ["parallel" if all(axis in axes for _, axes in outputs) else "arbitrary" for axis in order]
    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(array.shape, array.dtype) for array, _ in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=tuple(steps[axis] for axis in order),
            in_specs=[spec(*operand) for operand in inputs],
            out_specs=[spec(*operand) for operand in outputs],
            scratch_shapes=scratch,
        ),
        input_output_aliases=aliases or {},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=semantics, vmem_limit_bytes=None if _has_small_vmem() else VMEM_BYTES
        ),
        cost_estimate=cost,
        interpret=not on_tpu(),
        name=name,
    )(valid.reshape(1), *(array for array, _ in inputs))


def _sizes(limits: Sequence[int], x: jax.Array, table: jax.Array) -> dict[str, tuple[int, int]]:
    return dict(zip("tvd", zip((len(x), *table.shape), _tile(limits, x, table), strict=True), strict=True))


def project(
    x: jax.Array, table: jax.Array, targets: jax.Array, valid: jax.Array, soft_cap: float | None
) -> tuple[jax.Array, Summary]:
    assert_operands(x, table, targets)
    column = (jax.ShapeDtypeStruct((len(x), 1), jnp.float32), "t.")
    z, *summary = _call(
        partial(_projection_kernel, soft_cap=soft_cap),
        "cross_entropy_forward",
        "tvd",
        _sizes(PROJECTION_TILE, x, table),
        valid,
        [(x, "td"), (table, "vd"), (targets[:, None], "t.")],
        [(jax.ShapeDtypeStruct((len(x), len(table)), jnp.float32), "tv"), *[column] * len(Summary._fields)],
    )
    return z, Summary(*(field[:, 0] for field in summary))


def backpropagate(
    z: jax.Array,
    x: jax.Array,
    table: jax.Array,
    targets: jax.Array,
    valid: jax.Array,
    slopes: Slopes,
    soft_cap: float | None,
    d_table: jax.Array | None,
) -> tuple[jax.Array, jax.Array | None]:
    assert_operands(x, table, targets)
    chex.assert_shape(z, (len(x), len(table)))
    sizes = _sizes(GRADIENT_TILE, x, table)
    shared = [(z, "tv"), (targets[:, None], "t."), (jnp.stack(slopes, -1), "t.")]
    kernel = partial(_input_gradient_kernel, soft_cap=soft_cap)
    sums = pltpu.VMEM((sizes["t"][1], sizes["d"][1]), jnp.float32)
    (d_x,) = _call(kernel, "cross_entropy_dx", "tdv", sizes, valid, [*shared, (table, "vd")], [(x, "td")], [sums])
    if d_table is not None:
        kernel, total = partial(_table_gradient_kernel, soft_cap=soft_cap), (d_table, "vd")
        inputs = [*shared, (x, "td"), total]
        (d_table,) = _call(kernel, "cross_entropy_dw", "vdt", sizes, valid, inputs, [total], aliases={len(inputs): 0})
    return d_x, d_table

"""The fused linear cross-entropy in Pallas, with the interface of its reference, `logits`.

There are three kernels, each a tiled matmul. The projection keeps an online log-sum-exp as its
tiles of logits are finished. The two backward kernels form the logits' gradient in VMEM on its way
into their matmuls, so it never reaches HBM. Keeping one chunk's logits spares a second projection.
"""

from functools import partial

import chex
import jax
import jax.numpy as jnp
from jax import Ref, lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from easydel_core.kernels.common import capped, dot_transposed
from easydel_core.kernels.logits import (
    GradientCoefficients,
    LogitStatistics,
    assert_operands,
    logit_gradient,
    statistics_of,
)
from easydel_core.kernels.tiled_matmul import Operand, Sizes, TiledMatmul, choose_tile

TOKEN_MULTIPLE = 128
ROW_MULTIPLE = 512
# Chosen from the schedules that benchmarks/kernel_schedule.py prints.
PROJECTION_TILE = Sizes(tokens=512, rows=512, width=2048)
GRADIENT_TILE = Sizes(tokens=512, rows=512, width=1024)


def project(
    x: Float[Array, "tokens width"],
    table: Float[Array, "rows width"],
    targets: Int[Array, " tokens"],
    valid: Int[Array, ""],
    soft_cap: float | None,
) -> tuple[Float[Array, "tokens rows"], LogitStatistics]:
    """Computes the capped logits in float32, and their statistics."""
    assert_operands(x, table, targets)
    whole = Sizes(len(x), *table.shape)
    tile = choose_tile(whole, PROJECTION_TILE, x.dtype)
    all_logits = Operand(jax.ShapeDtypeStruct((whole.tokens, whole.rows), jnp.float32), "tv")
    statistic = Operand(jax.ShapeDtypeStruct((whole.tokens, 1), jnp.float32), "t.")
    logits, *columns = TiledMatmul(whole, tile, order="tvd").run(
        partial(_projection_kernel, soft_cap=soft_cap),
        name="cross_entropy_forward",
        valid=valid,
        inputs=[Operand(x, "td"), Operand(table, "vd"), Operand(targets[:, None], "t.")],
        outputs=[all_logits, *(statistic for _ in LogitStatistics._fields)],
    )
    return logits, LogitStatistics(*(column[:, 0] for column in columns))


def backpropagate(
    logits: Float[Array, "tokens rows"],
    x: Float[Array, "tokens width"],
    table: Float[Array, "rows width"],
    targets: Int[Array, " tokens"],
    valid: Int[Array, ""],
    coefficients: GradientCoefficients,
    soft_cap: float | None,
    d_table: Float[Array, "rows width"] | None,
) -> tuple[Float[Array, "tokens width"], Float[Array, "rows width"] | None]:
    """Computes the gradients of x and the table, as `LossKernel.backpropagate` describes."""
    assert_operands(x, table, targets)
    chex.assert_shape(logits, (len(x), len(table)))
    whole = Sizes(len(x), *table.shape)
    tile = choose_tile(whole, GRADIENT_TILE, x.dtype)
    shared = [
        Operand(logits, "tv"),
        Operand(targets[:, None], "t."),
        Operand(jnp.stack(coefficients, -1), "t."),
    ]
    (d_x,) = TiledMatmul(whole, tile, order="tdv").run(
        partial(_input_gradient_kernel, soft_cap=soft_cap),
        name="cross_entropy_dx",
        valid=valid,
        inputs=[*shared, Operand(table, "vd")],
        outputs=[Operand(x, "td")],
        scratch_shapes=[(tile.tokens, tile.width)],
    )
    if d_table is None:
        return d_x, None
    inputs = [*shared, Operand(x, "td"), Operand(d_table, "vd")]
    (new_d_table,) = TiledMatmul(whole, tile, order="vdt").run(
        partial(_table_gradient_kernel, soft_cap=soft_cap),
        name="cross_entropy_dw",
        valid=valid,
        inputs=inputs,
        outputs=[Operand(d_table, "vd")],
        aliases={len(inputs): 0},  # the last input is updated in place
    )
    return d_x, new_d_table


def _projection_kernel(
    valid: Ref,
    x: Ref,
    table: Ref,
    targets: Ref,
    logits: Ref,
    *statistics: Ref,
    soft_cap: float | None,
) -> None:
    """Adds up a tile of logits over the width, and then merges it into the statistics."""
    row_block = pl.program_id(1)
    width_block = pl.program_id(2)
    product = dot_transposed(x[...], table[...])
    logits[...] = jnp.where(width_block == 0, 0, logits[...]) + product

    @pl.when(width_block == pl.num_programs(2) - 1)
    def _finish_tile() -> None:
        tile = capped(logits[...], soft_cap)
        logits[...] = tile
        new = statistics_of(tile, _row_numbers(row_block, tile.shape[1]), targets[...], valid[0])
        merged = _merge(LogitStatistics(*(ref[...] for ref in statistics)), new)
        for ref, if_first, if_later in zip(statistics, new, merged, strict=True):
            ref[...] = jnp.where(row_block == 0, if_first, if_later)


def _input_gradient_kernel(
    valid: Ref,
    logits: Ref,
    targets: Ref,
    coefficients: Ref,
    table: Ref,
    d_x: Ref,
    d_x_sum: Ref,
    *,
    soft_cap: float | None,
) -> None:
    """Adds up a tile of `d_logits @ table` over the rows."""
    row_block = pl.program_id(2)
    d_logits = _tile_gradient(valid, logits, targets, coefficients, row_block, soft_cap)
    d_logits = d_logits.astype(table.dtype)
    so_far = jnp.where(row_block == 0, 0, d_x_sum[...])
    d_x_sum[...] = so_far + jnp.dot(d_logits, table[...], preferred_element_type=jnp.float32)

    @pl.when(row_block == pl.num_programs(2) - 1)
    def _finish() -> None:
        d_x[...] = d_x_sum[...].astype(d_x.dtype)


def _table_gradient_kernel(
    valid: Ref,
    logits: Ref,
    targets: Ref,
    coefficients: Ref,
    x: Ref,
    old_d_table: Ref,
    d_table: Ref,
    *,
    soft_cap: float | None,
) -> None:
    """Adds a tile of `d_logits.T @ x`, over the tokens, to the gradient of earlier chunks."""
    token_block = pl.program_id(2)

    @pl.when(token_block == 0)
    def _start() -> None:
        d_table[...] = old_d_table[...]

    row_block = pl.program_id(0)
    d_logits = _tile_gradient(valid, logits, targets, coefficients, row_block, soft_cap)
    transposed = d_logits.T.astype(x.dtype)
    d_table[...] += jnp.dot(transposed, x[...], preferred_element_type=jnp.float32)


def _merge(old: LogitStatistics, new: LogitStatistics) -> LogitStatistics:
    """Joins the statistics of two sets of rows, by rescaling their sums to the common max."""
    max_logit = jnp.maximum(old.max_logit, new.max_logit)
    rescale_old = jnp.exp(old.max_logit - max_logit)
    rescale_new = jnp.exp(new.max_logit - max_logit)
    return LogitStatistics(
        max_logit=max_logit,
        sum_exp=old.sum_exp * rescale_old + new.sum_exp * rescale_new,
        sum_exp_times_logit=(
            old.sum_exp_times_logit * rescale_old + new.sum_exp_times_logit * rescale_new
        ),
        argmax=jnp.where(new.max_logit > old.max_logit, new.argmax, old.argmax),
        sum_logits=old.sum_logits + new.sum_logits,
        target_logit=old.target_logit + new.target_logit,
    )


def _row_numbers(row_block: Int[Array, ""], size: int) -> Int[Array, "1 rows"]:
    return row_block * size + lax.broadcasted_iota(jnp.int32, (1, size), 1)


def _tile_gradient(
    valid: Ref,
    logits: Ref,
    targets: Ref,
    coefficients: Ref,
    row_block: Int[Array, ""],
    soft_cap: float | None,
) -> Float[Array, "tokens rows"]:
    fields = range(len(GradientCoefficients._fields))
    columns = GradientCoefficients(*(coefficients[:, field : field + 1] for field in fields))
    tile = logits[...]
    rows = _row_numbers(row_block, tile.shape[1])
    return logit_gradient(tile, rows, targets[...], valid[0], columns, soft_cap)

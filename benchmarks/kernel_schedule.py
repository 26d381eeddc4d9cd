"""Prints the fused loss kernels' schedules, beside XLA's estimate for their plain reference.

The figures come from the TPU compiler. Nothing is timed.

Usage: JAX_PLATFORMS=cpu python benchmarks/kernel_schedule.py v4-8 [TOKENS ROWS WIDTH]
"""

import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from easydel_core.kernels import fused_loss, logits
from easydel_core.kernels.tiled_matmul import Sizes, choose_tile
from easydel_core.mesh import make_mesh, per_device
from easydel_like.planning.hlo import work_of
from easydel_like.planning.slices import slice_devices
from easydel_like.runtime.chips import chip_of

TILES = {
    "forward": fused_loss.PROJECTION_TILE,
    "dx": fused_loss.GRADIENT_TILE,
    "dw": fused_loss.GRADIENT_TILE,
}


def one_chunk(
    kernel: logits.LossKernel,
    x: Float[Array, "tokens width"],
    table: Float[Array, "rows width"],
    targets: Int[Array, " tokens"],
    d_table: Float[Array, "rows width"],
) -> tuple[Array, Array, Array | None]:
    """Runs both passes. The numbers mean nothing, but no result can be compiled away."""
    valid = targets.max()
    chunk_logits, statistics = kernel.project(x, table, targets, valid, None)
    coefficients = logits.GradientCoefficients(
        lse=statistics.max_logit + jnp.log(statistics.sum_exp),
        of_softmax=statistics.sum_exp_times_logit,
        of_target=statistics.sum_logits,
        of_all=statistics.target_logit,
    )
    gradients = kernel.backpropagate(
        chunk_logits, x, table, targets, valid, coefficients, None, d_table
    )
    return statistics.argmax, *gradients


def compile_chunk(kernel: logits.LossKernel, whole: Sizes, mesh: jax.sharding.Mesh) -> str:
    """Compiles `one_chunk` with every operand replicated, and returns the program's text."""
    replicated = PartitionSpec()
    operand = partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, replicated))
    function = per_device(partial(one_chunk, kernel), replicated, replicated)
    lowered = jax.jit(function, donate_argnums=3).lower(
        operand((whole.tokens, whole.width), jnp.bfloat16),
        operand((whole.rows, whole.width), jnp.bfloat16),
        operand((whole.tokens,), jnp.int32),
        operand((whole.rows, whole.width), jnp.float32),
    )
    return lowered.compile().as_text()


def count_bundles(dumps: Path, kernel: str) -> int:
    """Counts a kernel's instruction bundles, for each of which the compiler dumps a line."""
    (schedule,) = dumps.glob(f"*cross_entropy_{kernel}*final_hlo-static-per-bundle-utilization.txt")
    _, _, lines = schedule.read_text().partition("== UTILIZATION:")
    return len(lines.strip().splitlines())


def main(name: str, tokens: int = 4096, rows: int = 8192, width: int = 4096) -> None:
    whole = Sizes(tokens, rows, width)
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true"
        mesh = make_mesh(devices=slice_devices(name))
        with jax.set_mesh(mesh):
            reference = compile_chunk(logits, whole, mesh)
            compile_chunk(fused_loss, whole, mesh)
            dtype = jnp.dtype(jnp.bfloat16)
            tiles = {kernel: choose_tile(whole, limit, dtype) for kernel, limit in TILES.items()}
        bundles = {kernel: count_bundles(Path(dumps), kernel) for kernel in TILES}
    chip = chip_of(mesh)
    assert chip is not None
    ideal = 2 * math.prod(whole) / chip.flops_per_cycle
    cores = 2 if chip.name in ("v4", "v5p") else 1
    total = 0.0
    for kernel, tile in tiles.items():
        cycles = bundles[kernel] * math.prod(whole) / math.prod(tile) / cores
        total += cycles
        print(
            f"{kernel:<8} tile {tuple(tile)}: {bundles[kernel]} bundles, "
            f"{ideal / cycles:.0%} of the matrix units' peak"
        )
    print(f"Pallas: {total / 1e6:.2f} million bundles if every branch runs on every tile")
    print(f"XLA:    {work_of(reference).cycles / 1e6:.2f} million estimated cycles")
    print(f"The three matmuls alone need {3 * ideal / 1e6:.2f} million")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))

"""The fused loss kernels' schedules beside XLA's estimate for their twin, from the TPU compiler. Nothing is timed.

Usage: JAX_PLATFORMS=cpu python benchmarks/kernel_schedule.py v4-8 [TOKENS ROWS WIDTH]
"""

import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from easydel_core.kernels import fused_loss, logits
from easydel_core.mesh import make_mesh, per_device
from easydel_like.planning.hlo import work_of
from easydel_like.planning.slices import slice_devices
from easydel_like.runtime.chips import chip_of

TILES = {"forward": fused_loss.PROJECTION_TILE, "dx": fused_loss.GRADIENT_TILE, "dw": fused_loss.GRADIENT_TILE}


def one_chunk(kernel: Any, x: jax.Array, table: jax.Array, targets: jax.Array, d_table: jax.Array) -> Any:
    valid = targets.max()
    z, summary = kernel.project(x, table, targets, valid, None)
    slopes = logits.Slopes(summary.peak + jnp.log(summary.mass), summary.moment, summary.total, summary.target)
    return summary.best, kernel.backpropagate(z, x, table, targets, valid, slopes, None, d_table)


def main(name: str, tokens: int = 4096, rows: int = 8192, width: int = 4096) -> None:
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["LIBTPU_INIT_ARGS"] = f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true"
        mesh = make_mesh(devices=slice_devices(name))
        chip, everywhere = chip_of(mesh), PartitionSpec()
        assert chip is not None
        shapes = [
            ((tokens, width), "bfloat16"),
            ((rows, width), "bfloat16"),
            ((tokens,), "int32"),
            ((rows, width), "float32"),
        ]
        inputs = [jax.ShapeDtypeStruct(*shape, sharding=NamedSharding(mesh, everywhere)) for shape in shapes]
        with jax.set_mesh(mesh):
            plain, _ = (
                jax.jit(per_device(partial(one_chunk, kernel), everywhere, everywhere), donate_argnums=3)
                .lower(*inputs)
                .compile()
                for kernel in (logits, fused_loss)
            )
        ideal = 2 * tokens * rows * width / chip.flops_per_cycle
        cores, total = 2 if chip.name in ("v4", "v5p") else 1, 0.0
        for kernel, tile in TILES.items():
            tile = (*tile[:2], min(tile[2], fused_loss.SMALL_VMEM_WIDTH)) if chip.name == "v4" else tile
            (schedule,) = Path(dumps).glob(f"*cross_entropy_{kernel}*final_hlo-static-per-bundle-utilization.txt")
            bundles = len(schedule.read_text().partition("== UTILIZATION:")[2].strip().splitlines())
            cycles = bundles * tokens * rows * width / math.prod(tile) / cores
            total += cycles
            print(f"{kernel:<8} tile {tile}: {bundles} bundles, {ideal / cycles:.0%} of the matrix units' peak")
        print(f"Pallas: {total / 1e6:.2f} million bundles if every branch runs on every tile")
        print(f"XLA:    {work_of(plain.as_text()).cycles / 1e6:.2f} million estimated cycles")
        print(f"The three matmuls alone need {3 * ideal / 1e6:.2f} million")


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))

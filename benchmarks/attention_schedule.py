"""Prints what one tile of scores costs in each attention kernel, by the TPU compiler's schedule.

A tile is 512 queries by 512 keys, with heads of 128 in bfloat16. Nothing is timed.

Usage: JAX_PLATFORMS=cpu python benchmarks/attention_schedule.py v4-8 [SLICE ...]
"""

import os
import re
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from easydel_core.attention import AttentionKernel, attention
from easydel_core.mesh import make_mesh
from easydel_like.planning.slices import slice_devices
from easydel_like.runtime.chips import chip_of

BLOCK = 512
DEPTH = 128
LENGTH = 4 * BLOCK
# The matmuls of a tile in each kernel. Forward and backward, seven are needed.
MATMULS = {
    "flash": {"flash_attention_forward": 2, "flash_attention_backward": 5},
    "splash": {"splash_mha_fwd": 2, "splash_mha_dkv": 4, "splash_mha_dq": 3},
}
NEEDED_MATMULS = 7
BRANCH = re.compile(r"^\s*(0x[0-9a-f]+|\d+)\s.*sbr\.rel", re.MULTILINE)


def compile_both_passes(mechanism: str, mesh: Mesh) -> None:
    kernel = AttentionKernel(mechanism, True, BLOCK, BLOCK)

    def both(q: jax.Array, k: jax.Array, v: jax.Array, index: jax.Array) -> tuple[jax.Array, ...]:
        out, pullback = jax.vjp(lambda *qkv: attention(*qkv, index, index, kernel), q, k, v)
        return pullback(out)

    place = NamedSharding(mesh, PartitionSpec())
    heads = [
        jax.ShapeDtypeStruct((1, LENGTH, count, DEPTH), jnp.bfloat16, sharding=place)
        for count in (4, 2, 2)
    ]
    index = jax.ShapeDtypeStruct((1, LENGTH), jnp.int32, sharding=place)
    with jax.set_mesh(mesh):
        jax.jit(both).lower(*heads, index).compile()


def take_regions(dumps: Path, kernel: str) -> list[int]:
    """Returns the bundles between a kernel's branches, longest first, and deletes its dump."""
    (schedule,) = dumps.glob(f"*{kernel}*[0-9]-final_bundles.txt")
    branches = [int(number, 0) for number in BRANCH.findall(schedule.read_text())]
    schedule.unlink()
    return sorted((end - start for start, end in pairwise([0, *branches])), reverse=True)


def report(name: str, dumps: Path) -> None:
    mesh = make_mesh(devices=slice_devices(name)[:1])
    chip = chip_of(mesh)
    assert chip is not None and chip.flops_per_cycle is not None
    cores = 2 if chip.name in ("v4", "v5p") else 1
    one_matmul = 2 * BLOCK * BLOCK * DEPTH * cores / chip.flops_per_cycle
    for mechanism, kernels in MATMULS.items():
        compile_both_passes(mechanism, mesh)
        total = 0.0
        for kernel, matmuls in kernels.items():
            regions = take_regions(dumps, kernel)
            if mechanism == "flash":  # of its two bodies, most tiles take the one with no mask
                regions.pop(0)
            # A schedule shows no stalls, so it may be shorter than the matrix units need.
            total += max(regions[0], matmuls * one_matmul) + sum(regions[1:])
        share = NEEDED_MATMULS * one_matmul / total
        print(f"{chip.name} {mechanism}: {total:,.0f} bundles, {share:.0%} of peak", flush=True)


def main(names: list[str]) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["LIBTPU_INIT_ARGS"] = (
            f"--xla_jf_dump_to={dumps} --xla_jf_dump_llo_text=true "
            "--xla_jf_dump_llo_pass_label_regex=final_bundles"
        )
        for name in names:
            report(name, Path(dumps))


if __name__ == "__main__":
    main(sys.argv[1:])

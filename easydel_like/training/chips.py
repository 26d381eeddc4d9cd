"""What we know of each TPU generation, from Google's published specifications."""

import os
from typing import Any, NamedTuple

from jax.sharding import Mesh

GIB = 2**30
# Lets the compiler run collectives beside matmuls.
ASYNC_COLLECTIVES = {
    "xla_enable_async_all_gather": "true",
    "xla_enable_async_collective_permute": "true",
}
FUSED_COLLECTIVES = ASYNC_COLLECTIVES | {
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
    "xla_tpu_overlap_compute_collective_tc": "true",
}


class Chip(NamedTuple):
    name: str
    peak_flops: float  # in bfloat16
    flops_per_cycle: int
    hbm_bytes: int  # what a program may use
    flags: dict[str, str]


# By JAX's device kind.
CHIPS = {
    "TPU v4": Chip("v4", 275e12, 2**18, int(30.75 * GIB), ASYNC_COLLECTIVES),
    "TPU v5 lite": Chip("v5e", 197e12, 2**17, int(15.75 * GIB), FUSED_COLLECTIVES),
    "TPU v5": Chip("v5p", 459e12, 2**18, int(95 * GIB), FUSED_COLLECTIVES),
    "TPU v6 lite": Chip("v6e", 918e12, 2**19, int(31.24 * GIB), FUSED_COLLECTIVES),
}


def chip_of(mesh: Mesh) -> Chip | None:
    return CHIPS.get(mesh.devices.flat[0].device_kind)


def compiler_options(mesh: Mesh) -> dict[str, Any]:
    """Given to each compilation, so they hold in `plan` and in a notebook whose TPU has started. The user's own win."""
    chip = chip_of(mesh)
    own = " ".join(os.environ.get(name, "") for name in ("LIBTPU_INIT_ARGS", "XLA_FLAGS")).split()
    taken = {flag.lstrip("-").partition("=")[0].removeprefix("no") for flag in own}
    return {name: value for name, value in (chip.flags if chip else {}).items() if name not in taken}

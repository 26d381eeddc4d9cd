"""What we know of each TPU generation, from Google's specifications and JAX's own."""

import os
from collections.abc import Mapping
from typing import NamedTuple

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
# LLVM's higher levels take up to five times as long to compile, and a step is no faster for it.
CPU_FLAGS = {"xla_backend_optimization_level": 1}


class Chip(NamedTuple):
    """The figures of one JAX device. On v2, v3, 7, 7x and 8i that is one of a chip's two cores."""

    name: str
    peak_flops: float  # in bfloat16
    # These come from the compiler, so only the chips that `plan` compiles for have them.
    flops_per_cycle: int | None = None
    hbm_bytes: int | None = None  # what a program may use
    flags: Mapping[str, str] = {}
    # The share of the peak rate in the flash kernels' schedules: benchmarks/attention_schedule.py.
    attention_efficiency: float = 0.5
    # In bytes a second and one way, from "How to Scale Your Model" (Austin et al.).
    link_bandwidth: float = 45e9
    host_bandwidth: float = 16e9
    hbm_bandwidth: float = 1.2e12
    is_cubic: bool = True  # whether its slices have three dimensions


V4 = Chip("v4", 275e12, 2**18, int(30.75 * GIB), ASYNC_COLLECTIVES, attention_efficiency=0.56)
V5E = Chip(
    "v5e",
    197e12,
    2**17,
    int(15.75 * GIB),
    FUSED_COLLECTIVES,
    attention_efficiency=0.75,
    hbm_bandwidth=0.81e12,
    is_cubic=False,
)
V5P = Chip(
    "v5p",
    459e12,
    2**18,
    int(95 * GIB),
    FUSED_COLLECTIVES,
    attention_efficiency=0.71,
    hbm_bandwidth=2.8e12,
    link_bandwidth=90e9,
)
V6E = Chip(
    "v6e",
    918e12,
    2**19,
    int(31.24 * GIB),
    FUSED_COLLECTIVES,
    attention_efficiency=0.30,
    hbm_bandwidth=1.6e12,
    link_bandwidth=90e9,
    host_bandwidth=32e9,
    is_cubic=False,
)
# Its two cores share the chip's links.
TPU7X = Chip(
    "tpu7x", 1155e12, 2**19, int(94.75 * GIB), attention_efficiency=0.34, hbm_bandwidth=3.7e12
)
# By JAX's device kind. Some chips have two, depending on the version of libtpu.
CHIPS = {
    "TPU v2": Chip("v2", 23e12),
    "TPU v3": Chip("v3", 61.5e12),
    "TPU v4 lite": Chip("v4i", 137e12),
    "TPU v4": V4,
    "TPU v5 lite": V5E,
    "TPU v5e": V5E,
    "TPU v5": V5P,
    "TPU v5p": V5P,
    "TPU v6 lite": V6E,
    "TPU v6e": V6E,
    "TPU7": Chip("tpu7", 1155e12),
    "TPU7x": TPU7X,
    "TPU8i": Chip("tpu8i", 550e12),
}


def chip_of(mesh: Mesh) -> Chip | None:
    """Returns the kind of the mesh's devices, or None if they are no TPU that we know."""
    return CHIPS.get(mesh.devices.flat[0].device_kind)


def compiler_options(mesh: Mesh) -> dict[str, str | int]:
    """Returns the XLA flags that suit the mesh's chips, but for those that the user has set.

    They are given to each compilation, and not through the environment, so that they also hold in
    `plan` and in a notebook whose TPU has started.
    """
    flags: Mapping[str, str | int] = {}
    if chip := chip_of(mesh):
        flags = chip.flags
    elif mesh.devices.flat[0].platform == "cpu":
        flags = CPU_FLAGS
    users_flags = _flags_in("LIBTPU_INIT_ARGS") | _flags_in("XLA_FLAGS")
    return {name: value for name, value in flags.items() if name not in users_flags}


def _flags_in(variable: str) -> set[str]:
    """Returns the names of the flags in a variable, whether `--name=value` or `--noname`."""
    flags = os.environ.get(variable, "").split()
    return {flag.lstrip("-").partition("=")[0].removeprefix("no") for flag in flags}

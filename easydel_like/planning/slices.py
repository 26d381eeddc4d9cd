"""The devices of a named TPU slice, from the compiler alone."""

import importlib.util
import math
import re
from functools import cache

import jax
from jax.experimental import topologies

from easydel_core.errors import UserError, did_you_mean
from easydel_like.runtime.environment import offline_compiler
from easydel_like.runtime.libtpu import warn_of_old_libtpu

# v4, v5p and TPU7x are named by their cores, two to a chip; v5e and v6e by their chips.
CUBES = {
    8: "2x2x1",
    16: "2x2x2",
    32: "2x2x4",
    64: "2x4x4",
    128: "4x4x4",
    256: "4x4x8",
    512: "4x8x8",
    1024: "8x8x8",
}
SQUARES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
SHAPES = {"v4": CUBES, "v5p": CUBES, "v5e": SQUARES, "v6e": SQUARES, "tpu7x": CUBES}
SLICES = {
    f"{generation}-{size}": f"{generation}:{shape}"
    for generation, shapes in SHAPES.items()
    for size, shape in shapes.items()
}


def _known_name(name: str) -> str:
    name = re.sub(r"^v5lite(pod)?", "v5e", name.lower())
    name = re.sub(r"^v?7x", "tpu7x", name)
    if name not in SLICES:
        raise UserError(
            f"Unknown TPU slice {name!r}.{did_you_mean(name, SLICES)} Known: {', '.join(SLICES)}."
        )
    return name


def host_count(name: str) -> int:
    """Returns the hosts of a slice. Each has four chips, but a v5e-8 or a v6e-8 is one host."""
    generation, shape = SLICES[_known_name(name)].split(":")
    chips = math.prod(map(int, shape.split("x")))
    return 1 if SHAPES[generation] is SQUARES and chips <= 8 else chips // 4


@cache
def slice_devices(name: str) -> list[jax.Device]:
    """Returns the devices of a slice such as "v4-32". They can be compiled for, but run nothing."""
    name = _known_name(name)
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(
            "Planning needs the TPU compiler, though no TPU. "
            "Install it with: pip install 'jax[tpu]'"
        )
    warn_of_old_libtpu()
    is_one_chip = name.endswith("e-1")
    options: dict[str, object] = {"chips_per_host_bounds": (1, 1, 1) if is_one_chip else (2, 2, 1)}
    if name.startswith(("v4", "v5p")):
        options["chip_config_name"] = "megacore"  # otherwise each chip shows as two halves
    with offline_compiler(accelerator_type=name.replace("v5e", "v5litepod")):
        return list(topologies.get_topology_desc(SLICES[name], "tpu", **options).devices)

"""The `(dp, fsdp, tp, sp)` mesh, and where each logical axis of an array lives on it.

Functions here read the ambient mesh, set with `jax.set_mesh`. Without one they leave arrays as they are.
A dimension that a mesh axis does not divide is replicated over that axis.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from easydel_core.errors import UserError

Axes = tuple[str | None, ...]

MESH_AXES = ("dp", "fsdp", "tp", "sp")
IN_USE: dict[str | None, tuple[str, ...]] = {
    "batch": ("dp", "fsdp"),
    "length": ("sp",),
    "heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("fsdp", "tp", "sp"),  # the head stays put, and tokens come to it
    "table": ("fsdp", "tp", "sp"),  # likewise the embeddings' width
}
# At rest a weight is also split over these mesh axes, along the first of these logical axes that they divide.
STORAGE_AXES = ("fsdp", "sp")
STORAGE_PREFERENCE = ("experts", "embed", "mlp", "heads")


def resolve_mesh_shape(sizes: Sequence[int], devices: int, slices: int = 1) -> tuple[int, ...]:
    """Fills in the -1. Only `dp` may cross slices, so where it was left at 1 beside a -1, it takes them."""
    given, sizes = list(sizes), list(sizes)
    if len(sizes) != len(MESH_AXES) or sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise UserError(f"sharding_array is {given}: expected four positive sizes (dp, fsdp, tp, sp), one may be -1.")
    if -1 in sizes:
        sizes[0] = slices if sizes[0] == 1 else sizes[0]
        sizes[sizes.index(-1)] = devices // -math.prod(sizes)
    if math.prod(sizes) != devices:
        divisors = [size for size in range(1, devices + 1) if devices % size == 0]
        raise UserError(
            f"sharding_array {given} does not fit {devices} device(s). The sizes must multiply to {devices}, "
            f"so each is one of {divisors}; [1, -1, 1, 1] always works."
        )
    if sizes[0] % slices:
        raise UserError(f"sharding_array {given}: dp spans the {slices} slices, so it must be a multiple of {slices}.")
    return tuple(sizes)


def slice_count(devices: Iterable[Any]) -> int:
    return len({getattr(device, "slice_index", 0) if device.platform == "tpu" else 0 for device in devices})


def make_mesh(sizes: Sequence[int] = (1, -1, 1, 1), devices: Sequence[Any] | None = None) -> Mesh:
    devices = list(jax.devices() if devices is None else devices)
    slices = slice_count(devices)
    shape = resolve_mesh_shape(sizes, len(devices), slices)
    if slices > 1:
        within = (shape[0] // slices, *shape[1:])
        grid = mesh_utils.create_hybrid_device_mesh(within, (slices, 1, 1, 1), devices, allow_split_physical_axes=True)
    else:
        grid = mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def open_axes() -> dict[str, int]:
    """The sizes of the ambient mesh's axes that no enclosing `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return {name: mesh.shape[name] for name in mesh.auto_axes}


def shards_of(axis: str) -> int:
    """Into how many parts the ambient mesh splits a logical axis."""
    sizes = open_axes()
    return math.prod(sizes.get(name, 1) for name in IN_USE[axis])


def device_kind() -> str:
    """Of the ambient mesh's devices, present or not, such as "TPU v4"."""
    mesh = jax.sharding.get_abstract_mesh()
    return (jax.devices()[0] if mesh.empty or mesh.abstract_device is None else mesh.abstract_device).device_kind


def on_tpu() -> bool:
    return "TPU" in device_kind()


def layout(
    shape: Sequence[int], axes: Axes, *, stored: bool = False, sizes: Mapping[str, int] | None = None
) -> PartitionSpec:
    """The partition of an array while it is used, or of a weight while it is `stored`."""
    free = {name: size for name, size in (open_axes() if sizes is None else sizes).items() if size > 1}
    remaining = list(shape)
    taken: list[list[str]] = [[] for _ in shape]

    def take(dimension: int, names: Sequence[str]) -> None:
        for name in names:
            if name in free and remaining[dimension] % free[name] == 0:
                remaining[dimension] //= free.pop(name)
                taken[dimension].append(name)

    for dimension, axis in enumerate(axes):
        take(dimension, IN_USE.get(axis, ()))
    for axis in STORAGE_PREFERENCE if stored else ():
        if axis in axes:
            take(axes.index(axis), STORAGE_AXES)
    return PartitionSpec(*(tuple(names) or None for names in taken))


def mesh_axes_in(*entries: Any) -> tuple[str, ...]:
    """The mesh axes that entries of a `PartitionSpec` name."""
    return tuple(name for entry in entries if entry for name in ((entry,) if isinstance(entry, str) else entry))


def constrain(x: jax.Array, axes: Axes, *, stored: bool = False) -> jax.Array:
    if math.prod(open_axes().values()) == 1:
        return x
    return jax.lax.with_sharding_constraint(x, layout(x.shape, axes, stored=stored))


def gather(weight: jax.Array, axes: Axes) -> jax.Array:
    """Brings a stored weight together for use. Pinning both ends fixes the dtype that crosses the network."""
    return constrain(constrain(weight, axes, stored=True), axes)


def per_device(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`shard_map` over every open axis."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=set(open_axes()), check_vma=False)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_axis(x: jax.Array, axis: int, multiple: int, value: float = 0) -> jax.Array:
    """Pads the end of one axis up to a multiple."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return jnp.pad(x, widths, constant_values=value) if widths[axis][1] else x

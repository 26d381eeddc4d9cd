"""The `(dp, fsdp, tp, sp)` mesh, and where each logical axis of an array lives on it.

Functions here read the ambient mesh, which `jax.set_mesh` sets. Without one they leave arrays as
they are. A dimension that a mesh axis does not divide is replicated over that axis.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec
from jaxtyping import Array, PyTree, Shaped

from easydel_core.errors import UserError

Axes = tuple[str | None, ...]  # the logical axis of each dimension of an array
_Result = TypeVar("_Result")

MESH_AXES = ("dp", "fsdp", "tp", "sp")
# The mesh axes that split each logical axis while an array is in use.
IN_USE: dict[str | None, tuple[str, ...]] = {
    "batch": ("dp", "fsdp"),
    "length": ("sp",),
    "heads": ("tp",),
    "mlp": ("tp",),
    "own_experts": ("fsdp", "sp"),  # with expert parallelism, experts stay where they are stored
    "vocab": ("fsdp", "tp", "sp"),  # the head stays put, and tokens come to it
    "table": ("fsdp", "tp", "sp"),  # likewise the embeddings' width
}
# At rest a weight is also split over these mesh axes, along the first of these logical axes that
# they divide.
STORAGE_AXES = ("fsdp", "sp")
STORAGE_PREFERENCE = ("experts", "embed", "mlp", "heads")


def resolve_mesh_shape(sizes: Sequence[int], devices: int, slices: int = 1) -> tuple[int, ...]:
    """Checks a `sharding_array` against the number of devices, and fills in its -1.

    Only `dp` may cross slices, so where it was left at 1 beside a -1, it takes them.
    """
    given = list(sizes)
    has_bad_size = any(size < 1 and size != -1 for size in given)
    if len(given) != len(MESH_AXES) or given.count(-1) > 1 or has_bad_size:
        raise UserError(
            f"sharding_array is {given}: expected four positive sizes (dp, fsdp, tp, sp), "
            "one may be -1."
        )
    shape = dict(zip(MESH_AXES, given, strict=True))
    if -1 in given:
        if shape["dp"] == 1:
            shape["dp"] = slices
        others = math.prod(size for size in shape.values() if size != -1)
        shape[MESH_AXES[given.index(-1)]] = devices // others
    if math.prod(shape.values()) != devices:
        divisors = [size for size in range(1, devices + 1) if devices % size == 0]
        raise UserError(
            f"sharding_array {given} does not fit {devices} device(s). The sizes must multiply to "
            f"{devices}, so each is one of {divisors}; [1, -1, 1, 1] always works."
        )
    if shape["dp"] % slices:
        raise UserError(
            f"sharding_array {given}: dp spans the {slices} slices, "
            f"so it must be a multiple of {slices}."
        )
    return tuple(shape.values())


def slice_count(devices: Iterable[jax.Device]) -> int:
    """Counts the TPU slices that the devices belong to. Other devices count as one slice."""
    slices = {
        getattr(device, "slice_index", 0) if device.platform == "tpu" else 0 for device in devices
    }
    return len(slices)


def make_mesh(
    sizes: Sequence[int] = (1, -1, 1, 1), devices: Sequence[jax.Device] | None = None
) -> Mesh:
    """Arranges devices into a mesh with the axes `dp`, `fsdp`, `tp` and `sp`.

    Args:
      sizes: The sizes of the data, fully sharded, tensor and sequence parallel axes. One may be
        -1, and takes the devices that are left. With several TPU slices, `dp` spans them.
      devices: The devices to arrange. By default, those of all hosts.

    Returns:
      A mesh to give to `jax.set_mesh`.

    Raises:
      UserError: If the sizes do not fit the devices.

    Example:
      >>> import jax
      >>> dict(make_mesh((1, -1, 1, 1), jax.devices()[:1]).shape)
      {'dp': 1, 'fsdp': 1, 'tp': 1, 'sp': 1}
    """
    devices = list(jax.devices() if devices is None else devices)
    slices = slice_count(devices)
    dp, fsdp, tp, sp = resolve_mesh_shape(sizes, len(devices), slices)
    if slices > 1:
        within_slice = (dp // slices, fsdp, tp, sp)
        across_slices = (slices, 1, 1, 1)
        grid = mesh_utils.create_hybrid_device_mesh(
            within_slice, across_slices, devices, allow_split_physical_axes=True
        )
    else:
        grid = mesh_utils.create_device_mesh(
            (dp, fsdp, tp, sp), devices, allow_split_physical_axes=True
        )
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def open_axes() -> dict[str, int]:
    """Returns the sizes of the ambient mesh's axes that no enclosing `shard_map` has taken."""
    mesh = jax.sharding.get_abstract_mesh()
    return {name: mesh.shape[name] for name in mesh.auto_axes}


def shards_of(axis: str) -> int:
    """Counts the parts into which the ambient mesh splits a logical axis."""
    sizes = open_axes()
    return math.prod(sizes.get(name, 1) for name in IN_USE[axis])


def device_kind() -> str:
    """Returns the kind of the ambient mesh's devices, such as "TPU v4". They may be absent."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or mesh.abstract_device is None:
        return jax.devices()[0].device_kind
    return mesh.abstract_device.device_kind


def on_tpu() -> bool:
    """Tells whether the program that is being traced is for a TPU."""
    return "TPU" in device_kind()


def layout(
    shape: Sequence[int],
    axes: Axes,
    *,
    stored: bool = False,
    sizes: Mapping[str, int] | None = None,
) -> PartitionSpec:
    """Returns how an array with these logical axes is partitioned over the mesh.

    Args:
      shape: The array's shape.
      axes: The logical axis of each dimension, or None.
      stored: Whether it is a weight at rest, which is split further than one in use.
      sizes: The sizes of the mesh axes. By default, those of the ambient mesh.
    """
    if sizes is None:
        sizes = open_axes()
    free = {name: size for name, size in sizes.items() if size > 1}
    remaining = list(shape)
    taken: list[list[str]] = [[] for _ in shape]

    def take(dimension: int, names: Sequence[str]) -> None:
        for name in names:
            if name in free and remaining[dimension] % free[name] == 0:
                remaining[dimension] //= free.pop(name)
                taken[dimension].append(name)

    for dimension, axis in enumerate(axes):
        take(dimension, IN_USE.get(axis, ()))
    if stored:
        for axis in STORAGE_PREFERENCE:
            if axis in axes:
                take(axes.index(axis), STORAGE_AXES)
    return PartitionSpec(*(tuple(names) or None for names in taken))


def mesh_axes_in(*entries: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Lists the mesh axes that entries of a `PartitionSpec` name."""
    names: list[str] = []
    for entry in entries:
        if isinstance(entry, str):
            names.append(entry)
        elif entry is not None:
            names.extend(entry)
    return tuple(names)


def constrain(
    x: Shaped[Array, "*shape"], axes: Axes, *, stored: bool = False
) -> Shaped[Array, "*shape"]:
    """Pins an array to the `layout` of its logical axes."""
    if math.prod(open_axes().values()) == 1:
        return x
    return jax.lax.with_sharding_constraint(x, layout(x.shape, axes, stored=stored))


def gather(weight: Shaped[Array, "*shape"], axes: Axes) -> Shaped[Array, "*shape"]:
    """All-gathers a stored weight for use.

    Pinning both ends fixes the dtype that crosses the network.
    """
    return constrain(constrain(weight, axes, stored=True), axes)


def per_device(
    function: Callable[..., _Result], in_specs: PyTree, out_specs: PyTree
) -> Callable[..., _Result]:
    """Makes `function` run on each device's shards, with a `shard_map` over every open axis."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return function
    return jax.shard_map(
        function,
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=set(open_axes()),
        check_vma=False,
    )


def round_up(size: int, multiple: int) -> int:
    """Returns the least multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def pad_axis(x: Array, axis: int, multiple: int, value: float = 0) -> Array:
    """Pads the end of one axis with `value`, up to a multiple."""
    padding = -x.shape[axis] % multiple
    if not padding:
        return x
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, padding)
    return jnp.pad(x, widths, constant_values=value)

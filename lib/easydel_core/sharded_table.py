"""A table that is too large to gather, so that its rows stay on the devices that store them."""

import jax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from easydel_core.mesh import layout, mesh_axes_in, per_device

AXES = ("vocab", None)


def sharded_rows(
    table: Float[Array, "rows width"], ids: Int[Array, "batch length heads"], dtype: DTypeLike
) -> Float[Array, "batch length heads width"]:
    """Looks up rows of a table whose rows are split over the devices, without moving it.

    Each device gives the rows that it has for everyone's tokens, and zeros for the rest.
    """
    tokens = layout(ids.shape[:2], ("batch", "length"))
    holders = mesh_axes_in(layout(table.shape[:1], ("vocab",))[0])
    swaps = {
        name: axis for axis in (0, 1) for name in mesh_axes_in(tokens[axis]) if name in holders
    }

    def local(table: jax.Array, ids: jax.Array) -> jax.Array:
        for name, axis in swaps.items():
            ids = jax.lax.all_gather(ids, name, axis=axis, tiled=True)
        if holders:
            ids -= jax.lax.axis_index(holders) * len(table)
        rows = table.at[ids].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        rows = rows.astype(dtype)
        for name in holders:
            if name in swaps:
                rows = jax.lax.psum_scatter(rows, name, scatter_dimension=swaps[name], tiled=True)
            else:
                rows = jax.lax.psum(rows, name)
        return rows

    return per_device(local, (PartitionSpec(holders or None), tokens), tokens)(table, ids)

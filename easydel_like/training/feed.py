"""An update's rows, from the host to their devices. Each host builds only its own."""

import math
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from easydel_core.mesh import layout, round_up
from easydel_like.data import Batch, Batches


class BatchShape(NamedTuple):
    passes: int
    rows: int  # in a pass
    length: int

    @classmethod
    def holding(cls, rows: int, length: int, mesh: Mesh, rows_per_pass: int) -> "BatchShape":
        """The least shape that the mesh divides, with at most about `rows_per_pass` in a pass. The rest is padding."""
        shards, sp = mesh.shape["dp"] * mesh.shape["fsdp"], mesh.shape["sp"]
        passes = math.ceil(rows / round_up(rows_per_pass, shards))
        # A ring takes two chunks of a row to each device.
        return cls(passes, round_up(math.ceil(rows / passes), shards), round_up(length, 2 * sp if sp > 1 else 1))

    def sharding(self, mesh: Mesh) -> NamedSharding:
        return NamedSharding(mesh, layout(self, (None, "batch", "length"), sizes=mesh.shape))

    def abstract(self, mesh: Mesh) -> Batch:
        array: Any = jax.ShapeDtypeStruct(self, np.int32, sharding=self.sharding(mesh))
        return Batch(array, array, array)


def device_batch(batches: Batches, step: int, shape: BatchShape, mesh: Mesh) -> Batch:
    numbers = np.arange(shape.passes * shape.rows).reshape(shape[:2])

    @cache
    def rows(start: int | None, stop: int | None) -> Batch:
        chosen = numbers[:, start:stop]
        return Batch(*(x.reshape(*chosen.shape, -1) for x in batches.rows(step, chosen.ravel().tolist(), shape.length)))

    def field(number: int) -> Any:
        return jax.make_array_from_callback(
            shape,
            shape.sharding(mesh),
            lambda index: rows(index[1].start, index[1].stop)[number][..., index[2]],  # type: ignore[index]
        )

    return Batch(*map(field, range(len(Batch._fields))))

"""An update's rows, from the host to their devices. Each host builds only its own."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from easydel_core.mesh import layout, round_up
from easydel_like.data import Batch, Batches
from easydel_like.data.answers.layout import layout_of
from easydel_like.data.batches import Updates
from easydel_like.data.mismatches import MismatchedBatches
from easydel_like.objectives.models import precomputed_names
from easydel_like.step.job import Job


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """All that is static in an update's batch. Its arrays are [micro_batches, rows, length]."""

    micro_batches: int
    rows: int  # in a micro-batch
    length: int
    group_size: int = 1
    number_names: tuple[str, ...] = ()
    shares_prompts: bool = False
    mismatched: "BatchShape | None" = None
    has_spare_rows: bool = False  # whether the last micro-batches are often empty

    @classmethod
    def holding(cls, rows: int, length: int, mesh: Mesh, rows_per_micro_batch: int) -> Self:
        """Returns the least shape that holds the rows and that the mesh divides."""
        data_shards = mesh.shape["dp"] * mesh.shape["fsdp"]
        micro_batches = math.ceil(rows / round_up(rows_per_micro_batch, data_shards))
        # A ring takes two chunks of a row to each device.
        length_multiple = 2 * mesh.shape["sp"] if mesh.shape["sp"] > 1 else 1
        return cls(
            micro_batches,
            round_up(math.ceil(rows / micro_batches), data_shards),
            round_up(length, length_multiple),
        )

    @classmethod
    def of(cls, batches: Updates, steps: int, mesh: Mesh, rows_per_micro_batch: int) -> Self:
        """Returns the shape that holds each of the first `steps` batches."""
        rows, length = batches.shape(steps)
        return dataclasses.replace(
            cls.holding(rows, length, mesh, rows_per_micro_batch),
            group_size=batches.group_size,
            number_names=batches.number_names,
            shares_prompts=batches.shares_prompts,
            has_spare_rows=batches.has_spare_rows,
        )

    @classmethod
    def full(cls, job: Job) -> Self:
        """Returns the shape of a job's updates if all its examples are as long as they may be."""
        config = job.config
        size, own_names = layout_of(config.method)
        length = config.sequence_len * (1 if config.sample_packing else size)
        plain = cls.holding(job.rows_per_update, length, job.mesh, job.rows_per_micro_batch)
        precomputed = precomputed_names(size) if job.precomputes_reference else []
        shape = dataclasses.replace(
            plain,
            group_size=size,
            number_names=tuple(sorted([*own_names, *precomputed])),
            shares_prompts=job.shares_prompts,
        )
        return dataclasses.replace(shape, mismatched=shape if job.uses_mismatches else None)

    @property
    def dimensions(self) -> tuple[int, int, int]:
        return self.micro_batches, self.rows, self.length

    def sharding(self, mesh: Mesh) -> NamedSharding:
        axes = (None, "batch", "length")
        return NamedSharding(mesh, layout(self.dimensions, axes, sizes=mesh.shape))

    def abstract(self, mesh: Mesh) -> Batch:
        """Returns a batch of shapes and shardings, to compile with."""

        def array(dtype: DTypeLike) -> np.ndarray:
            return jax.ShapeDtypeStruct(self.dimensions, dtype, sharding=self.sharding(mesh))  # type: ignore[return-value]

        numbers = {name: array(jnp.float32) for name in self.number_names}
        return Batch(
            input_ids=array(jnp.int32),
            labels=array(jnp.int32),
            segment_ids=array(jnp.int32),
            numbers=numbers,
            shared_lengths=array(jnp.int32) if self.shares_prompts else None,
            mismatched=self.mismatched.abstract(mesh) if self.mismatched else None,
        )


class RowSource(Protocol):
    def rows(self, step: int, row_numbers: Sequence[int], length: int) -> Batch: ...


def device_batch(batches: RowSource, step: int, shape: BatchShape, mesh: Mesh) -> Batch:
    """Returns the batch of a step, counted from 0, in its shards."""
    row_numbers = np.arange(shape.micro_batches * shape.rows).reshape(-1, shape.rows)

    @cache
    def host_rows(start: int | None, stop: int | None) -> Batch:
        chosen = row_numbers[:, start:stop]
        rows = batches.rows(step, chosen.ravel().tolist(), shape.length)
        return jax.tree.map(lambda x: x.reshape(*chosen.shape, -1), rows)

    def field(select: Callable[[Batch], np.ndarray | None]) -> np.ndarray:
        def shard(index: tuple[slice, ...] | None) -> np.ndarray:
            assert index is not None
            _, rows, positions = index
            values = select(host_rows(rows.start, rows.stop))
            assert values is not None
            return values[..., positions]

        return jax.make_array_from_callback(shape.dimensions, shape.sharding(mesh), shard)  # type: ignore[return-value]

    def number(name: str) -> np.ndarray:
        return field(lambda batch: batch.numbers[name])

    return Batch(
        input_ids=field(lambda batch: batch.input_ids),
        labels=field(lambda batch: batch.labels),
        segment_ids=field(lambda batch: batch.segment_ids),
        numbers={name: number(name) for name in shape.number_names},
        shared_lengths=field(lambda batch: batch.shared_lengths) if shape.shares_prompts else None,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Feed:
    """The first `steps` batches of some examples, as a job's step takes them."""

    batches: Updates
    shape: BatchShape
    steps: int
    mesh: Mesh
    mismatched: "Feed | None" = None

    @classmethod
    def of(cls, job: Job, batches: Batches, steps: int, rows_per_micro_batch: int) -> "Feed":
        """Lays the batches out. A precomputed reference's scores are NaN until they are added."""

        def feed(updates: Updates) -> Feed:
            if job.precomputes_reference:
                unknown = np.broadcast_to(np.nan, len(updates.examples))
                updates = updates.with_numbers(
                    dict.fromkeys(precomputed_names(updates.group_size), unknown)
                )
            shape = BatchShape.of(updates, steps, job.mesh, rows_per_micro_batch)
            return Feed(updates, shape, steps, job.mesh)

        own = feed(batches)
        if not job.uses_mismatches:
            return own
        mismatched = feed(MismatchedBatches(batches, job.config.sequence_len))
        shape = dataclasses.replace(own.shape, mismatched=mismatched.shape)
        return dataclasses.replace(own, shape=shape, mismatched=mismatched)

    def batch(self, step: int) -> Batch:
        """Returns the batch of a step, counted from 0, in its shards."""
        batch = device_batch(self.batches, step, self.shape, self.mesh)
        return batch._replace(mismatched=self.mismatched.batch(step) if self.mismatched else None)

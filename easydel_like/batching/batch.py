"""An update's arrays, and all that is static about them."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from easydel_core.mesh import layout, round_up
from easydel_like.batching.images import ImageRoom
from easydel_like.models.tokens import ImageTokens, Patches
from easydel_like.models.towers.tower import Tower


class Batch(NamedTuple):
    """Rows of tokens. Every array has the shape [micro_batches, rows, length].

    Attributes:
      input_ids: int32, and 0 on padding.
      labels: int32 and unshifted. They are `IGNORED` where unsupervised, on padding, and on the
        first token of each example.
      segment_ids: int32, and 0 on padding. Example e of a row's g-th group has the id
        1 + g * group_size + e.
      extras: float32, by name, and 0 on padding. A group's extra stands at each of its positions.
        A value per token stands at the position that predicts that token.
      shared_lengths: int32, if prompts are shared. An example leaves out so many of its first
        tokens, and sees those of the nearest earlier example that is whole.
      prefix_lengths: int32, if a row holds the prompts' common prefix once. So many of the tokens
        that an example leaves out are that prefix, and the rest are its own group's.
      mismatched: For an objective that asks for them, the same prompts with each other's answers.
      image: What each token needs of the images, if the batch has room for any.
      patches: Those images, as [micro_batches, data shards, patches].
    """

    input_ids: np.ndarray
    labels: np.ndarray
    segment_ids: np.ndarray
    extras: dict[str, np.ndarray]
    shared_lengths: np.ndarray | None = None
    prefix_lengths: np.ndarray | None = None
    mismatched: "Batch | None" = None
    image: ImageTokens | None = None
    patches: Patches | None = None


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """All that is static in an update's batch."""

    micro_batches: int
    rows: int  # in a micro-batch
    length: int
    group_size: int = 1
    extra_names: tuple[str, ...] = ()
    shares_prompts: bool = False
    shares_prefix: bool = False
    mismatched: "BatchShape | None" = None
    has_spare_rows: bool = False  # whether the last micro-batches are often empty
    images: ImageRoom | None = None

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

    @property
    def dimensions(self) -> tuple[int, int, int]:
        return self.micro_batches, self.rows, self.length

    def sharding(self, mesh: Mesh) -> NamedSharding:
        axes = (None, "batch", "length")
        return NamedSharding(mesh, layout(self.dimensions, axes, sizes=mesh.shape))

    def with_room_for_images(
        self, tower: Tower | None, mesh: Mesh, tokens: int | None = None
    ) -> Self:
        """Returns the shape with so many placeholders in a data shard's rows, or else all."""
        shards = mesh.shape["dp"] * mesh.shape["fsdp"]
        most = self.rows // shards * self.length
        room = ImageRoom.of(tower, shards, most if tokens is None else min(tokens, most))
        return dataclasses.replace(self, images=room)

    def abstract_patches(self, mesh: Mesh) -> Patches:
        assert self.images is not None
        shape = (self.micro_batches, self.images.shards, self.images.patches)
        sharding = NamedSharding(mesh, layout(shape[:2], (None, "batch"), sizes=mesh.shape))
        pixels = jax.ShapeDtypeStruct((*shape, self.images.depth), jnp.float32, sharding=sharding)
        numbers = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)
        return Patches._make([pixels, *[numbers] * (len(Patches._fields) - 1)])

    def abstract(self, mesh: Mesh) -> Batch:
        """Returns a batch of shapes and shardings, to compile with."""

        def array(dtype: DTypeLike) -> np.ndarray:
            return jax.ShapeDtypeStruct(self.dimensions, dtype, sharding=self.sharding(mesh))  # type: ignore[return-value]

        image = ImageTokens._make(array(jnp.int32) for _ in ImageTokens._fields)
        return Batch(
            input_ids=array(jnp.int32),
            labels=array(jnp.int32),
            segment_ids=array(jnp.int32),
            extras={name: array(jnp.float32) for name in self.extra_names},
            shared_lengths=array(jnp.int32) if self.shares_prompts else None,
            prefix_lengths=array(jnp.int32) if self.shares_prefix else None,
            mismatched=self.mismatched.abstract(mesh) if self.mismatched else None,
            image=image if self.images else None,
            patches=self.abstract_patches(mesh) if self.images else None,
        )

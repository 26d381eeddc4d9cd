"""What is known about a weight without its values: its shape, its role and its stored name."""

import dataclasses
import enum
import math
from typing import TypeVar

import jax
from jax.nn.initializers import Initializer
from jax.sharding import Mesh, NamedSharding

from easydel_core.mesh import Axes, layout

Stacked = TypeVar("Stacked")
TOWER = "vision"  # the subtree of a vision tower and its projector
EVERY_EXPERT = "*"  # in a tensor's name, in place of an expert's number


class Role(enum.StrEnum):
    """What a weight is for. Adapters, quantisation and metrics go by this, never by a name.

    Attributes:
        PROJECTION: A linear module's matrix, [inputs, outputs]. It may be adapted and quantised.
        ROUTER: The matrix that scores experts. It is never quantised.
        EXPERT: One matrix for each expert, [experts, inputs, outputs]. It may be quantised.
        NORM: A norm's scale.
        BIAS: An offset that is added to a result.
        EMBEDDING: A table of vectors, [rows, width].
        HEAD: The matrix that gives the logits.
        OTHER: Anything else, such as a convolution's taps or a rate of decay.

    Example:
        >>> Role("router") is Role.ROUTER
        True
    """

    PROJECTION = "projection"
    ROUTER = "router"
    EXPERT = "expert"
    NORM = "norm"
    BIAS = "bias"
    EMBEDDING = "embedding"
    HEAD = "head"
    OTHER = "other"


LINEAR_ROLES = (Role.PROJECTION, Role.ROUTER, Role.EXPERT, Role.HEAD)
_KINDS = {Role.NORM: "scale"} | dict.fromkeys(LINEAR_ROLES, "kernel")


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One leaf of the parameter tree.

    A stacked leaf has a *piece* for each layer of its stack, and a piece holds all of that layer's
    experts. Methods take layer numbers, as checkpoints count them. `place` turns one into an index.

    Attributes:
        path: Where it is in the tree, such as `model/layers/mlp/up_proj/kernel`.
        shape: With the stack's axis first, if it is stacked.
        axes: The logical axis of each dimension, which decides how it is sharded.
        role: What it is for.
        trained: False for a buffer, which is loaded, held in float32 and exported, and no more.
        module_template: Its module's name in a checkpoint, with `{layer}` and `{expert}` to fill.
        stored_as: The last part of its name in a checkpoint, such as `weight` or `A_log`.
        transposed: Whether a checkpoint has its last two axes swapped.
        layer_numbers: The layers of its stack, in order. Empty if it is outside the layers.
        is_in_feed_forward: Whether it belongs to a feed-forward, which may run in slices.
        active_share: How much of it one token uses. It is below 1 for routed experts.
        init: Draws the values of one piece.
        gets_gradient: False if no gradient can reach it. It may still have an adapter.
    """

    path: str
    shape: tuple[int, ...]
    axes: Axes
    role: Role
    trained: bool
    module_template: str
    stored_as: str
    transposed: bool
    layer_numbers: tuple[int, ...]
    is_in_feed_forward: bool
    active_share: float
    init: Initializer = dataclasses.field(compare=False, repr=False)
    gets_gradient: bool = True

    @property
    def kind(self) -> str:
        """Its role in Flax's coarser terms: kernel, embedding, scale, bias or other."""
        return _KINDS.get(self.role, self.role.value)

    @property
    def is_matrix(self) -> bool:
        """Whether it belongs to a linear module or is an embedding table."""
        return self.role in LINEAR_ROLES or self.role is Role.EMBEDDING

    @property
    def is_projection(self) -> bool:
        """Whether it is one of the layers' large matrices, the experts' included."""
        return self.role in (Role.PROJECTION, Role.EXPERT)

    @property
    def is_in_tower(self) -> bool:
        """Whether it belongs to the vision tower or its projector, whose layers count apart."""
        return self.path.startswith(f"{TOWER}/")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stacked(self) -> bool:
        return bool(self.layer_numbers)

    @property
    def layers(self) -> list[int | None]:
        """The layer number of each piece. A weight outside the layers has the one piece None."""
        return list(self.layer_numbers) or [None]

    def place(self, layer: int | None) -> int | None:
        """Returns where a layer lies along the stack's axis."""
        return None if layer is None else self.layer_numbers.index(layer)

    def piece_of(self, weight: Stacked, layer: int | None) -> Stacked:
        """Returns one layer's part of `weight`, which may be any tree of stacked arrays."""
        place = self.place(layer)
        return weight if place is None else jax.tree.map(lambda stack: stack[place], weight)

    @property
    def piece_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.stacked else self.shape

    @property
    def piece_axes(self) -> Axes:
        return self.axes[1:] if self.stacked else self.axes

    @property
    def stored_piece_shape(self) -> tuple[int, ...]:
        """The shape of a piece as a checkpoint orients it."""
        shape = self.piece_shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def piece_sharding(self, mesh: Mesh) -> NamedSharding:
        return stored_sharding(self.piece_shape, self.piece_axes, mesh)

    @property
    def experts(self) -> int:
        """How many experts a piece holds, or 0."""
        return self.piece_shape[0] if "experts" in self.axes else 0

    @property
    def is_stored_by_expert(self) -> bool:
        """Whether a checkpoint has a tensor for each expert, and not one for the piece."""
        return "{expert}" in self.module_template

    def module(self, layer: int | None, expert: int | str = EVERY_EXPERT) -> str:
        """Returns its module's name in a checkpoint, such as `model.layers.3.mlp.up_proj`."""
        return self.module_template.format(layer=layer, expert=expert)

    def name(self, layer: int | None, expert: int | str = EVERY_EXPERT) -> str:
        """Returns its name in a checkpoint, such as `model.layers.3.mlp.up_proj.weight`."""
        return f"{self.module(layer, expert)}.{self.stored_as}"

    def names(self, layer: int | None) -> list[str]:
        """Returns the names of the tensors that make up one piece."""
        if self.is_stored_by_expert:
            return [self.name(layer, expert) for expert in range(self.experts)]
        return [self.name(layer)]


def stored_sharding(shape: tuple[int, ...], axes: Axes, mesh: Mesh) -> NamedSharding:
    """Returns how a weight lies on the mesh between its uses."""
    return NamedSharding(mesh, layout(shape, axes, stored=True, sizes=mesh.shape))

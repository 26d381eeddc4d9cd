"""What the layers remember in generation, and how it is changed in place."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int, PyTree

from easydel_core.token_ring import TokenRing
from easydel_like.models.block import Block
from easydel_like.models.indexing import Place, at_place, with_layer
from easydel_like.models.stacks import Stack


@struct.dataclass
class Cache:
    """Every layer's cache, for rows that each hold a sequence of their own length.

    Attributes:
      layers: By the name of a `CacheGroup`, with its layers' axis first in every array.
      capacity: The most tokens in a row.
      sources: Set while prompts are read. For each row, which prompt it is to start from, or -1 if
        it stays as it is.
      paused: Set while decoding, if rows may wait for a tool. Their state stays as it is.
    """

    layers: dict[str, PyTree]
    capacity: int = struct.field(pytree_node=False)
    sources: Int[Array, " rows"] | None = None
    paused: Bool[Array, " rows"] | None = None


class CacheGroup(NamedTuple):
    """Those layers of a stack whose caches have one shape, such as its windowed ones."""

    layers: Stack
    stack_name: str  # of the stack that holds their weights
    places: tuple[int, ...]  # in that stack

    def empty_layer(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> PyTree:
        return self.layers.own_blocks[0].init_cache(batch, capacity, width, dtype)


def cache_groups(stacks: Sequence[Stack], capacity: int, width: int) -> list[CacheGroup]:
    """Splits each stack where its layers' caches differ in shape."""

    def shapes_of(block: Block) -> str:
        return repr(jax.eval_shape(lambda: block.init_cache(1, capacity, width, jnp.float32)))

    groups = []
    for stack in stacks:
        shapes = {block: shapes_of(block) for block in set(stack.own_blocks)}
        places_by_shape = defaultdict(list)
        for place, block in enumerate(stack.own_blocks):
            places_by_shape[shapes[block]].append(place)
        for places in places_by_shape.values():
            blocks = tuple(stack.own_blocks[place] for place in places)
            layers = dataclasses.replace(
                stack,
                name=f"{stack.name}.{places[0]}",
                block=reduce(lambda one, other: one.stacked_with(other) or stack.block, blocks),
                layer_numbers=tuple(stack.layer_numbers[place] for place in places),
                own_blocks=blocks,
            )
            groups.append(CacheGroup(layers, stack.name, tuple(places)))
    return groups


def empty_cache(
    stacks: Sequence[Stack], rows: int, capacity: int, width: int, dtype: DTypeLike
) -> Cache:
    """Returns a cache for rows of up to `capacity` tokens."""

    def stacked(group: CacheGroup) -> PyTree:
        one = group.empty_layer(rows, capacity, width, dtype)
        return jax.tree.map(lambda x: lax.broadcast(x, (len(group.places),)), one)

    groups = cache_groups(stacks, capacity, width)
    return Cache({group.layers.name: stacked(group) for group in groups}, capacity)


def _is_ring(node: object) -> bool:
    return isinstance(node, TokenRing)


def opened_at(group: PyTree, place: Place) -> PyTree:
    """Returns one layer's cache, for a step of decoding."""

    def open_leaf(leaf: PyTree) -> PyTree:
        return TokenRing(leaf.array, jnp.int32(place)) if _is_ring(leaf) else at_place(leaf, place)

    return jax.tree.map(open_leaf, group, is_leaf=_is_ring)


def closed_at(
    group: PyTree, layer: PyTree, place: Place, paused: Bool[Array, " rows"] | None
) -> PyTree:
    """Returns the group's caches with what a layer made of the result of `opened_at`."""

    def close_leaf(old: PyTree, new: PyTree) -> PyTree:
        if _is_ring(new):  # a paused row only writes the slot that it writes again when it goes on
            return TokenRing(new.array)
        if paused is not None:
            new = jnp.where(
                lax.broadcast_in_dim(paused, new.shape, (0,)), at_place(old, place), new
            )
        return with_layer(old, new, place)

    return jax.tree.map(close_leaf, group, layer, is_leaf=_is_ring)


def with_prompts(
    group: PyTree, prompts: PyTree, sources: Int[Array, " rows"], place: Place
) -> PyTree:
    """Returns the group's caches with one layer's cache of each prompt in the rows that take it."""

    def merged(old: jax.Array, new: jax.Array) -> jax.Array:
        takes_one = lax.broadcast_in_dim(sources >= 0, old.shape, (0,))
        return jnp.where(takes_one, new[jnp.maximum(sources, 0)], old)

    return with_layer(group, jax.tree.map(merged, at_place(group, place), prompts), place)

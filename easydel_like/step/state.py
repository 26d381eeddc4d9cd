"""What changes from one update to the next."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from easydel_core.lora import Tensors, Tree
from easydel_core.optimizers import GuardState


class TrainState(NamedTuple):
    """The train step's state, and all that a checkpoint holds of the devices."""

    step: Int[Array, ""]  # updates so far; also the position in the data, and the key to dropout
    trained: Tensors
    opt_state: GuardState


def shardings(abstract: Tree) -> Tree:
    return jax.tree.map(lambda x: x.sharding, abstract)


def resized(state: TrainState, abstract: TrainState) -> TrainState:
    """Returns the state with its adapters' unused ranks added or cut, to fit other shapes."""
    shapes = tuple(x.shape for x in jax.tree.leaves(abstract))
    if shapes == tuple(x.shape for x in jax.tree.leaves(state)):
        return state
    return jax.jit(_resized, static_argnums=1, out_shardings=shardings(abstract))(state, shapes)


def _resized(state: TrainState, shapes: tuple[tuple[int, ...], ...]) -> TrainState:
    def fitted(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        ends = [(0, wanted - size, 0) for size, wanted in zip(x.shape, shape, strict=True)]
        return jax.lax.pad(x, jnp.zeros((), x.dtype), ends)  # a negative padding cuts

    leaves, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, map(fitted, leaves, shapes))


def is_on_host(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return array.sharding.memory_kind == "pinned_host"


def bytes_per_device(abstract: Tree, *, on_host: bool = False) -> int:
    """Returns one device's share of a tree, in its own memory or else in its host's."""
    bits = (
        math.prod(x.sharding.shard_shape(x.shape)) * jax.dtypes.itemsize_bits(x.dtype)
        for x in jax.tree.leaves(abstract)
        if is_on_host(x) == on_host
    )
    return sum(bits) // 8

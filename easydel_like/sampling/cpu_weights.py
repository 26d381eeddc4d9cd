"""Lays the weights out for decoding on a lone CPU, where each step is bound by memory."""

import math

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float

from easydel_core.by_layer import ByLayer
from easydel_core.lora import LoraWeight, Tree
from easydel_like.models.declaration import Role
from easydel_like.models.decoder import CausalLM, declared_parameters
from easydel_like.runtime.allocator import has_room_for

# With less of any, the copy and its compilation cost more than they save.
LEAST_BYTES = 2**26
LEAST_ROWS = 8
LEAST_STEPS = 32


def gains_from_a_copy(module: CausalLM, mesh: Mesh, rows: int, steps: int) -> bool:
    """Whether a call that makes so many steps had better start with `by_layer`."""
    if mesh.devices.flat[0].platform != "cpu":
        return False
    size = 4 * sum(math.prod(parameter.shape) for parameter in declared_parameters(module.arch))
    is_plain = jnp.dtype(module.dtype) == jnp.float32 and not module.execution.pallas
    is_long = size >= LEAST_BYTES and rows >= LEAST_ROWS and steps >= LEAST_STEPS
    return is_plain and is_long and has_room_for(size)


def by_layer(module: CausalLM, params: Tree) -> Tree:
    """Returns the weights with each unquantised stack of projections as a `ByLayer`."""
    weights = flatten_dict(params, sep="/")
    for parameter in declared_parameters(module.arch):
        if parameter.role == Role.PROJECTION and parameter.stacked and len(parameter.shape) == 3:
            weight = weights[parameter.path]
            if isinstance(weight.w if isinstance(weight, LoraWeight) else weight, jax.Array):
                weights[parameter.path] = ByLayer.of(weight)
    return unflatten_dict(weights, sep="/")


def tied_logits(
    hidden: Float[Array, "rows width"], table: Float[Array, "vocabulary width"]
) -> Float[Array, "rows vocabulary"]:
    """The barriers keep the table as the left operand, which is read where it lies."""
    return lax.optimization_barrier(table @ lax.optimization_barrier(hidden.T)).T

"""A matmul whose weight stays in its shards, for when the tokens are the smaller thing to move."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from easydel_core.int8 import Int8Weight, int8_matmul
from easydel_core.mesh import Axes, layout, mesh_axes_in, open_axes, per_device

Matrix = Float[Array, "inputs outputs"] | Int8Weight


def stationary_matmul(
    x: Float[Array, "batch length inputs"], weight: Matrix, axes: Axes
) -> Float[Array, "batch length outputs"]:
    """Computes `x @ weight` in float32. Each device multiplies all tokens by its own shard.

    Args:
      x: The tokens.
      weight: A matrix as it is stored.
      axes: Its logical axes.
    """
    inputs, outputs = layout(weight.shape, axes, stored=True)
    summed = mesh_axes_in(inputs)
    # Where the devices that share the inputs also share the rows, each needs only its own sums.
    (row_entry,) = layout(x.shape[:1], ("batch",))
    scattered = tuple(name for name in mesh_axes_in(row_entry) if name in summed)
    replicas = tuple(name for name in mesh_axes_in(row_entry) if name == "dp")

    def local(x: jax.Array, weight: Matrix) -> jax.Array:
        if isinstance(weight, Int8Weight):
            y = int8_matmul(x, weight).astype(jnp.float32)
        else:
            y = jnp.matmul(x, weight, preferred_element_type=jnp.float32)
        if scattered:
            y = lax.psum_scatter(y, scattered, tiled=True)
        return lax.psum(y, tuple(name for name in summed if name not in scattered))

    of_weight: object = PartitionSpec(inputs, outputs)
    if isinstance(weight, Int8Weight):
        of_weight = Int8Weight(of_weight, PartitionSpec(None, outputs))  # type: ignore[arg-type]
    in_specs = (PartitionSpec(replicas or None, None, inputs), of_weight)
    out_spec = PartitionSpec((*replicas, *scattered) or None, None, outputs)
    return per_device(local, in_specs, out_spec)(x, weight)


def moves_less_than_weights(x: Float[Array, "batch length inputs"]) -> bool:
    """Whether a matrix had better stay put for these tokens. In decoding it always does."""
    batch, length, inputs = x.shape
    tokens_of_replica = math.ceil(batch / open_axes().get("dp", 1)) * length
    return length == 1 or tokens_of_replica <= inputs

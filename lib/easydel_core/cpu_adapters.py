"""An adapter's matmuls as they suit a CPU, where a thin product costs a pass over memory."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from easydel_core.lora import LoraWeight, as_array
from easydel_core.mesh import device_kind

LEAST_MERGED_SIZE = 2**16  # the products of a smaller matrix stay in the cache

Inputs = Float[Array, "*tokens inputs"]
Outputs = Float[Array, "*tokens outputs"]
Factor = Float[Array, "inputs outputs"]


@jax.custom_vjp
def thin_matmul(x: Inputs, factor: Factor) -> Outputs:
    """Returns `x @ factor`."""
    return x @ factor


def _thin_gradients(saved: tuple[Inputs, Factor], d_y: Outputs) -> tuple[Inputs, Factor]:
    """Makes XLA transpose the thin operand in memory, and not the wide one."""
    x, factor = saved
    is_down = factor.shape[1] < factor.shape[0]
    thin, wide = (d_y, x) if is_down else (x, d_y)
    product = lax.optimization_barrier(jnp.tensordot(thin, wide, [tuple(range(x.ndim - 1))] * 2))
    return d_y @ factor.T, product.T if is_down else product


thin_matmul.defvjp(lambda x, factor: (x @ factor, (x, factor)), _thin_gradients)


def gains_from_merging(x: Inputs, weight: LoraWeight) -> bool:
    """Whether adding `a @ b` to the matrix takes less than adding its product to the tokens."""
    is_plain = weight.magnitude is None and weight.keep_zeros is None
    if not (device_kind() == "cpu" and is_plain and isinstance(weight.w, jax.Array)):
        return False
    inputs, outputs = weight.w.shape
    tokens = math.prod(x.shape[:-1])
    is_large = LEAST_MERGED_SIZE <= inputs * outputs <= tokens * (inputs + outputs)
    # A narrower sum would round the update away.
    return is_large and x.dtype == jnp.float32 and jax.sharding.get_abstract_mesh().size <= 1


def merged_matmul(x: Inputs, low_rank: Float[Array, "*tokens rank"], weight: LoraWeight) -> Outputs:
    """Returns `x @ (w + scale * a @ b)`, and never forms the gradient of that sum.

    `low_rank` is `stop_gradient(x) @ a`, through which `a` gets its gradient.
    """
    b = (weight.scale * weight.b).astype(x.dtype)
    merged = as_array(weight.w, x.dtype) + lax.stop_gradient(weight.a.astype(x.dtype) @ b)
    return _with_gradients_of_update(x @ merged, low_rank, b)


@jax.custom_vjp
def _with_gradients_of_update(y: Outputs, low_rank: Inputs, b: Factor) -> Outputs:
    """Returns `y`, with the gradients of `y + low_rank @ b`."""
    return y


_with_gradients_of_update.defvjp(
    lambda y, low_rank, b: (y, (low_rank, b)),
    lambda saved, d_y: (d_y, *_thin_gradients(saved, d_y)),
)

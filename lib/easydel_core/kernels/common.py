"""The constants and element-wise formulas that the attention and loss kernels share."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

LANES = 128  # the width of a TPU's vector registers
MASKED = -1e30  # finite, so that a row which is wholly masked in one block gives no NaN


def capped(scores: Float[Array, "*shape"], soft_cap: float | None) -> Float[Array, "*shape"]:
    """Applies the soft cap `soft_cap * tanh(scores / soft_cap)`, if there is one."""
    if soft_cap is None:
        return scores
    return jnp.tanh(scores / soft_cap) * soft_cap


def through_cap(
    gradient: Float[Array, "*shape"], capped_scores: Float[Array, "*shape"], soft_cap: float | None
) -> Float[Array, "*shape"]:
    """Turns the gradient of capped scores into the gradient of the scores before the cap."""
    if soft_cap is None:
        return gradient
    return gradient * (1 - jnp.square(capped_scores / soft_cap))


def dot_transposed(x: Float[Array, "m k"], y: Float[Array, "n k"]) -> Float[Array, "m n"]:
    """Computes `x @ y.T` in float32, without forming the transpose."""
    contract_last_axes = (((1,), (1,)), ((), ()))
    return lax.dot_general(x, y, contract_last_axes, preferred_element_type=jnp.float32)

"""The constants and element-wise formulas that the kernels share."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from easydel_core.mesh import device_kind

LANES = 128  # the width of a TPU's vector registers
MASKED = -1e30  # finite, so that a row which is wholly masked in one block gives no NaN
SMALL_VMEM_CHIPS = ("TPU v4", "TPU v4 lite")
SMALL_VMEM_BYTES = 16 * 2**20
VMEM_BYTES = 32 * 2**20


def vmem_bytes() -> int:
    """Returns the fast memory that a kernel may use on the ambient mesh's chips."""
    return SMALL_VMEM_BYTES if device_kind() in SMALL_VMEM_CHIPS else VMEM_BYTES


def vmem_limit() -> int | None:
    """Returns what to ask the compiler for. A chip with little gives all of it unasked."""
    return None if vmem_bytes() == SMALL_VMEM_BYTES else vmem_bytes()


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

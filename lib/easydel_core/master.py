"""Trained matrices that are cast to the matmuls' dtype one layer at a time.

Casting a whole stack first would hold a second copy of the model. Casting inside the layer would
give a gradient in float32, twice as large and no more exact, since a matmul made it in 16 bits. So
the gradient is taken of a *proxy* in the narrow dtype, whose values are never read or stored.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, PyTree


@struct.dataclass
class MasterWeight:
    """A weight in its stored dtype, whose gradient goes to `proxy`."""

    value: Float[Array, "*shape"]
    proxy: Float[Array, "*shape"]


def cast_masters(params: PyTree) -> PyTree:
    """Replaces each `MasterWeight` in a tree with its value in its proxy's dtype."""

    def is_master(node: object) -> bool:
        return isinstance(node, MasterWeight)

    return jax.tree.map(
        lambda x: _cast(x.value, x.proxy) if is_master(x) else x, params, is_leaf=is_master
    )


@jax.custom_jvp
def _cast(value: jax.Array, proxy: jax.Array) -> jax.Array:
    if value.dtype == proxy.dtype:
        return value
    # XLA would move a bare cast out of the loop over layers, barrier or not, and cast the stack.
    precision = jnp.finfo(proxy.dtype)
    return jax.lax.reduce_precision(value, precision.nexp, precision.nmant).astype(proxy.dtype)


_cast.defjvp(lambda primals, tangents: (_cast(*primals), tangents[1]))

"""Barriers that make a TPU write an array out, in only one of the two passes.

XLA may fuse the making of a matmul's operand into the matmul. It then makes the operand again for
each block of the result, which costs more than writing it once.
"""

import jax
from jax import lax

from easydel_core.mesh import on_tpu


def written_out(x: jax.Array) -> jax.Array:
    """Returns `x`, which no later operation may fuse with. Its gradient may still be fused."""
    return _forward_barrier(x) if on_tpu() else x


def with_gradient_written_out(x: jax.Array) -> jax.Array:
    """Returns `x`, and puts the barrier on its gradient."""
    return _backward_barrier(x) if on_tpu() else x


@jax.custom_jvp
def _forward_barrier(x: jax.Array) -> jax.Array:
    return lax.optimization_barrier(x)


_forward_barrier.defjvp(lambda primals, tangents: (_forward_barrier(primals[0]), tangents[0]))


@jax.custom_vjp
def _backward_barrier(x: jax.Array) -> jax.Array:
    return x


_backward_barrier.defvjp(lambda x: (x, None), lambda _, d_x: (lax.optimization_barrier(d_x),))

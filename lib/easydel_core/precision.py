"""Makes float32 mean float32. By default a TPU rounds the inputs of a matmul to bfloat16.

JAX reads the default precision when it traces a matmul, and it traces the rules of a `custom_vjp`
late, after the caller's `with` block has ended. So each such rule sets the precision itself.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

Pullback = Callable[[Array], tuple[PyTree, ...]]


def precision_for(dtype: DTypeLike) -> AbstractContextManager[None]:
    """Returns a context in which matmuls keep all the bits of `dtype`."""
    return jax.default_matmul_precision("highest" if jnp.dtype(dtype) == jnp.float32 else None)


def with_precision_for(dtype: DTypeLike, function: Callable[..., PyTree]) -> Callable[..., Array]:
    """Wraps a `custom_vjp` of JAX's own, so that both passes run under `precision_for(dtype)`.

    Every traced value must reach `function` as an argument, and none through its closure.
    """
    if jnp.dtype(dtype) != jnp.float32:
        return function

    @jax.custom_vjp
    def precise(*arguments: PyTree) -> Array:
        with precision_for(dtype):
            return function(*arguments)

    def forward(*arguments: PyTree) -> tuple[Array, Pullback]:
        with precision_for(dtype):
            return jax.vjp(function, *arguments)

    def backward(pullback: Pullback, cotangent: Array) -> tuple[PyTree, ...]:
        with precision_for(dtype):
            return pullback(cotangent)

    precise.defvjp(forward, backward)
    return precise

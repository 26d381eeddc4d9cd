"""Makes float32 mean float32. By default a TPU rounds the inputs of a matmul to bfloat16.

JAX reads the default precision when it traces a matmul, and it traces the rules of a `custom_vjp`
late, after the caller's `with` block has ended. So each such rule sets the precision itself.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> AbstractContextManager[Any]:
    """A context in which matmuls keep all the bits of `dtype`."""
    return jax.default_matmul_precision("highest" if jnp.dtype(dtype) == jnp.float32 else None)


def with_precision_for(dtype: DTypeLike, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with both passes under `precision_for(dtype)`, for a `custom_vjp` of JAX's own.

    Every traced value must reach `function` as an argument, and none through its closure.
    """
    if jnp.dtype(dtype) != jnp.float32:
        return function

    @jax.custom_vjp
    def precise(*arguments: Any) -> jax.Array:
        with precision_for(dtype):
            return function(*arguments)

    def forward(*arguments: Any) -> tuple[jax.Array, Callable[..., Any]]:
        with precision_for(dtype):
            return jax.vjp(function, *arguments)

    def backward(pullback: Callable[..., Any], cotangent: jax.Array) -> tuple[Any, ...]:
        with precision_for(dtype):
            return pullback(cotangent)

    precise.defvjp(forward, backward)
    return precise

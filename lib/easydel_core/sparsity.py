"""Keeping and measuring a pruned model's zeros."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

PRUNED_BELOW = 1e-8


class MaskState(NamedTuple):
    pruned: Any


def keep_zeros(targets: Any) -> optax.GradientTransformation:
    """Holds at exactly zero the elements that are zero at the start. Chain it last.

    `targets` matches the parameters. A leaf is None for a tensor to leave alone, or bools that broadcast against it.
    """

    def where_targeted(function: Any, *trees: Any) -> Any:
        return jax.tree.map(function, *trees, is_leaf=lambda node: node is None)

    def init(params: Any) -> MaskState:
        return MaskState(
            where_targeted(lambda on, x: None if on is None else on & (jnp.abs(x) <= PRUNED_BELOW), targets, params)
        )

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, MaskState]:
        masked = where_targeted(
            lambda pruned, step, x: step if pruned is None else jnp.where(pruned, -x, step),
            state.pruned,
            updates,
            params,
        )
        return masked, state

    return optax.GradientTransformation(init, update)


def is_two_of_four(weight: jax.Array) -> jax.Array:
    """For matrices [..., inputs, outputs]: whether every run of four inputs has at least two zeros."""
    *stack, inputs, outputs = weight.shape
    if inputs % 4:
        return jnp.zeros(stack, bool)
    return ((weight == 0).reshape(*stack, -1, 4, outputs).sum(-2) >= 2).all((-1, -2))

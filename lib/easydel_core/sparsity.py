"""Keeping and measuring a pruned model's zeros."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree

PRUNED_BELOW = 1e-8


class MaskState(NamedTuple):
    """The state of `keep_zeros`: each tensor's mask of pruned elements, or None."""

    pruned: PyTree


def keep_zeros(targets: PyTree) -> optax.GradientTransformation:
    """Holds at exactly zero the elements that are zero at the start. Chain it last.

    An element is pruned if its magnitude is at most 1e-8 when `init` sees it. From then on its
    update is its own negative.

    Args:
      targets: A tree that matches the parameters. A leaf is None for a tensor to leave alone, or
        else bools that broadcast against the tensor and say where to look for zeros.

    Returns:
      A transform whose `update` needs the parameters.

    Example:
      >>> import jax.numpy as jnp
      >>> params = {"w": jnp.array([0.0, 2.0])}
      >>> transform = keep_zeros({"w": True})
      >>> updates, _ = transform.update({"w": jnp.ones(2)}, transform.init(params), params)
      >>> print(params["w"] + updates["w"])
      [0. 3.]
    """

    def init(params: PyTree) -> MaskState:
        return MaskState(jax.tree.map(_find_pruned, targets, params, is_leaf=_is_none))

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, MaskState]:
        return jax.tree.map(_hold_at_zero, state.pruned, updates, params, is_leaf=_is_none), state

    return optax.GradientTransformation(init, update)


def _is_none(node: object) -> bool:
    return node is None


def _find_pruned(targeted: Array | bool | None, param: Array) -> Array | None:
    return None if targeted is None else targeted & (jnp.abs(param) <= PRUNED_BELOW)


def _hold_at_zero(pruned: Array | None, update: Array, param: Array) -> Array:
    return update if pruned is None else jnp.where(pruned, -param, update)


def is_two_of_four(weight: Float[Array, "*stack inputs outputs"]) -> Bool[Array, "*stack"]:
    """Tells for each matrix whether every run of four inputs has at least two zeros."""
    *stack, inputs, outputs = weight.shape
    if inputs % 4:
        return jnp.zeros(stack, bool)
    zeros_per_run = (weight == 0).reshape(*stack, -1, 4, outputs).sum(-2)
    return (zeros_per_run >= 2).all((-1, -2))

"""Optax transforms that optax lacks, or defines differently from PyTorch. Each works alone, on any tree.

Where a tree stacks layers, `stacked` is a matching tree of bools: a true leaf's first axis numbers separate tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import struct

Tree = Any
Transform: TypeAlias = optax.GradientTransformation


def _flags(stacked: Tree | None, tree: Tree) -> Tree:
    return jax.tree.map(lambda _: False, tree) if stacked is None else stacked


def _per_tensor(reduce: Callable[..., jax.Array], tree: Tree, stacked: Tree | None) -> Tree:
    return jax.tree.map(
        lambda x, layers: reduce(x.astype(jnp.float32), tuple(range(int(layers), x.ndim))), tree, _flags(stacked, tree)
    )


def tensor_norms(tree: Tree, stacked: Tree | None = None) -> Tree:
    """Each tensor's L2 norm: a scalar, or one per layer."""
    return _per_tensor(lambda x, axes: jnp.sqrt(jnp.square(x).sum(axes)), tree, stacked)


def global_norm(tree: Tree) -> jax.Array:
    return jnp.sqrt(sum(jnp.square(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(tree)))


def clip_like_pytorch(limit: float) -> Transform:
    """g * min(1, limit / (‖g‖ + 1e-6)). An update that is given `grad_norm` does not compute it again."""

    def update(grads: Tree, state: Any, params: Tree = None, *, grad_norm: Any = None, **_: Any) -> tuple[Tree, Any]:
        factor = jnp.minimum(1, limit / ((global_norm(grads) if grad_norm is None else grad_norm) + 1e-6))
        return jax.tree.map(lambda grad: (grad * factor).astype(grad.dtype), grads), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


class FactoredState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    squares: Tree  # for a matrix, the running means of its rows and of its columns


def scale_by_adafactor(stacked: Tree | None = None) -> Transform:
    """transformers' Adafactor at a given rate: g / sqrt(v), with v factored and β2 = 1 - t^-0.8, cut to RMS 1."""

    def means(square: jax.Array, layers: bool) -> tuple[jax.Array, ...]:
        return (square.mean(-1), square.mean(-2)) if square.ndim - layers >= 2 else (square,)

    def init(params: Tree) -> FactoredState:
        squares = jax.tree.map(lambda x, layers: means(jnp.zeros(x.shape), layers), params, _flags(stacked, params))
        return FactoredState(jnp.zeros((), jnp.int32), squares)

    def update(grads: Tree, state: Any, params: Tree = None) -> tuple[Tree, FactoredState]:
        flags, count = _flags(stacked, grads), state.count + 1
        share = count.astype(jnp.float32) ** -0.8

        def average(grad: jax.Array, layers: bool, old: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            return optax.incremental_update(means(jnp.square(grad.astype(jnp.float32)) + 1e-30, layers), old, share)

        def scale(grad: jax.Array, layers: bool, squares: tuple[jax.Array, ...]) -> jax.Array:
            if len(squares) == 2:
                rows, columns = squares[0] / squares[0].mean(-1, keepdims=True), squares[1]
                step = grad * jax.lax.rsqrt(rows)[..., None] * jax.lax.rsqrt(columns)[..., None, :]
            else:
                step = grad * jax.lax.rsqrt(squares[0])
            rms = jnp.sqrt(jnp.square(step).mean(tuple(range(int(layers), step.ndim)), keepdims=True))
            return (step / jnp.maximum(rms, 1)).astype(grad.dtype)

        squares = jax.tree.map(average, grads, flags, state.squares)
        return jax.tree.map(scale, grads, flags, squares), FactoredState(count, squares)

    return Transform(init, update)


@struct.dataclass
class Recorded:
    """The state of a transform, with what was measured at its last update."""

    inner: Any
    metrics: dict[str, Any]


def recorded_metrics(state: Any) -> dict[str, Any]:
    """Everything that `record_steps` and `record_lion_cosine` measured, wherever they are in an optimiser."""
    found: dict[str, Any] = {}
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Recorded)):
        if isinstance(node, Recorded):
            found |= node.metrics | recorded_metrics(node.inner)
    return found


def _recording(inner: Transform, measure: Callable[[Tree, Any, Tree], dict[str, Any]]) -> Transform:
    def init(params: Tree) -> Recorded:
        state = inner.init(params)
        return Recorded(state, optax.tree.zeros_like(jax.eval_shape(measure, params, state, params)))

    def update(grads: Tree, state: Any, params: Tree = None) -> tuple[Tree, Recorded]:
        updates, new = inner.update(grads, state.inner, params)
        return updates, Recorded(new, measure(grads, state.inner, updates))

    return Transform(init, update)  # type: ignore[arg-type]


def record_steps(inner: Transform, stacked: Tree | None = None) -> Transform:
    """Records `step_norm` and `step_max`, per tensor, of the updates that `inner` makes."""

    def measure(grads: Tree, state: Any, updates: Tree) -> dict[str, Any]:
        largest = _per_tensor(lambda x, axes: jnp.abs(x).max(axes), updates, stacked)
        return {"step_norm": tensor_norms(updates, stacked), "step_max": largest}

    return _recording(inner, measure)


def record_lion_cosine(b1: float = 0.9, b2: float = 0.99) -> Transform:
    """`optax.scale_by_lion`, recording `update_cos_sim`: the cosine between c = β1·m + (1-β1)·g and its sign."""

    def measure(grads: Tree, state: Any, signs: Tree) -> dict[str, Any]:
        blend = jax.tree.map(lambda grad, moment: (b1 * moment + (1 - b1) * grad).astype(jnp.float32), grads, state.mu)
        lengths = global_norm(blend) * global_norm(signs)
        return {"update_cos_sim": optax.tree.vdot(blend, signs) / jnp.maximum(lengths, 1e-8)}

    return _recording(optax.scale_by_lion(b1, b2), measure)


def selective(inner: Transform) -> Transform:
    """OLMo's selective updates: where an element's gradient is 0, it and its moments stay. Step counts advance."""

    def update(grads: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        updates, new = inner.update(grads, state, params)

        def mirrors_grads(node: Any) -> bool:
            structure: Any = jax.tree.structure(node)
            return structure == jax.tree.structure(grads) and all(
                x.shape == grad.shape for x, grad in zip(jax.tree.leaves(node), jax.tree.leaves(grads), strict=True)
            )

        def choose(new: Tree, old: Tree) -> Tree:
            if not mirrors_grads(new):
                return new
            return jax.tree.map(lambda grad, x, y: jnp.where(grad != 0, x, y), grads, new, old)

        return choose(updates, optax.tree.zeros_like(updates)), jax.tree.map(choose, new, state, is_leaf=mirrors_grads)

    return Transform(inner.init, update)


def scale_each(factors: Tree) -> Transform:
    """Multiplies each tensor's update by its own factor. Chained last, that gives it its own rate, as in LoRA+."""
    return optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, factors))


def decoupled_step(
    direction: Transform,
    schedule: optax.Schedule,
    *,
    weight_decay: float = 0.0,
    rates: Tree | None = None,
    selective_updates: bool = False,
    record: bool = False,
    stacked: Tree | None = None,
) -> Transform:
    """-rate * (direction + weight_decay * p), with `direction` such as `optax.scale_by_adam()`.

    Vectors do not decay. `rates` multiplies each tensor's rate.
    A recorded step includes the rate but not the decay, as in OLMo.
    """

    def at_rate(inner: Transform) -> Transform:
        own_rates = optax.identity() if rates is None else scale_each(rates)
        return optax.chain(inner, optax.scale_by_learning_rate(schedule), own_rates)

    def decay(grads: Tree, params: Tree) -> Tree:
        flags = _flags(stacked, params)
        return jax.tree.map(lambda x, layers: x * (weight_decay if x.ndim - layers > 1 else 0), params, flags)

    only = selective if selective_updates else lambda transform: transform
    step, shrink = at_rate(only(direction)), at_rate(only(optax.stateless(decay)))
    step = record_steps(step, stacked) if record else step

    def update(grads: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        steps, step_state = step.update(grads, state[0], params)
        shrinkage, shrink_state = shrink.update(grads, state[1], params)
        return optax.tree.add(steps, shrinkage) if weight_decay else steps, (step_state, shrink_state)

    return Transform(lambda params: (step.init(params), shrink.init(params)), update)


class GuardState(NamedTuple):
    inner: Any
    skipped: jax.Array
    skipped_in_a_row: jax.Array


def skip_non_finite(inner: Transform) -> optax.GradientTransformationExtraArgs:
    """Where the gradient's norm is not finite, changes nothing and counts the step.

    It selects element by element, which fuses with the update, where `optax.apply_if_finite` would branch.
    """
    inner_with_extras = optax.with_extra_args_support(inner)

    def init(params: Tree) -> GuardState:
        return GuardState(inner.init(params), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def update(
        grads: Tree, state: Any, params: Tree = None, *, grad_norm: Any = None, **extra: Any
    ) -> tuple[Tree, Any]:
        grad_norm = global_norm(grads) if grad_norm is None else grad_norm
        finite = jnp.isfinite(grad_norm)
        proposed = inner_with_extras.update(grads, state.inner, params, grad_norm=grad_norm, **extra)
        updates, kept = optax.tree.where(finite, proposed, (optax.tree.zeros_like(proposed[0]), state.inner))
        return updates, GuardState(kept, state.skipped + ~finite, jnp.where(finite, 0, state.skipped_in_a_row + 1))

    return optax.GradientTransformationExtraArgs(init, update)

"""Optax transforms that optax lacks, or defines differently from PyTorch.

Each works alone, on any tree. Where a tree stacks layers, `stacked` is a matching tree of bools,
and the first axis of a leaf that is marked true numbers separate tensors.

Checkpoints store the states under their field names and positions, so those must not change.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

Transform: TypeAlias = optax.GradientTransformation
Metrics: TypeAlias = dict[str, PyTree]


def _stacked_flags(stacked: PyTree | None, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda _: False, tree) if stacked is None else stacked


def _tensor_axes(x: Array, is_stacked: bool) -> tuple[int, ...]:
    """Returns the axes of one tensor, which leave out the axis of a stack."""
    return tuple(range(1 if is_stacked else 0, x.ndim))


def _is_matrix(x: Array, is_stacked: bool) -> bool:
    return len(_tensor_axes(x, is_stacked)) >= 2


def _per_tensor(
    reduce: Callable[[Array, tuple[int, ...]], Array], tree: PyTree, stacked: PyTree | None
) -> PyTree:
    def reduce_leaf(x: Array, is_stacked: bool) -> Array:
        return reduce(x.astype(jnp.float32), _tensor_axes(x, is_stacked))

    return jax.tree.map(reduce_leaf, tree, _stacked_flags(stacked, tree))


def tensor_norms(tree: PyTree, stacked: PyTree | None = None) -> PyTree:
    """Computes each tensor's L2 norm: a scalar, or one for each layer of a stack."""
    return _per_tensor(lambda x, axes: jnp.sqrt(jnp.square(x).sum(axes)), tree, stacked)


def global_norm(tree: PyTree) -> Float[Array, ""]:
    """Computes the L2 norm of all leaves together, in float32."""
    return jnp.sqrt(sum(jnp.square(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(tree)))


def clip_like_pytorch(limit: ArrayLike) -> Transform:
    """Clips gradients by their global norm, as PyTorch does: `g * min(1, limit / (‖g‖ + 1e-6))`.

    Args:
      limit: The largest norm that passes.

    Returns:
      A transform. If its `update` is given `grad_norm=`, it does not compute the norm again.

    Example:
      >>> import jax.numpy as jnp
      >>> clip, grads = clip_like_pytorch(1.0), jnp.array([3.0, 4.0])
      >>> clipped, _ = clip.update(grads, clip.init(grads))
      >>> print(f"{jnp.linalg.norm(clipped):.3f}")
      1.000
    """

    def update(
        grads: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        grad_norm: Array | None = None,
        **_: object,
    ) -> tuple[PyTree, PyTree]:
        if grad_norm is None:
            grad_norm = global_norm(grads)
        factor = jnp.minimum(1, limit / (grad_norm + 1e-6))
        return jax.tree.map(lambda grad: (grad * factor).astype(grad.dtype), grads), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


class FactoredState(NamedTuple):
    """The state of `scale_by_adafactor`."""

    count: Int[Array, ""]  # type: ignore[assignment]  # it hides `tuple.count`
    squares: PyTree  # running means of the squared gradients, as `_factored` gives them


def _factored(square: Array, is_stacked: bool) -> tuple[Array, ...]:
    """Reduces a matrix to the means of its rows and of its columns. A vector stays whole."""
    if _is_matrix(square, is_stacked):
        return square.mean(-1), square.mean(-2)
    return (square,)


def _adafactor_direction(grad: Array, is_stacked: bool, squares: tuple[Array, ...]) -> Array:
    if _is_matrix(grad, is_stacked):
        rows, columns = squares
        rows = rows / rows.mean(-1, keepdims=True)
        step = grad * jax.lax.rsqrt(rows)[..., None] * jax.lax.rsqrt(columns)[..., None, :]
    else:
        (square,) = squares
        step = grad * jax.lax.rsqrt(square)
    rms = jnp.sqrt(jnp.square(step).mean(_tensor_axes(step, is_stacked), keepdims=True))
    return (step / jnp.maximum(rms, 1)).astype(grad.dtype)


def scale_by_adafactor(stacked: PyTree | None = None) -> Transform:
    """Scales gradients as transformers' Adafactor does when it is given a learning rate.

    The direction is `g / sqrt(v)`, clipped to an RMS of 1. Here v is the running mean of `g**2`
    with `β2 = 1 - t**-0.8`. For a matrix, only the means of v's rows and columns are kept.

    Args:
      stacked: A tree of bools that marks the leaves whose first axis numbers layers.

    Returns:
      A transform that gives the direction, without a learning rate or a minus sign.

    Example:
      >>> import jax.numpy as jnp
      >>> adafactor, grads = scale_by_adafactor(), jnp.array([4.0, -0.5])
      >>> direction, _ = adafactor.update(grads, adafactor.init(grads))
      >>> print(direction.round(2))
      [ 1. -1.]
    """

    def init(params: PyTree) -> FactoredState:
        def zeros(x: Array, is_stacked: bool) -> tuple[Array, ...]:
            return _factored(jnp.zeros(x.shape), is_stacked)

        squares = jax.tree.map(zeros, params, _stacked_flags(stacked, params))
        return FactoredState(jnp.zeros((), jnp.int32), squares)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, FactoredState]:
        flags = _stacked_flags(stacked, grads)
        count = state.count + 1
        one_minus_beta2 = count.astype(jnp.float32) ** -0.8

        def average(grad: Array, is_stacked: bool, old: tuple[Array, ...]) -> PyTree:
            new = _factored(jnp.square(grad.astype(jnp.float32)) + 1e-30, is_stacked)
            return optax.incremental_update(new, old, one_minus_beta2)

        squares = jax.tree.map(average, grads, flags, state.squares)
        directions = jax.tree.map(_adafactor_direction, grads, flags, squares)
        return directions, FactoredState(count, squares)

    return Transform(init, update)


@struct.dataclass
class Recorded:
    """The state of a transform, with the metrics of its last update."""

    inner: PyTree
    metrics: Metrics


def recorded_metrics(state: PyTree) -> Metrics:
    """Collects what `record_steps` and `record_lion_cosine` measured at the last update.

    Args:
      state: An optimiser's state. The recording transforms may be anywhere in it.

    Returns:
      The metrics by name. They are 0 before the first update.

    Example:
      >>> import jax.numpy as jnp, optax
      >>> optimizer = optax.chain(optax.clip(1.0), record_steps(optax.sgd(0.1)))
      >>> sorted(recorded_metrics(optimizer.init(jnp.ones(2))))
      ['step_max', 'step_norm']
    """
    found: Metrics = {}
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Recorded)):
        if isinstance(node, Recorded):
            found |= node.metrics | recorded_metrics(node.inner)
    return found


def _recording(
    inner: Transform, metrics_of: Callable[[PyTree, PyTree, PyTree], Metrics]
) -> Transform:
    """Wraps a transform, so that its state holds `metrics_of(grads, old_state, updates)`."""

    def init(params: PyTree) -> PyTree:
        state = inner.init(params)
        shapes = jax.eval_shape(metrics_of, params, state, params)
        return Recorded(state, optax.tree.zeros_like(shapes))

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        updates, new_state = inner.update(grads, state.inner, params)
        return updates, Recorded(new_state, metrics_of(grads, state.inner, updates))

    return Transform(init, update)


def record_steps(inner: Transform, stacked: PyTree | None = None) -> Transform:
    """Records the L2 norm and the largest magnitude of each tensor's update.

    Args:
      inner: The transform whose updates are measured.
      stacked: A tree of bools that marks the leaves whose first axis numbers layers.

    Returns:
      A transform with the same updates. `recorded_metrics` reads its `step_norm` and `step_max`.

    Example:
      >>> import jax.numpy as jnp, optax
      >>> optimizer, grads = record_steps(optax.sgd(1.0)), jnp.array([3.0, 4.0])
      >>> _, state = optimizer.update(grads, optimizer.init(grads))
      >>> print(recorded_metrics(state)["step_norm"])
      5.0
    """

    def metrics_of(grads: PyTree, state: PyTree, updates: PyTree) -> Metrics:
        largest = _per_tensor(lambda x, axes: jnp.abs(x).max(axes), updates, stacked)
        return {"step_norm": tensor_norms(updates, stacked), "step_max": largest}

    return _recording(inner, metrics_of)


def record_lion_cosine(b1: float = 0.9, b2: float = 0.99) -> Transform:
    """Scales as `optax.scale_by_lion` does, and records how far taking the sign turns the update.

    The metric is the cosine between `c = b1 * m + (1 - b1) * g` and `sign(c)`.

    Args:
      b1: The weight of the momentum m in c.
      b2: The decay of the momentum.

    Returns:
      A transform that gives `sign(c)`. `recorded_metrics` reads its `update_cos_sim`.

    Example:
      >>> import jax.numpy as jnp
      >>> lion, grads = record_lion_cosine(), jnp.array([3.0, -4.0])
      >>> _, state = lion.update(grads, lion.init(grads))
      >>> print(f"{recorded_metrics(state)['update_cos_sim']:.2f}")
      0.99
    """

    def interpolate(grad: Array, momentum: Array) -> Array:
        return (b1 * momentum + (1 - b1) * grad).astype(jnp.float32)

    def metrics_of(grads: PyTree, state: PyTree, signs: PyTree) -> Metrics:
        interpolated = jax.tree.map(interpolate, grads, state.mu)
        norms = global_norm(interpolated) * global_norm(signs)
        return {"update_cos_sim": optax.tree.vdot(interpolated, signs) / jnp.maximum(norms, 1e-8)}

    return _recording(optax.scale_by_lion(b1, b2), metrics_of)


def selective(inner: Transform) -> Transform:
    """Applies OLMo's selective updates: an element whose gradient is 0 stays, with its moments.

    Args:
      inner: The transform to wrap. Its step counts still advance.

    Returns:
      A transform with the state of `inner`.

    Example:
      >>> import jax.numpy as jnp, optax
      >>> decay, params = selective(optax.add_decayed_weights(0.5)), jnp.array([2.0, 2.0])
      >>> updates, _ = decay.update(jnp.array([0.0, 1.0]), decay.init(params), params)
      >>> print(updates)
      [0. 2.]
    """

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        def is_shaped_like_grads(node: PyTree) -> bool:
            structure: object = jax.tree.structure(node)
            if structure != jax.tree.structure(grads):
                return False
            pairs = zip(jax.tree.leaves(node), jax.tree.leaves(grads), strict=True)
            return all(x.shape == grad.shape for x, grad in pairs)

        def select(new: PyTree, old: PyTree) -> PyTree:
            if not is_shaped_like_grads(new):
                return new
            return jax.tree.map(lambda grad, x, y: jnp.where(grad != 0, x, y), grads, new, old)

        updates, new_state = inner.update(grads, state, params)
        updates = select(updates, optax.tree.zeros_like(updates))
        return updates, jax.tree.map(select, new_state, state, is_leaf=is_shaped_like_grads)

    return Transform(inner.init, update)


def scale_each(factors: PyTree) -> Transform:
    """Multiplies each tensor's update by its own factor.

    Args:
      factors: A tree of numbers that matches the parameters.

    Returns:
      A transform. Chained last, it gives each tensor its own learning rate, as in LoRA+.

    Example:
      >>> scale, grads = scale_each({"a": 1.0, "b": 16.0}), {"a": 0.5, "b": 0.5}
      >>> updates, _ = scale.update(grads, scale.init(grads))
      >>> print(updates["a"], updates["b"])
      0.5 8.0
    """
    return optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, factors))


def decoupled_step(
    direction: Transform,
    schedule: optax.Schedule,
    *,
    weight_decay: ArrayLike = 0.0,
    rates: PyTree | None = None,
    selective_updates: bool = False,
    record: bool = False,
    stacked: PyTree | None = None,
    decayed: PyTree | None = None,
) -> Transform:
    """Makes an optimiser with decoupled weight decay: `-rate * (direction + weight_decay * p)`.

    Args:
      direction: What turns gradients into a direction, such as `optax.scale_by_adam()`.
      schedule: The learning rate of each update.
      weight_decay: The decay of matrices. Vectors do not decay.
      rates: A tree of factors, one for each tensor's learning rate.
      selective_updates: Whether an element whose gradient is 0 is left alone, as in `selective`.
      record: Whether to `record_steps`. As in OLMo, a step includes the rate but not the decay.
      stacked: A tree of bools that marks the leaves whose first axis numbers layers.
      decayed: A tree of bools, in which false spares a matrix the decay.

    Returns:
      An optimiser whose `update` needs the parameters.

    Example:
      >>> import jax.numpy as jnp, optax
      >>> sgd = decoupled_step(optax.identity(), lambda step: 0.5, weight_decay=0.25)
      >>> params = jnp.array([[4.0]])
      >>> updates, _ = sgd.update(jnp.array([[2.0]]), sgd.init(params), params)
      >>> print(updates)
      [[-1.5]]
    """

    def at_rate(inner: Transform) -> Transform:
        if selective_updates:
            inner = selective(inner)
        own_rates = optax.identity() if rates is None else scale_each(rates)
        return optax.chain(inner, optax.scale_by_learning_rate(schedule), own_rates)

    def decay_of(x: Array, is_stacked: bool, is_decayed: bool = True) -> Array:
        return x * (weight_decay if is_decayed and _is_matrix(x, is_stacked) else 0)

    def decays_of(grads: PyTree, params: PyTree) -> PyTree:
        flags = [_stacked_flags(stacked, params), *([] if decayed is None else [decayed])]
        return jax.tree.map(decay_of, params, *flags)

    step = at_rate(direction)
    if record:
        step = record_steps(step, stacked)
    decay = at_rate(optax.stateless(decays_of))

    def init(params: PyTree) -> PyTree:
        return step.init(params), decay.init(params)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        step_state, decay_state = state
        updates, step_state = step.update(grads, step_state, params)
        decays, decay_state = decay.update(grads, decay_state, params)
        return optax.tree.add(updates, decays), (step_state, decay_state)

    return Transform(init, update)


class GuardState(NamedTuple):
    """The state of `skip_non_finite`."""

    inner: PyTree
    skipped: Int[Array, ""]
    skipped_in_a_row: Int[Array, ""]


def skip_non_finite(inner: Transform) -> optax.GradientTransformationExtraArgs:
    """Skips an update whose gradient norm is not finite, and counts it.

    It selects element by element, which fuses with the update. `optax.apply_if_finite` branches.

    Args:
      inner: The optimiser to guard. A skipped update leaves its state as it was.

    Returns:
      A transform whose state has `skipped` and `skipped_in_a_row`. If its `update` is given
      `grad_norm=`, it does not compute the norm again.

    Example:
      >>> import jax.numpy as jnp, optax
      >>> optimizer, grads = skip_non_finite(optax.sgd(1.0)), jnp.array([1.0, jnp.nan])
      >>> updates, state = optimizer.update(grads, optimizer.init(grads))
      >>> print(updates, state.skipped)
      [0. 0.] 1
    """
    guarded = optax.with_extra_args_support(inner)

    def init(params: PyTree) -> GuardState:
        return GuardState(inner.init(params), jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def update(
        grads: PyTree,
        state: PyTree,
        params: PyTree = None,
        *,
        grad_norm: Array | None = None,
        **extra: object,
    ) -> tuple[PyTree, GuardState]:
        if grad_norm is None:
            grad_norm = global_norm(grads)
        finite = jnp.isfinite(grad_norm)
        updates, inner_state = guarded.update(
            grads, state.inner, params, grad_norm=grad_norm, **extra
        )
        unchanged = (optax.tree.zeros_like(updates), state.inner)
        updates, inner_state = optax.tree.where(finite, (updates, inner_state), unchanged)
        return updates, GuardState(
            inner=inner_state,
            skipped=state.skipped + ~finite,
            skipped_in_a_row=jnp.where(finite, 0, state.skipped_in_a_row + 1),
        )

    return optax.GradientTransformationExtraArgs(init, update)

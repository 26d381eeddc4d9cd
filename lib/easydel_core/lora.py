"""LoRA as a transform of a parameter tree.

An adapter is a type of leaf, and `split` parts off what is trained.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float

from easydel_core.by_layer import ByLayer
from easydel_core.quantization import Matrix, QuantizedWeight
from easydel_core.token_rows import TrainableTokens

Tree = Any
Tensors = dict[str, jax.Array]
ABSENT: Any = None  # an array that is held elsewhere
TRAINED_FIELDS = ("a", "b", "magnitude", "rows")


@struct.dataclass
class LoraWeight:
    """A matrix with a low-rank adapter. It stands for `w + scale * a @ b`.

    Args:
        w: The frozen matrix. Leading axes stack layers.
        a: The factor that narrows the input.
        b: The factor that widens it to the output.
        scale: The factor on the update. A layer whose scale is 0 has no adapter.
        magnitude: DoRA's length for each output.
        keep_zeros: Whether the update spares the zeros of `w`.
        dropout: The rate of dropout on the adapter's input, if it has any.

    Example:
        >>> weight = LoraWeight(jnp.eye(4), jnp.ones((4, 1)), jnp.ones((1, 4)), jnp.array(0.5))
        >>> float(weight.materialize()[0, 0])
        1.5
    """

    w: Matrix | QuantizedWeight
    a: Float[Array, "*stack inputs rank"]
    b: Float[Array, "*stack rank outputs"]
    scale: Float[Array, "*stack"]
    magnitude: Float[Array, "*stack outputs"] | None = None
    keep_zeros: Bool[Array, "*stack"] | None = None
    dropout: Float[Array, "*stack"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the base weight."""
        return self.w.shape

    def delta(self, base: Matrix) -> Matrix:
        """Returns the update as a whole matrix. `base` is `w` as an array."""
        update = self.scale[..., None, None] * jnp.matmul(
            _f32(self.a), _f32(self.b), precision="highest"
        )
        if self.keep_zeros is None:
            return update
        return jnp.where(self.keep_zeros[..., None, None] & (base == 0), 0, update)

    def column_norms(self, base: Matrix) -> Float[Array, "*stack outputs"]:
        """Returns the norm of each column of `base + delta`, without forming a dense update."""
        if self.keep_zeros is not None:
            return jnp.linalg.norm(_f32(base) + self.delta(base), axis=-2)
        a = _f32(self.a)
        b = _f32(self.b) * self.scale[..., None, None]
        cross = jnp.matmul(a.mT.astype(base.dtype), base, preferred_element_type=jnp.float32)
        return jnp.sqrt(jnp.square(_f32(base)).sum(-2) + (b * (2 * cross + (a.mT @ a) @ b)).sum(-2))

    def gain(self, base: Matrix) -> Float[Array, "*stack outputs"]:
        """Returns DoRA's factor for each output. As in PEFT, the norm gets no gradient."""
        assert self.magnitude is not None
        norms = jax.lax.stop_gradient(self.column_norms(base))
        return jnp.where(
            (self.scale[..., None] == 0) | (norms == 0),
            1,
            self.magnitude / jnp.where(norms, norms, 1),
        )

    def materialize(self, dtype: DTypeLike = jnp.float32) -> Matrix:
        """Returns the merged weight, summed in float32 and cast once."""
        base = as_array(self.w, jnp.float32)
        merged = base + self.delta(base)
        return (
            merged if self.magnitude is None else merged * self.gain(base)[..., None, :]
        ).astype(dtype)


@struct.dataclass
class FusedLoraWeight(LoraWeight):
    """A later part of a matrix that is adapted as one, as the experts' gate and up are.

    Its `a` is None: all parts use the first one's. `with_shared_factors` fills it in.

    Args:
        first: The name of the first part's module, which lies beside its own.
    """

    first: str = struct.field(pytree_node=False, default="")


@struct.dataclass
class GeneralLoraWeight(LoraWeight):
    """A kernel that may have several input or output axes, as attention and convolutions do.

    `w` keeps its shape. The factors are those of the matrix with each group of axes flattened.

    Args:
        axes: How many of the last axes of `w` are inputs, and how many then are outputs.
    """

    axes: tuple[int, int] = struct.field(pytree_node=False, default=(1, 1))

    def as_matrix(self) -> LoraWeight:
        """Returns the same adapter on the flattened kernel."""
        w = as_matrix(self.w, self.axes)
        return LoraWeight(
            w, self.a, self.b, self.scale, self.magnitude, self.keep_zeros, self.dropout
        )

    def materialize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Returns the merged kernel, in its own shape."""
        return self.as_matrix().materialize(dtype).reshape(self.shape)


Adapter = LoraWeight | TrainableTokens
Weight = jax.Array | QuantizedWeight | Adapter


def _f32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def as_array(weight: Weight, dtype: DTypeLike) -> jax.Array:
    """Returns a weight of any leaf type as a plain array."""
    return (
        weight.materialize(dtype)
        if isinstance(weight, Adapter | QuantizedWeight | ByLayer)
        else weight.astype(dtype)
    )


def as_matrix(kernel: jax.Array | QuantizedWeight, axes: tuple[int, int]) -> Matrix:
    """Flattens a kernel's input axes and its output axes. `axes` says how many there are."""
    shape = kernel.shape
    array = kernel.materialize() if isinstance(kernel, QuantizedWeight) else kernel
    return array.reshape(*shape[: -sum(axes)], -1, math.prod(shape[-axes[1] :]))


def adapt(
    weight: jax.Array | QuantizedWeight,
    key: jax.Array,
    rank: ArrayLike,
    scale: ArrayLike,
    *,
    embedding: bool = False,
    gaussian: bool = False,
    dora: bool = False,
    dropout: ArrayLike | None = None,
    dtype: DTypeLike = jnp.float32,
) -> LoraWeight:
    """Starts an adapter as PEFT does. `rank` and `scale` may differ along the leading axes.

    Unused ranks are zero in both factors, so their gradients are zero and they stay unused.
    """
    *stack, inputs, outputs = weight.shape
    width = int(np.max(rank))
    used = np.arange(width) < np.broadcast_to(rank, stack)[..., None]
    a = jnp.zeros((*stack, inputs, width))
    b = jnp.zeros((*stack, width, outputs))
    if embedding:
        b = jax.random.normal(key, b.shape) * used[..., None]
    elif gaussian:
        std = used / np.maximum(used.sum(-1, keepdims=True), 1)
        a = jax.random.normal(key, a.shape) * std[..., None, :]
    else:
        a = jax.random.uniform(key, a.shape, minval=-1) * inputs**-0.5 * used[..., None, :]
    magnitude = (
        jnp.linalg.norm(as_array(weight, jnp.float32), axis=-2).astype(dtype) if dora else None
    )
    scales = jnp.broadcast_to(jnp.asarray(scale, jnp.float32), stack)
    rates = None
    if dropout is not None and not embedding:
        rates = jnp.broadcast_to(jnp.asarray(dropout, jnp.float32), stack)
    return LoraWeight(weight, a.astype(dtype), b.astype(dtype), scales, magnitude, dropout=rates)


def widened(weight: LoraWeight, rank: int) -> LoraWeight:
    """Pads the factors with unused ranks, so that adapters of several ranks have one shape."""

    def padded(factor: jax.Array, axis: int) -> jax.Array:
        widths = [(0, 0)] * factor.ndim
        widths[axis] = (0, max(rank - factor.shape[axis], 0))
        return jnp.pad(factor, widths)

    return dataclasses.replace(weight, a=padded(weight.a, -1), b=padded(weight.b, -2))


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_special(node: Any) -> bool:
    """Returns whether a node is an adapted or quantised weight, and so stands for one array."""
    return isinstance(node, Adapter | QuantizedWeight)


def named_weights(tree: Tree) -> dict[str, Any]:
    """Returns each weight by its path, such as `layers/mlp/up_proj/kernel`, adapter and all."""
    return {
        path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_special)
    }


def with_shared_factors(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Gives each `FusedLoraWeight` its `a`, so that it can be merged. `weights` are by path."""
    result = dict(weights)
    for path, weight in weights.items():
        if isinstance(weight, FusedLoraWeight):
            *parents, _, leaf = path.split("/")
            first = weights["/".join((*parents, weight.first, leaf))]
            assert isinstance(first, LoraWeight)
            result[path] = dataclasses.replace(weight, a=first.a)
    return result


def map_weights(function: Callable[[str, Any], Any], tree: Tree) -> Tree:
    return jax.tree.map_with_path(
        lambda path, leaf: function(path_name(path), leaf), tree, is_leaf=is_special
    )


def split(params: Tree, whole: Collection[str] = ()) -> tuple[Tensors, Tree]:
    """Parts what is trained from what is frozen, so that `jax.grad` sees only the former.

    Args:
        params: A parameter tree. Its adapters' factors are trained.
        whole: The paths of weights that are trained in full.

    Returns:
        The trained tensors by path, and the tree with None in their places.

    Example:
        >>> trained, frozen = split({"a": jnp.ones(2), "b": jnp.ones(2)}, whole=["a"])
        >>> list(trained), frozen["a"]
        (['a'], None)
    """
    adapted = [
        name for name, weight in named_weights(params).items() if isinstance(weight, Adapter)
    ]
    chosen = {*whole, *(f"{name}/{factor}" for name in adapted for factor in TRAINED_FIELDS)}
    trained = {
        path_name(path): leaf
        for path, leaf in jax.tree.leaves_with_path(params)
        if path_name(path) in chosen
    }
    return trained, jax.tree.map_with_path(
        lambda path, leaf: None if path_name(path) in chosen else leaf, params
    )


def merge(trained: Mapping[str, jax.Array], frozen: Tree) -> Tree:
    """Undoes `split`.

    Args:
        trained: The trained tensors by path.
        frozen: The tree with None in their places.

    Returns:
        The whole tree.

    Example:
        >>> merge({"a": 1.0}, {"a": None, "b": 2.0})
        {'a': 1.0, 'b': 2.0}
    """
    return jax.tree.map_with_path(
        lambda path, leaf: trained.get(path_name(path), leaf),
        frozen,
        is_leaf=lambda node: node is None,
    )


def materialize(params: Tree, dtype: DTypeLike = jnp.float32) -> Tree:
    """Merges adapters and expands quantised weights.

    Args:
        params: A parameter tree with any leaf types.
        dtype: The dtype of the result.

    Returns:
        The same tree of plain arrays.

    Example:
        >>> materialize({"kernel": quantize(jnp.eye(64), bits=8)})["kernel"].shape
        (64, 64)
    """
    weights = with_shared_factors(named_weights(params))
    return map_weights(lambda name, _: as_array(weights[name], dtype), params)

"""LoRA as a transform of a parameter tree: `rapture` wraps leaves, and `split` parts off what is trained."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike, DTypeLike

from easydel_core.errors import UserError, did_you_mean
from easydel_core.quantization import QuantizedWeight
from easydel_core.token_rows import TrainableTokens

Tree = Any
Tensors = dict[str, jax.Array]
ABSENT: Any = None  # an array that is held elsewhere
TRAINED_FIELDS = ("a", "b", "magnitude", "rows")


@struct.dataclass
class LoraWeight:
    """Stands for `w + scale * a @ b`. Leading axes stack layers; a layer whose scale is 0 has no adapter."""

    w: jax.Array | QuantizedWeight  # [..., inputs, outputs]
    a: jax.Array  # [..., inputs, rank]
    b: jax.Array  # [..., rank, outputs]
    scale: jax.Array  # [...]
    magnitude: jax.Array | None = None  # [..., outputs]: DoRA's length for each output
    keep_zeros: jax.Array | None = None  # bool [...]: whether the update spares the zeros of `w`
    dropout: float = struct.field(pytree_node=False, default=0.0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    def delta(self, base: jax.Array) -> jax.Array:
        """The update as a whole matrix; `base` is `w` as an array."""
        update = self.scale[..., None, None] * jnp.matmul(_f32(self.a), _f32(self.b), precision="highest")
        if self.keep_zeros is None:
            return update
        return jnp.where(self.keep_zeros[..., None, None] & (base == 0), 0, update)

    def column_norms(self, base: jax.Array) -> jax.Array:
        """Of `base + delta`, expanded so that a dense update is never formed."""
        if self.keep_zeros is not None:
            return jnp.linalg.norm(_f32(base) + self.delta(base), axis=-2)
        a, b = _f32(self.a), _f32(self.b) * self.scale[..., None, None]
        cross = jnp.matmul(a.mT.astype(base.dtype), base, preferred_element_type=jnp.float32)
        return jnp.sqrt(jnp.square(_f32(base)).sum(-2) + (b * (2 * cross + (a.mT @ a) @ b)).sum(-2))

    def gain(self, base: jax.Array) -> jax.Array:
        """DoRA's factor for each output. As in PEFT, the norm is a constant to the gradient."""
        assert self.magnitude is not None
        norms = jax.lax.stop_gradient(self.column_norms(base))
        return jnp.where((self.scale[..., None] == 0) | (norms == 0), 1, self.magnitude / jnp.where(norms, norms, 1))

    def materialize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The merged weight, summed in float32 and cast once."""
        base = as_array(self.w, jnp.float32)
        merged = base + self.delta(base)
        return (merged if self.magnitude is None else merged * self.gain(base)[..., None, :]).astype(dtype)


Adapter = LoraWeight | TrainableTokens
Weight = jax.Array | QuantizedWeight | Adapter


def _f32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32)


def as_array(weight: Weight, dtype: DTypeLike) -> jax.Array:
    return weight.materialize(dtype) if isinstance(weight, Adapter | QuantizedWeight) else weight.astype(dtype)


def adapt(
    weight: jax.Array | QuantizedWeight,
    key: jax.Array,
    rank: ArrayLike,
    scale: ArrayLike,
    *,
    embedding: bool = False,
    gaussian: bool = False,
    dora: bool = False,
    dropout: float = 0.0,
    dtype: DTypeLike = jnp.float32,
) -> LoraWeight:
    """Starts an adapter as PEFT does. `rank` and `scale` may differ along the leading axes.

    Unused ranks are zero in both factors, so their gradients are zero and they stay unused.
    """
    *stack, inputs, outputs = weight.shape
    width = int(np.max(rank))
    used = np.arange(width) < np.broadcast_to(rank, stack)[..., None]
    a, b = jnp.zeros((*stack, inputs, width)), jnp.zeros((*stack, width, outputs))
    if embedding:
        b = jax.random.normal(key, b.shape) * used[..., None]
    elif gaussian:
        a = jax.random.normal(key, a.shape) * (used / np.maximum(used.sum(-1, keepdims=True), 1))[..., None, :]
    else:
        a = jax.random.uniform(key, a.shape, minval=-1) * inputs**-0.5 * used[..., None, :]
    magnitude = jnp.linalg.norm(as_array(weight, jnp.float32), axis=-2).astype(dtype) if dora else None
    scales = jnp.broadcast_to(jnp.asarray(scale, jnp.float32), stack)
    return LoraWeight(weight, a.astype(dtype), b.astype(dtype), scales, magnitude, dropout=0 if embedding else dropout)


def path_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_weight(node: Any) -> bool:
    return isinstance(node, Adapter | QuantizedWeight)


def named_weights(tree: Tree) -> dict[str, Any]:
    """Each weight by its path, such as `layers/mlp/up_proj/kernel`; wrapped weights stay whole."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_weight)}


def map_weights(function: Callable[[str, Any], Any], tree: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, leaf: function(path_name(path), leaf), tree, is_leaf=_is_weight)


def rapture(params: Tree, targets: Collection[str], key: jax.Array, *, rank: int, alpha: float, **options: Any) -> Tree:
    """Wraps each `kernel` or `embedding` matrix that has one of `targets` in its path. `options` go to `adapt`."""
    matrices = [
        name
        for name, weight in named_weights(params).items()
        if len(weight.shape) >= 2 and name.rpartition("/")[2] not in ("bias", "scale")
    ]
    components = {part for name in matrices for part in name.split("/")}
    for target in set(targets) - components:
        raise UserError(f"The LoRA target {target!r} matches no matrix.{did_you_mean(target, components)}")

    def wrap(name: str, weight: Any) -> Any:
        if name not in matrices or set(targets).isdisjoint(name.split("/")):
            return weight
        own_key = jax.random.fold_in(key, matrices.index(name))
        return adapt(weight, own_key, rank, alpha / rank, embedding=name.endswith("embedding"), **options)

    return map_weights(wrap, params)


def split(params: Tree, whole: Collection[str] = ()) -> tuple[Tensors, Tree]:
    """The trained tensors by path, and the tree with `None` in their places.

    Adapter factors are trained, and so are the weights named in `whole`.
    """
    adapted = [name for name, weight in named_weights(params).items() if isinstance(weight, Adapter)]
    chosen = {*whole, *(f"{name}/{factor}" for name in adapted for factor in TRAINED_FIELDS)}
    trained = {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(params) if path_name(path) in chosen}
    return trained, jax.tree.map_with_path(lambda path, leaf: None if path_name(path) in chosen else leaf, params)


def merge(trained: Mapping[str, jax.Array], frozen: Tree) -> Tree:
    """Undoes `split`."""
    return jax.tree.map_with_path(
        lambda path, leaf: trained.get(path_name(path), leaf), frozen, is_leaf=lambda node: node is None
    )


def materialize(params: Tree, dtype: DTypeLike = jnp.float32) -> Tree:
    """A tree of plain arrays, with adapters merged and quantised weights expanded."""
    return map_weights(lambda _, weight: as_array(weight, dtype), params)

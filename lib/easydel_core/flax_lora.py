"""`with_lora`: runs a linen or NNX module on weights that are adapted or quantised.

Whatever reads such a weight gets it merged, so any layer computes the right result. Flax's dense
layers are also given a `dot_general` that applies the factors to the input. Their merged weight is
then unused, and `jit` drops it.
"""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen, nnx, struct

from easydel_core.errors import UserError
from easydel_core.lora import (
    GeneralLoraWeight,
    LoraWeight,
    Weight,
    as_array,
    is_special,
    path_name,
)
from easydel_core.lora_targets import MATRIX, KernelAxes, axes_remedy


def with_lora(module: linen.Module | nnx.Module, *, dropout_key: jax.Array | None = None) -> Any:
    """Makes a Flax module run on what `rapture` returns. Call it inside the function to derive.

    Dense layers and attention compute `x @ w + scale * (x @ a) @ b`. Other layers, such as
    convolutions and embeddings, get their weight merged. Weights from `quantize` work too.

    Args:
        module: A linen module, or an NNX module that holds adapters.
        dropout_key: Turns the adapters' dropout on, and decides it.

    Returns:
        For linen, an object with the module's `apply`. For NNX, a module to call, which shares the
        original's other variables, such as batch statistics.

    Example:
        >>> model, x = linen.Dense(8), jnp.ones(8)
        >>> variables = model.init(jax.random.key(0), x)
        >>> adapted = rapture(variables, ["kernel"], jax.random.key(1), rank=2, alpha=4)
        >>> with_lora(model).apply(adapted, x).shape
        (8,)
    """
    if isinstance(module, linen.Module):
        return AdaptedLinenModule(module, dropout_key)
    if isinstance(module, nnx.Module):
        return _adapted_nnx_module(module, dropout_key)
    raise UserError(
        f"with_lora takes a linen or NNX module, not a {type(module).__name__}. Give any other "
        "function materialize(params)."
    )


@struct.dataclass
class _Box(linen.meta.AxisMetadata):
    """A weight on its way to its layer. A scan over layers slices it, and linen unboxes it."""

    weight: Weight
    keys: jax.Array | None  # of the adapter's dropout, one for each layer of a stack
    name: str = struct.field(pytree_node=False)

    @classmethod
    def of(cls, name: str, weight: Weight, dropout_key: jax.Array | None) -> Self:
        if dropout_key is None or not isinstance(weight, LoraWeight) or weight.dropout is None:
            return cls(weight, None, name)
        key = jax.random.fold_in(dropout_key, zlib.crc32(name.encode()))
        return cls(weight, jax.random.split(key, weight.scale.shape), name)

    def unbox(self) -> jax.Array:
        """Returns the merged weight, for a layer that does not apply the factors itself."""
        self.require_mergeable()
        return self.merged()

    def require_mergeable(self) -> None:
        """Refuses dropout, and a kernel that was only guessed to be a stack."""
        if type(self.weight) is LoraWeight and len(self.weight.shape) > 2:
            raise self._wrong_axes(None)
        if self.keys is not None:
            raise UserError(
                f"{self.name} has an adapter with dropout, which only Flax's dense layers and "
                "attention can apply. Adapt it in a second call of rapture, with no dropout."
            )

    def merged(self) -> jax.Array:
        base = getattr(self.weight, "w", self.weight)
        return as_array(self.weight, getattr(base, "dtype", jnp.float32))

    def replace_boxed(self, val: Any) -> Any:
        return val

    def add_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self

    def remove_axis(self, index: int, params: dict[Any, Any]) -> Self:
        return self

    @property
    def is_low_rank(self) -> bool:
        return isinstance(self.weight, LoraWeight) and self.weight.keep_zeros is None

    def require_axes(self, layout: KernelAxes) -> None:
        """Refuses factors that were made for other axes than the layer's."""
        if getattr(self.weight, "axes", MATRIX) != layout:
            raise self._wrong_axes(layout)

    def _wrong_axes(self, layout: KernelAxes | None) -> UserError:
        return UserError(
            f"{self.name} has the shape {self.weight.shape}, and its adapter was not made for the "
            f"axes that its layer takes as inputs. {axes_remedy(self.name, layout)}"
        )

    def dot_general(
        self, x: jax.Array, kernel: jax.Array, dimensions: Any, **options: Any
    ) -> jax.Array:
        """Stands in for a dense layer's `dot_general`. Of `kernel`, it uses the shape and dtype."""
        weight = self.weight
        assert isinstance(weight, LoraWeight)
        (contracted, _), _ = dimensions
        inputs = kernel.shape[: len(contracted)]
        outputs = kernel.shape[len(contracted) :]
        precision = options.get("precision")
        base = as_array(weight.w, kernel.dtype)
        a = weight.a.astype(kernel.dtype).reshape(*inputs, -1)
        b = (weight.scale * weight.b).astype(kernel.dtype).reshape(-1, *outputs)

        dropped = x
        if self.keys is not None and weight.dropout is not None:
            kept = jax.random.bernoulli(self.keys, 1 - weight.dropout, x.shape)
            dropped = jnp.where(kept, x / (1 - weight.dropout), 0).astype(x.dtype)
        plain = jax.lax.dot_general(x, base, dimensions, **options)
        low_rank = jax.lax.dot_general(dropped, a, dimensions, precision=precision)
        update = jnp.tensordot(low_rank, b, 1, precision=precision)
        if weight.magnitude is None:
            return plain + update
        flat = weight.as_matrix() if isinstance(weight, GeneralLoraWeight) else weight
        gain = flat.gain(as_array(flat.w, kernel.dtype)).reshape(outputs)
        of_dropped = plain
        if dropped is not x:
            of_dropped = jax.lax.dot_general(dropped, base, dimensions, **options)
        return (plain + (gain - 1) * of_dropped + gain * update).astype(plain.dtype)


def _is_box(node: Any) -> bool:
    return isinstance(node, linen.meta.AxisMetadata)


def _has_stock_dot(layer: Any) -> bool:
    """Returns whether a dense layer multiplies in the usual way, with no batch of kernels."""
    is_batched = getattr(layer, "batch_dims", None) or getattr(layer, "batch_axis", None)
    is_custom = layer.dot_general not in (None, jax.lax.dot_general)
    return not (is_batched or is_custom or getattr(layer, "dot_general_cls", None))


def _count(sizes: Any) -> int:
    return len(sizes) if isinstance(sizes, tuple | list) else 1


# Linen.


@dataclasses.dataclass(frozen=True)
class AdaptedLinenModule:
    """What `with_lora` makes of a linen module."""

    module: linen.Module
    dropout_key: jax.Array | None

    def apply(self, variables: Mapping[str, Any], *args: Any, **keywords: Any) -> Any:
        """Is the module's `apply`, for variables that hold adapted or quantised weights."""
        boxed = jax.tree.map_with_path(
            self._boxed, variables, is_leaf=lambda node: is_special(node) or _is_box(node)
        )
        with linen.intercept_methods(_intercept):
            return self.module.apply(boxed, *args, **keywords)

    def _boxed(self, path: tuple[Any, ...], node: Any) -> Any:
        weight = node
        if isinstance(node, linen.Partitioned) and is_special(node.value):
            weight = node.value
            if isinstance(weight, LoraWeight):  # the box's sharding is that of the base
                weight = dataclasses.replace(weight, w=node.replace_boxed(weight.w).unbox())
        return _Box.of(path_name(path), weight, self.dropout_key) if is_special(weight) else node


def _intercept(
    call: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], context: Any
) -> Any:
    layer = context.module
    if context.method_name != "__call__" or layer.scope is None:
        return call(*args, **keywords)
    if isinstance(layer, linen.WeightNorm | linen.SpectralNorm):
        _refuse_boxes(layer)
    if type(layer) not in (linen.Dense, linen.DenseGeneral) or not _has_stock_dot(layer):
        return call(*args, **keywords)
    box = layer.get_variable("params", "kernel")
    if not isinstance(box, _Box) or not box.is_low_rank:
        return call(*args, **keywords)
    layout = _count(getattr(layer, "axis", -1)), _count(layer.features)
    box.require_axes(layout)
    # A bound module cannot be changed, so a copy of it runs.
    params = {**layer.variables["params"], "kernel": box.merged()}
    return layer.clone(dot_general=box.dot_general).apply({"params": params}, *args, **keywords)


def _refuse_boxes(normalizer: linen.WeightNorm | linen.SpectralNorm) -> None:
    """These map over their layer's arrays, and would take each factor for a weight."""
    for node in jax.tree.leaves(normalizer.layer_instance.variables, is_leaf=_is_box):
        if isinstance(node, _Box):
            raise UserError(
                f"{node.name} is under {type(normalizer).__name__}, which needs a plain array. "
                "Give the module's own apply materialize(params), inside the loss."
            )


# NNX.


class _LowRankDot(nnx.Module):
    """A layer's `dot_general`. It holds the adapter as a parameter, so that a scan slices it."""

    def __init__(self, box: _Box) -> None:
        self.box = nnx.Param(box)

    def __call__(self, *args: Any, **options: Any) -> jax.Array:
        return self.box.get_value().dot_general(*args, **options)


def _adapted_nnx_module(module: nnx.Module, dropout_key: jax.Array | None) -> nnx.Module:
    graph, state = nnx.split(module)
    boxes: dict[int, _Box] = {}  # by the id of the variable that holds the merged weight

    def merged(path: tuple[Any, ...], variable: Any) -> Any:
        weight = variable.get_raw_value() if isinstance(variable, nnx.Variable) else variable
        if not is_special(weight):
            return variable
        box = _Box.of(path_name(path), weight, dropout_key)
        replacement = variable.replace(box.merged())
        boxes[id(replacement)] = box
        return replacement

    state = jax.tree.map_with_path(merged, state, is_leaf=lambda x: isinstance(x, nnx.Variable))
    adapted = nnx.merge(graph, state)
    layers: list[Any] = [layer for _, layer in nnx.iter_modules(adapted)]
    # These rewrite their layer's kernel before each call, so that it must be used.
    normalized = {
        id(inner)
        for layer in layers
        if isinstance(layer, nnx.WeightNorm | nnx.SpectralNorm)
        for _, inner in nnx.iter_modules(layer)
    }
    unchecked = dict(boxes)
    for layer in layers:
        kernel = id(getattr(layer, "kernel", None))
        is_dense = type(layer) in (nnx.Linear, nnx.LinearGeneral) and _has_stock_dot(layer)
        if kernel not in boxes or not is_dense or id(layer) in normalized:
            continue
        if boxes[kernel].is_low_rank:
            boxes[kernel].require_axes((_count(layer.in_features), _count(layer.out_features)))
            layer.dot_general = nnx.data(_LowRankDot(boxes[kernel]))
            unchecked.pop(kernel, None)
    for box in unchecked.values():
        box.require_mergeable()
    return adapted

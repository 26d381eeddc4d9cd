"""Loads weights from a source into their device shards, a piece at a time."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import PyTree

from easydel_core.checksum import checksum
from easydel_core.int8 import Int8Weight
from easydel_core.noise import fold
from easydel_core.quantization import QuantizedWeight, quantize
from easydel_like.console import progress
from easydel_like.hub.weights import AdjustedWeights, GivenWeights, WeightSource, in_layer_order
from easydel_like.models.declaration import Parameter
from easydel_like.models.indexing import with_layer
from easydel_like.models.parameters import shardings_of

HeldWeight = jax.Array | QuantizedWeight


class Form(NamedTuple):
    """How a weight is held on the devices: in `dtype`, quantised to `bits`, or for int8 matmuls."""

    dtype: DTypeLike
    bits: int | None = None
    trained: bool = False
    int8_matmul: bool = False

    def of(self, parameter: Parameter) -> "Form":
        """Returns this form, unless the parameter is a buffer, which is always frozen float32."""
        return self if parameter.trained else Form(jnp.dtype(jnp.float32))

    def convert(self, array: jax.Array) -> HeldWeight:
        if self.int8_matmul:
            return Int8Weight.of(array)
        return quantize(array, self.bits) if self.bits else array.astype(self.dtype)


def abstract_weight(parameter: Parameter, form: Form) -> PyTree:
    """Returns the shapes and dtypes of a weight as it is held."""
    return _abstract(parameter.shape, form.of(parameter))


def load_weights(
    source: WeightSource, forms: Mapping[str, Form], mesh: Mesh
) -> tuple[dict[str, HeldWeight], dict[str, int]]:
    """Returns the weights that `forms` names, and each one's checksum in its source, by path."""
    weights: dict[str, PyTree] = dict.fromkeys(forms)
    checksums = dict.fromkeys(forms, 0)
    forms = {path: form.of(source.parameters[path]) for path, form in forms.items()}
    abstract = {path: abstract_weight(source.parameters[path], forms[path]) for path in forms}
    shardings = shardings_of(abstract, source.parameters, mesh)
    given = {path: _usable_as_given(source, path, form) for path, form in forms.items()}
    pieces = in_layer_order(source.parameters[path] for path in forms)
    with progress("Loading weights", len(pieces), " tensors") as bar:
        for parameter, layer in pieces:
            path = parameter.path
            piece = source.piece(path, layer, mesh)
            if given[path] is None:
                weights[path] = _with_piece(
                    weights[path], parameter, layer, piece, forms[path], shardings[path]
                )
            elif weights[path] is None:
                weights[path] = jax.device_put(given[path], shardings[path])
            checksums[path] += piece_checksum(piece, layer)
            jax.block_until_ready(weights[path])  # so that the host holds one piece at a time
            bar.update()
    return weights, checksums


def piece_checksum(piece: jax.Array, layer: int | None) -> int:
    """Returns a piece's part of its weight's checksum, which is the sum of them."""
    return int(_digest(piece, layer))


def _with_piece(
    weight: HeldWeight | None,
    parameter: Parameter,
    layer: int | None,
    piece: jax.Array,
    form: Form,
    sharding: PyTree,
) -> HeldWeight:
    """Writes a piece into its weight, which is None before its first piece."""
    if weight is None and parameter.stacked:
        weight = jax.jit(_blank, static_argnums=(0, 1), out_shardings=sharding)(
            parameter.shape, form
        )
    store = jax.jit(_store, static_argnums=3, donate_argnums=0, out_shardings=sharding)
    return store(weight, piece, parameter.place(layer), form)


def _abstract(shape: tuple[int, ...], form: Form) -> PyTree:
    return jax.eval_shape(form.convert, jax.ShapeDtypeStruct(shape, jnp.float32))


def _blank(shape: tuple[int, ...], form: Form) -> HeldWeight:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), _abstract(shape, form))


@jax.jit
def _digest(piece: jax.Array, layer: jax.Array | None) -> jax.Array:
    return fold(checksum(piece), 0 if layer is None else layer)


def _store(
    stack: HeldWeight | None, piece: jax.Array, place: jax.Array | None, form: Form
) -> HeldWeight:
    weight = form.convert(piece)
    return weight if place is None else with_layer(stack, weight, place)


def _usable_as_given(source: WeightSource, path: str, form: Form) -> jax.Array | None:
    """Returns the user's own array, if it can serve as a frozen weight without a second copy."""
    parameter = source.parameters[path]
    if isinstance(source, AdjustedWeights) and not source.replaced:
        source = source.source
    if not isinstance(source, GivenWeights) or form.trained or form.bits or form.int8_matmul:
        return None
    if source.parameters.get(path) != parameter:  # it has other rows, or other layers
        return None
    array = source.arrays[path]
    fits = isinstance(array, jax.Array) and array.dtype == form.dtype
    return array if fits else None

"""Loads weights from a source into their device shards, a piece at a time."""

from collections.abc import Callable, Mapping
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
from easydel_like.hub.weights import AdjustedWeights, GivenWeights, WeightSource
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
    weights = {}
    checksums = {}
    pieces = sum(len(source.parameters[path].layers) for path in forms)
    with progress("Loading weights", pieces, " tensors") as bar:
        for path, form in forms.items():
            form = form.of(source.parameters[path])
            weights[path], checksums[path] = _load(source, path, form, mesh, bar.update)
    return weights, checksums


def checksum_of(source: WeightSource, path: str, mesh: Mesh) -> int:
    """Returns the checksum that `load_weights` would, without keeping the weight."""
    layers = source.parameters[path].layers
    return sum(int(_digest(source.piece(path, layer, mesh), layer)) for layer in layers)


def _load(
    source: WeightSource, path: str, form: Form, mesh: Mesh, advance: Callable[[int], object]
) -> tuple[HeldWeight, int]:
    parameter = source.parameters[path]
    abstract = {path: abstract_weight(parameter, form)}
    sharding = shardings_of(abstract, source.parameters, mesh)[path]
    if (given := _usable_as_given(source, path, form)) is not None:
        advance(len(parameter.layers))
        return jax.device_put(given, sharding), checksum_of(source, path, mesh)

    weight: PyTree = None
    if parameter.stacked:
        blank = jax.jit(_blank, static_argnums=(0, 1), out_shardings=sharding)
        weight = blank(parameter.shape, form)
    store = jax.jit(_store, static_argnums=4, donate_argnums=0, out_shardings=(sharding, None))
    total = 0
    for layer in parameter.layers:
        piece = source.piece(path, layer, mesh)
        weight, digest = store(weight, piece, parameter.place(layer), layer, form)
        total += int(digest)  # waits, so that the host holds one piece at a time
        advance(1)
    return weight, total


def _abstract(shape: tuple[int, ...], form: Form) -> PyTree:
    return jax.eval_shape(form.convert, jax.ShapeDtypeStruct(shape, jnp.float32))


def _blank(shape: tuple[int, ...], form: Form) -> HeldWeight:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), _abstract(shape, form))


@jax.jit
def _digest(piece: jax.Array, layer: jax.Array | None) -> jax.Array:
    return fold(checksum(piece), 0 if layer is None else layer)


def _store(
    stack: HeldWeight | None,
    piece: jax.Array,
    place: jax.Array | None,
    layer: jax.Array | None,
    form: Form,
) -> tuple[HeldWeight, jax.Array]:
    weight = form.convert(piece)
    if place is not None:
        weight = with_layer(stack, weight, place)
    return weight, _digest(piece, layer)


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

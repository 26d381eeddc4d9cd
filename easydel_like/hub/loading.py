"""Weights from a source into their device shards, a piece at a time."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from easydel_core.checksum import checksum
from easydel_core.noise import fold
from easydel_core.quantization import quantize
from easydel_like.console import progress
from easydel_like.hub.weights import AdjustedWeights, GivenWeights, WeightSource
from easydel_like.models.parameters import Parameter, shardings_of


class Form(NamedTuple):
    """How a weight is held on the devices."""

    dtype: Any
    bits: int | None = None
    trained: bool = False

    def convert(self, array: jax.Array) -> Any:
        return quantize(array, self.bits) if self.bits else array.astype(self.dtype)


def abstract_weight(parameter: Parameter, form: Form) -> Any:
    return jax.eval_shape(form.convert, jax.ShapeDtypeStruct(parameter.shape, jnp.float32))


def load_weights(source: WeightSource, forms: Mapping[str, Form], mesh: Mesh) -> tuple[dict[str, Any], dict[str, int]]:
    """The weights that `forms` names, and a checksum of each as its source has it, by path."""
    weights, checksums = {}, {}
    with progress("Loading weights", sum(len(source.parameters[path].layers) for path in forms), " tensors") as bar:
        for path, form in forms.items():
            parameter = source.parameters[path]
            abstract = abstract_weight(parameter, form)
            places = shardings_of({path: abstract}, source.parameters, mesh)[path]
            shared = _shared(source, path, form, places)
            weight, total = None, 0
            if parameter.stacked and shared is None:
                weight = jax.jit(_blank, static_argnums=(0, 1), out_shardings=places)(parameter.shape, form)
            store = jax.jit(_store, static_argnums=3, donate_argnums=0, out_shardings=(places, None))
            for layer in parameter.layers:
                piece = source.piece(path, layer, mesh)
                weight, digest = (
                    store(weight, piece, layer, form) if shared is None else (shared, _digest(piece, layer))
                )
                total += int(digest)  # waits, so that the host holds one piece at a time
                bar.update()
            weights[path], checksums[path] = weight, total
    return weights, checksums


def checksum_of(source: WeightSource, path: str, mesh: Mesh) -> int:
    """The one that `load_weights` gives, without keeping the weight."""
    return sum(int(_digest(source.piece(path, layer, mesh), layer)) for layer in source.parameters[path].layers)


def _blank(shape: tuple[int, ...], form: Form) -> Any:
    abstract = jax.eval_shape(form.convert, jax.ShapeDtypeStruct(shape, jnp.float32))
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), abstract)


@jax.jit
def _digest(piece: jax.Array, layer: jax.Array | None) -> jax.Array:
    return fold(checksum(piece), 0 if layer is None else layer)


def _store(stack: Any, piece: jax.Array, layer: jax.Array | None, form: Form) -> tuple[Any, jax.Array]:
    weight = form.convert(piece)
    if layer is not None:
        weight = jax.tree.map(partial(jax.lax.dynamic_update_index_in_dim, index=layer, axis=0), stack, weight)
    return weight, _digest(piece, layer)


def _shared(source: WeightSource, path: str, form: Form, place: Any) -> jax.Array | None:
    """The user's own array, if it can serve as a frozen weight without a second copy on the devices."""
    given = source.source if isinstance(source, AdjustedWeights) and not source.replaced else source
    array = given.arrays.get(path) if isinstance(given, GivenWeights) and not form.trained and not form.bits else None
    fits = isinstance(array, jax.Array) and (array.shape, array.dtype) == (source.parameters[path].shape, form.dtype)
    return jax.device_put(array, place) if fits else None

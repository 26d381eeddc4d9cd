"""A trained model as Hugging Face tensors, a piece at a time, with adapters merged in float32."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from easydel_core.lora import ABSENT, Adapter, Weight, as_array, with_shared_factors
from easydel_core.rounding import round_stochastically, seed_of
from easydel_like.console import progress
from easydel_like.hub.fetching import layer_in, layer_order
from easydel_like.hub.loading import Form
from easydel_like.hub.shards import NamedTensor, TensorNames, Tensors
from easydel_like.hub.weights import WeightSource
from easydel_like.models.declaration import EVERY_EXPERT, Parameter
from easydel_like.models.weight_mapping import PendingTensor, WeightMapping


def model_tensors(
    weights: Mapping[str, Weight],
    forms: Mapping[str, Form],
    dtypes: Mapping[str, DTypeLike],
    parameters: Mapping[str, Parameter],
    base: WeightSource | None,
    mesh: Mesh,
    mappings: Sequence[WeightMapping],
    restyle: Callable[[Iterable[NamedTensor]], Iterable[NamedTensor]],
    *,
    has_trained: bool,
) -> Tensors:
    """Returns a model's tensors, each of which is computed when its turn comes.

    Frozen weights come from `base` again: on the devices they may be rounded, or not loaded at all.
    Buffers keep the dtype that they have there. `mappings` are the family's, and `restyle` gives
    the base's names and dtypes. Without `has_trained`, the weights that are not frozen hold no
    update either, and are simply cast.
    """
    weights = with_shared_factors(weights)

    def dtype_of(parameter: Parameter) -> np.dtype:
        if base is not None and not parameter.trained:
            return base.dtype(parameter.path)
        return jnp.dtype(dtypes[parameter.path])

    def blank(parameter: Parameter, _: int | None) -> jax.Array:
        return jnp.zeros(parameter.stored_piece_shape, dtype_of(parameter))

    def tensor(parameter: Parameter, layer: int | None) -> jax.Array:
        path = parameter.path
        weight = weights.get(path)
        adapter = None
        if forms[path].trained:
            piece = parameter.piece_of(weight, layer)
        else:
            assert base is not None
            piece = base.piece(path, layer, mesh)
            if isinstance(weight, Adapter):
                adapter = parameter.piece_of(dataclasses.replace(weight, w=ABSENT), layer)
        is_changed = adapter is not None or (forms[path].trained and has_trained)
        seed = seed_of(parameter.name(layer)) if is_changed else None
        bits = forms[path].bits
        return _merged(piece, adapter, seed, bits, dtype_of(parameter), parameter.transposed)

    try:
        shapes = _shapes_of(restyle(_as_stored(blank, parameters, mappings)))
    except jax.errors.TracerArrayConversionError:  # a family of the user's may map with NumPy
        return Tensors.held(restyle(_as_stored(tensor, parameters, mappings)))
    return Tensors(
        shapes, _values_of(restyle(_as_stored(tensor, parameters, mappings)), len(shapes))
    )


def _as_stored(
    compute: Callable[[Parameter, int | None], jax.Array],
    parameters: Mapping[str, Parameter],
    mappings: Sequence[WeightMapping],
) -> Iterator[NamedTensor]:
    """Yields the pieces as a checkpoint has them, layer by layer."""
    pending: Mapping[str, PendingTensor] = {
        parameter.name(layer): partial(compute, parameter, layer)
        for parameter in parameters.values()
        for layer in parameter.layers
    }
    for mapping in reversed(mappings):
        pending = mapping.to_checkpoint(pending)
    for name in sorted(pending, key=lambda name: layer_order(layer_in(name))):
        array = pending[name]()
        if EVERY_EXPERT in name:
            yield [name.replace(EVERY_EXPERT, str(n)) for n in range(len(array))], array
        else:
            yield name, array


def _shapes_of(tensors: Iterable[NamedTensor]) -> list[tuple[TensorNames, jax.ShapeDtypeStruct]]:
    """Goes through tensors that are yet to be computed, and computes none."""
    shapes = []

    def trace() -> None:
        for names, array in tensors:
            shapes.append((names, jax.ShapeDtypeStruct(array.shape, array.dtype)))

    jax.eval_shape(trace)
    return shapes


def _values_of(tensors: Iterable[NamedTensor], count: int) -> Iterator[jax.Array]:
    with progress("Exporting", count, " tensors") as bar:
        for _, array in tensors:
            yield array
            bar.update()


@partial(jax.jit, static_argnums=(3, 4, 5))
def _merged(
    piece: jax.Array,
    adapter: Adapter | None,
    seed: int | None,
    bits: int | None,
    dtype: DTypeLike,
    transposed: bool,
) -> jax.Array:
    """Returns a piece as it is stored. With a `seed`, what training changed is kept on average."""
    if bits:  # the adapter learnt beside the quantised weight
        piece = as_array(Form(jnp.float32, bits).convert(piece), jnp.float32)
    merged = piece if adapter is None else dataclasses.replace(adapter, w=piece).materialize()
    stored = merged.astype(dtype) if seed is None else round_stochastically(merged, dtype, seed)
    if adapter is not None:
        stored = jnp.where(merged == piece, piece.astype(dtype), stored)
    return stored.mT if transposed else stored

"""A trained model as Hugging Face tensors, a piece at a time, with adapters merged in float32."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from easydel_core.lora import ABSENT, Adapter, Weight, as_array, with_shared_factors
from easydel_core.rounding import round_stochastically, seed_of
from easydel_like.console import progress
from easydel_like.hub.loading import Form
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
    *,
    has_trained: bool,
) -> Iterator[tuple[str | list[str], jax.Array]]:
    """Yields each tensor with its name, or with a name for each entry of its first axis.

    Frozen weights come from `base` again: on the devices they may be rounded, or not loaded at all.
    Buffers keep the dtype that they have there. `mappings` are the family's. Without
    `has_trained`, the weights that are not frozen hold no update either, and are simply cast.
    """
    weights = with_shared_factors(weights)

    def tensor(parameter: Parameter, layer: int | None) -> jax.Array:
        path = parameter.path
        weight = weights.get(path)
        dtype = dtypes[path]
        adapter = None
        if forms[path].trained:
            piece = parameter.piece_of(weight, layer)
        else:
            assert base is not None
            piece = base.piece(path, layer, mesh)
            dtype = dtype if parameter.trained else piece.dtype
            if isinstance(weight, Adapter):
                adapter = parameter.piece_of(dataclasses.replace(weight, w=ABSENT), layer)
        is_changed = adapter is not None or (forms[path].trained and has_trained)
        seed = seed_of(parameter.name(layer)) if is_changed else None
        bits = forms[path].bits
        return _merged(piece, adapter, seed, bits, jnp.dtype(dtype), parameter.transposed)

    pending: Mapping[str, PendingTensor] = {
        parameter.name(layer): partial(tensor, parameter, layer)
        for parameter in parameters.values()
        for layer in parameter.layers
    }
    for mapping in reversed(mappings):
        pending = mapping.to_checkpoint(pending)
    with progress("Exporting", len(pending), " tensors") as bar:
        for name, compute in pending.items():
            array = compute()
            if EVERY_EXPERT in name:
                yield [name.replace(EVERY_EXPERT, str(n)) for n in range(len(array))], array
            else:
                yield name, array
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

"""A trained model as Hugging Face tensors, a piece at a time, with adapters merged in float32."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from easydel_core.lora import ABSENT, Adapter, Weight, as_array, with_shared_factors
from easydel_like.console import log, progress
from easydel_like.hub.loading import Form
from easydel_like.hub.weights import WeightSource
from easydel_like.models.declaration import EVERY_EXPERT, Parameter
from easydel_like.models.weight_mapping import PendingTensor, WeightMapping

TOLERABLE_LOSS = 0.05


class _Rounding(NamedTuple):
    """The squared sizes of an adapter's update, and of the error that casting the sum adds."""

    update: jax.Array
    error: jax.Array


def model_tensors(
    weights: Mapping[str, Weight],
    forms: Mapping[str, Form],
    dtypes: Mapping[str, DTypeLike],
    parameters: Mapping[str, Parameter],
    base: WeightSource | None,
    mesh: Mesh,
    mappings: Sequence[WeightMapping],
) -> Iterator[tuple[str | list[str], jax.Array]]:
    """Yields each tensor with its name, or with a name for each entry of its first axis.

    Frozen weights come from `base` again: on the devices they may be rounded, or not loaded at all.
    Buffers keep the dtype that they have there. `mappings` are the family's.
    """
    weights = with_shared_factors(weights)
    roundings: list[_Rounding] = []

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
        bits = forms[path].bits
        merged, rounding = _merged(piece, adapter, bits, jnp.dtype(dtype), parameter.transposed)
        if rounding is not None:
            roundings.append(jax.device_get(rounding))
        return merged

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
    _warn_of_rounding(roundings)


def _warn_of_rounding(roundings: Sequence[_Rounding]) -> None:
    update = sum(float(rounding.update) for rounding in roundings)
    error = sum(float(rounding.error) for rounding in roundings)
    if update and (lost := math.sqrt(error / update)) > TOLERABLE_LOSS:
        log.warning(
            "Rounding the merged weights to 16 bits changed the adapter's update by %.0f%% of its "
            "size. To keep it whole, export with export_dtype: float32 "
            "(`export --merge --dtype float32`), or use the adapter itself.",
            100 * lost,
        )


@partial(jax.jit, static_argnums=(2, 3, 4))
def _merged(
    piece: jax.Array, adapter: Adapter | None, bits: int | None, dtype: DTypeLike, transposed: bool
) -> tuple[jax.Array, _Rounding | None]:
    """Returns a piece as it is stored, and what the cast costs its adapter, if it has one."""
    if bits:  # the adapter learnt beside the quantised weight
        piece = as_array(Form(jnp.float32, bits).convert(piece), jnp.float32)
    rounding = None
    if adapter is not None:
        base = piece.astype(jnp.float32)
        piece = dataclasses.replace(adapter, w=piece).materialize()
        precision = jnp.finfo(dtype)  # XLA may drop a cast down and up again
        rounded = jax.lax.reduce_precision(piece, precision.nexp, precision.nmant)
        rounding = _Rounding(jnp.square(piece - base).sum(), jnp.square(rounded - piece).sum())
    return (piece.mT if transposed else piece).astype(dtype), rounding

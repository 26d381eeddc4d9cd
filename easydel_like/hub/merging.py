"""A trained model as Hugging Face tensors, a piece at a time, with any adapter merged in float32."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from easydel_core.lora import ABSENT, Adapter, as_array
from easydel_like.console import log, progress
from easydel_like.hub.loading import Form
from easydel_like.hub.weights import WeightSource
from easydel_like.models.parameters import Parameter

TOLERABLE_LOSS = 0.05


def layer_of(weight: Any, layer: int | None) -> Any:
    return weight if layer is None else jax.tree.map(lambda stack: stack[layer], weight)


def model_tensors(
    weights: Mapping[str, Any],
    forms: Mapping[str, Form],
    dtypes: Mapping[str, Any],
    parameters: Mapping[str, Parameter],
    base: WeightSource | None,
    mesh: Mesh,
) -> Iterator[tuple[Any, jax.Array]]:
    """Frozen weights come from `base` again: on the devices they may be rounded, or not loaded at all."""
    update_size = lost_size = 0.0
    with progress("Exporting", sum(len(p.layers) for p in parameters.values()), " tensors") as bar:
        for path, parameter in parameters.items():
            form, weight = forms[path], weights.get(path)
            for layer in parameter.layers:
                if form.trained:
                    piece, adapter = layer_of(weight, layer), None
                else:
                    assert base is not None
                    piece = base.piece(path, layer, mesh)
                    adapter = (
                        layer_of(dataclasses.replace(weight, w=ABSENT), layer) if isinstance(weight, Adapter) else None
                    )
                tensor, sizes = _merged(piece, adapter, form.bits, jnp.dtype(dtypes[path]), parameter.transposed)
                if adapter is not None:
                    update_size, lost_size = update_size + float(sizes[0]), lost_size + float(sizes[1])
                yield parameter.names(layer) if parameter.experts else parameter.name(layer), tensor
                bar.update()
    if update_size and (lost := math.sqrt(lost_size / update_size)) > TOLERABLE_LOSS:
        log.warning(
            "Rounding the merged weights to 16 bits changed the adapter's update by %.0f%% of its size. To keep it "
            "whole, export with export_dtype: float32 (`export --merge --dtype float32`), or use the adapter itself.",
            100 * lost,
        )


@partial(jax.jit, static_argnums=(2, 3, 4))
def _merged(
    piece: jax.Array, adapter: Adapter | None, bits: int | None, dtype: Any, transposed: bool
) -> tuple[jax.Array, Any]:
    """The tensor, and the squared sizes of the update and of the error that casting adds."""
    if bits:  # the adapter learnt beside the quantised weight
        piece = as_array(Form(jnp.float32, bits).convert(piece), jnp.float32)
    sizes = None
    if adapter is not None:
        base, piece = piece.astype(jnp.float32), dataclasses.replace(adapter, w=piece).materialize()
        precision = jnp.finfo(dtype)  # XLA may drop a cast down and up again
        rounded = jax.lax.reduce_precision(piece, precision.nexp, precision.nmant)
        sizes = jnp.stack([jnp.square(piece - base).sum(), jnp.square(rounded - piece).sum()])
    return (piece.mT if transposed else piece).astype(dtype), sizes

"""Applies a weight of any leaf type, so that models know nothing of adapters or quantisation."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from easydel_core import cpu_adapters, noise
from easydel_core.by_layer import ByLayer
from easydel_core.int8 import Int8Weight, int8_matmul
from easydel_core.lora import LoraWeight, Weight, as_array
from easydel_core.mesh import (
    Axes,
    constrain,
    device_kind,
    gather,
    layout,
    mesh_axes_in,
    on_tpu,
    per_device,
)
from easydel_core.quantization import QuantizedWeight
from easydel_core.stationary import stationary_matmul
from easydel_core.token_rows import TrainableTokens

LOW_RANK = "low_rank"  # the name of `x @ a` to a recomputation policy

Inputs = Float[Array, "*tokens inputs"]
Outputs = Float[Array, "*tokens outputs"]
Seeds = Int[Array, "*tokens"]
Ids = Int[Array, "batch length"]
Rows = Float[Array, "batch length width"]


def field_axes(field: str, axes: Axes) -> Axes:
    """Returns the logical axes of one field of an adapted or quantised weight that has `axes`."""
    stack = axes[:-2]
    matrix = axes[-2:]
    of_field = {
        "a": (*matrix[:1], None),
        "b": (None, *matrix[1:]),
        "magnitude": (None,),
        "scale": (),
        "keep_zeros": (),
        "dropout": (),
        "rows": (None, None),
    }
    return (*stack, *of_field.get(field, matrix))


def in_use(
    weight: jax.Array | QuantizedWeight | TrainableTokens, axes: Axes, dtype: DTypeLike
) -> jax.Array:
    """Returns the array to compute with. It crosses the network in `dtype`, or still quantised."""
    if isinstance(weight, QuantizedWeight):
        return jax.tree.map(lambda part: gather(part, axes), weight).materialize(dtype)
    return gather(as_array(weight, dtype), axes)


def is_int8(weight: Weight) -> bool:
    """Whether a weight, or the base of an adapted one, is multiplied in 8 bits."""
    return isinstance(weight.w if isinstance(weight, LoraWeight) else weight, Int8Weight)


def at_rest(weight: Weight, axes: Axes, dtype: DTypeLike) -> jax.Array:
    """Returns the array to compute with, still in the shards in which it is stored."""
    return constrain(as_array(weight, dtype), axes, stored=True)


def linear(
    x: Inputs, weight: Weight, axes: Axes = (None, None), seeds: Seeds | None = None
) -> Outputs:
    """Multiplies by a weight of any leaf type. With an adapter, it is `x @ w + scale * x @ a @ b`.

    Args:
        x: The input, whose dtype the matmuls use.
        weight: An array, a `QuantizedWeight` or a `LoraWeight`, [inputs, outputs].
        axes: Its logical axes, which say how it lies on the ambient mesh.
        seeds: An int32 for each token. They turn the adapter's dropout on.

    Returns:
        The product.

    Example:
        >>> linear(jnp.ones((2, 64)), quantize(jnp.ones((64, 8)), bits=8)).shape
        (2, 8)
    """
    return linears(x, [weight], [axes], seeds)[0]


def linears(
    x: Inputs,
    weights: Sequence[Weight],
    axes: Sequence[Axes],
    seeds: Seeds | None = None,
    *,
    stationary: bool = False,
) -> list[Outputs]:
    """Is `linear` for several weights. Their adapters share a matmul unless dropout parts them.

    With `stationary`, the weights are not gathered, and the tokens go to them.
    """
    adapters = {i: weight for i, weight in enumerate(weights) if isinstance(weight, LoraWeight)}
    dropped = {
        i: noise.dropout(x, None if seeds is None else noise.fold(seeds, i), adapter.dropout)
        for i, adapter in adapters.items()
    }
    groups = [[i] for i in adapters if dropped[i] is not x]
    if sharing := [i for i in adapters if dropped[i] is x]:
        groups.insert(0, sharing)
    merged = []
    if not stationary and all(cpu_adapters.gains_from_merging(x, adapters[i]) for i in sharing):
        merged = sharing
        dropped |= dict.fromkeys(merged, jax.lax.stop_gradient(x))

    low_rank: dict[int, jax.Array] = {}
    for group in groups:
        factors = [adapters[i].a for i in group]
        joined = jnp.concatenate(factors, -1).astype(x.dtype)
        joined = constrain(joined, field_axes("a", axes[group[0]]))
        product = checkpoint_name(_thin_matmul(dropped[group[0]], joined), LOW_RANK)
        ends = np.cumsum([factor.shape[-1] for factor in factors])[:-1]
        low_rank.update(zip(group, jnp.split(product, ends, -1), strict=True))

    results = []
    for i, weight in enumerate(weights):
        if i in merged:
            results.append(cpu_adapters.merged_matmul(x, low_rank[i], adapters[i]))
        elif isinstance(weight, LoraWeight):
            results.append(_adapted(x, dropped[i], low_rank[i], weight, axes[i], stationary))
        else:
            results.append(_matmul(x, weight, axes[i], stationary))
    return results


def _matmul(
    x: Inputs, weight: jax.Array | QuantizedWeight | TrainableTokens, axes: Axes, stationary: bool
) -> Outputs:
    if isinstance(weight, ByLayer):
        return weight.applied_to(x)
    if stationary:
        matrix = weight if isinstance(weight, Int8Weight) else at_rest(weight, axes, x.dtype)
        return stationary_matmul(x, matrix, axes).astype(x.dtype)
    if isinstance(weight, Int8Weight):
        return int8_matmul(x, jax.tree.map(lambda part: gather(part, axes), weight))
    return x @ in_use(weight, axes, x.dtype)


def _thin_matmul(x: jax.Array, factor: jax.Array) -> jax.Array:
    return cpu_adapters.thin_matmul(x, factor) if device_kind() == "cpu" else x @ factor


def _adapted(
    x: Inputs,
    dropped: Inputs,
    low_rank: Float[Array, "*tokens rank"],
    weight: LoraWeight,
    axes: Axes,
    stationary: bool,
) -> Outputs:
    base = (at_rest if stationary else in_use)(weight.w, axes, x.dtype)
    if weight.keep_zeros is None:
        b = constrain((weight.scale * weight.b).astype(x.dtype), field_axes("b", axes))
        update = _thin_matmul(low_rank, b)
    else:
        # A masked update has no low-rank form.
        update = dropped @ weight.delta(base).astype(x.dtype)
    plain = _matmul(x, weight.w, axes, stationary)
    if on_tpu() and plain.shape[-1] > x.shape[-1]:
        # The wide matmul then runs alone at full rate, and what follows fuses with the thin one.
        plain = jax.lax.optimization_barrier(plain)
    if weight.magnitude is None:
        return plain + update
    gain = weight.gain(base)
    plain_of_dropped = plain if dropped is x else dropped @ base
    return (plain + (gain - 1) * plain_of_dropped + gain * update).astype(x.dtype)


def lookup(table: Weight, ids: Ids, dtype: DTypeLike, padding_id: int | None = None) -> Rows:
    """Returns rows of an embedding table. As in PyTorch, the padding row gets no gradient."""

    def without_padding_gradient(rows: jax.Array) -> jax.Array:
        if padding_id is None:
            return rows
        return jnp.where((ids == padding_id)[..., None], jax.lax.stop_gradient(rows), rows)

    def rows_of(array: jax.Array) -> jax.Array:
        return without_padding_gradient(_take_rows(array, ids, dtype))

    if isinstance(table, TrainableTokens):
        return without_padding_gradient(table.replace_rows(_take_rows(table.w, ids, dtype), ids))
    if not isinstance(table, LoraWeight):
        return rows_of(table.materialize(dtype) if isinstance(table, QuantizedWeight) else table)
    base = table.w.materialize(dtype) if isinstance(table.w, QuantizedWeight) else table.w
    rows = rows_of(base) + rows_of(table.a) @ (table.scale * table.b).astype(dtype)
    return rows if table.magnitude is None else (rows * table.gain(base)).astype(dtype)


def _take_rows(table: Float[Array, "rows width"], ids: Ids, dtype: DTypeLike) -> Rows:
    """Looks up rows without moving the table.

    Each device looks up its slice of the width for everyone's tokens, and then they swap.
    """
    tokens = layout(ids.shape, ("batch", "length"))
    width = mesh_axes_in(layout(table.shape, (None, "table"))[1])
    swaps = {name: axis for axis in (0, 1) for name in mesh_axes_in(tokens[axis]) if name in width}

    def local(table: jax.Array, ids: jax.Array) -> jax.Array:
        for name, axis in swaps.items():
            ids = jax.lax.all_gather(ids, name, axis=axis, tiled=True)
        rows = table[ids].astype(dtype)
        for name in reversed(width):
            if name in swaps:
                rows = jax.lax.all_to_all(rows, name, swaps[name], 2, tiled=True)
            else:
                rows = jax.lax.all_gather(rows, name, axis=2, tiled=True)
        return rows

    in_specs = (PartitionSpec(None, width or None), tokens)
    rows = per_device(local, in_specs, PartitionSpec(*tokens, None))(table, ids)
    return constrain(rows, ("batch", "length", None))


def as_one_matmul(
    x: Inputs, weight: Weight, seeds: Seeds | None = None
) -> tuple[jax.Array, jax.Array]:
    """Returns an input and a plain matrix whose product is `linear(x, weight)`."""
    if isinstance(weight, TrainableTokens):
        inputs, table = weight.as_head(x)
        return inputs, table.T
    if not isinstance(weight, LoraWeight):
        return x, weight.materialize(x.dtype) if isinstance(weight, QuantizedWeight) else weight
    dropped = noise.dropout(x, seeds, weight.dropout)
    _, base = as_one_matmul(x, weight.w)
    if weight.magnitude is None and weight.keep_zeros is None:
        inputs = dropped @ weight.a.astype(x.dtype)
        update = weight.scale * weight.b
    else:
        inputs = dropped
        update = weight.materialize() - base
    return jnp.concatenate([x, inputs], -1), jnp.concatenate([base, update.astype(x.dtype)])

"""Runs experts on a mesh. Either their weights come to the tokens, or the tokens go to them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Int, PyTree

from easydel_core.experts.exchange import Exchange, Inputs
from easydel_core.experts.routing import TOKENS, Chosen, Shares
from easydel_core.experts.rows import AdaptedMatrices, Compute, ExpertRows, Matrices, gated_experts
from easydel_core.experts.slots import Slots, collect, spread
from easydel_core.lora import LoraWeight, Weight, path_name
from easydel_core.mesh import Axes, gather, layout, mesh_axes_in, per_device
from easydel_core.projection import field_axes, in_use

INWARD: Axes = ("experts", "embed", "mlp")
OUTWARD: Axes = ("experts", "mlp", "embed")
STAYING = "own_experts"  # the experts' logical axis where they are not gathered

Hidden = Float[Array, "batch length width"]


class ExpertWeight(NamedTuple):
    """A weight with the experts' axis first, and its logical axes. `tp` splits the "mlp" axis."""

    weight: Weight
    axes: Axes

    def staying(self) -> "ExpertWeight":
        """Returns the same weight, to be used on the devices that store each expert."""
        return self._replace(axes=(STAYING, *self.axes[1:]))

    def in_use(self, dtype: jnp.dtype) -> Matrices:
        """Gathers one layer's arrays of any leaf type, in `dtype`."""
        weight, axes = self
        base = weight.w if isinstance(weight, LoraWeight) else weight
        # Without the barrier, jax 0.10 copies every layer's experts into the layout that suits one
        # layer's gather.
        w = in_use(lax.optimization_barrier(base), axes, dtype)
        if not isinstance(weight, LoraWeight):
            return w
        a = None if weight.a is None else gather(weight.a.astype(dtype), field_axes("a", axes))
        b = gather((weight.scale[:, None, None] * weight.b).astype(dtype), field_axes("b", axes))
        return AdaptedMatrices(w, a, b)

    def partition(self, matrices: Matrices) -> PyTree:
        """Returns the `PartitionSpec` of each array that `in_use` gave."""

        def of_field(path: jax.tree_util.KeyPath, array: jax.Array) -> PartitionSpec:
            return layout(array.shape, field_axes(path_name(path), self.axes))

        return jax.tree.map_with_path(of_field, matrices)


def run_experts(
    x: Hidden,
    chosen: Chosen,
    shares: Shares,
    weights: Mapping[str, ExpertWeight],
    compute: Compute,
    *,
    pallas: bool = False,
    travelling: Bool[Array, "batch length"] | None = None,
) -> Hidden:
    """Dispatches, computes and combines.

    Args:
      x: The tokens.
      chosen: Each token's experts.
      shares: Their weights.
      weights: What `compute` needs of every expert.
      compute: It gets one device's slice of the "mlp" axis, and the devices' results are added up.
        So a term that does not pass through that axis, such as an output bias, belongs outside it.
      pallas: Whether to use the Pallas kernel.
      travelling: By default every device gathers every expert. If this is given, the experts stay
        put and these tokens go to them. Leave padding out, since it all takes one route.
    """
    if travelling is not None:
        weights = {name: weight.staying() for name, weight in weights.items()}
    arrays = {name: weight.in_use(x.dtype) for name, weight in weights.items()}
    specs = {name: weight.partition(arrays[name]) for name, weight in weights.items()}
    expert_axes = mesh_axes_in(jax.tree.leaves(specs)[0][0])
    mlp_axes = {axis for spec in jax.tree.leaves(specs) for axis in mesh_axes_in(*spec[1:])}
    if expert_axes:
        assert travelling is not None
        chosen = jnp.where(travelling[..., None], chosen, len(jax.tree.leaves(arrays)[0]))

    def local(x: Hidden, chosen: Chosen, shares: Shares, arrays: dict[str, Matrices]) -> Hidden:
        inputs = Inputs(x.reshape(-1, x.shape[-1]), jnp.moveaxis(shares, -1, 0).ravel(), arrays)
        choices = jnp.moveaxis(chosen, -1, 0).ravel()
        experts = len(jax.tree.leaves(arrays)[0])
        if expert_axes:
            mixed = Exchange(expert_axes, experts, compute, pallas)(inputs, choices)
        else:
            mixed = _on_own_tokens(inputs, choices, experts, compute, pallas)
        return lax.psum(mixed.reshape(x.shape), tuple(sorted(mlp_axes)))

    tokens = layout(x.shape, TOKENS)
    mixed = per_device(local, (tokens, tokens, tokens, specs), tokens)(x, chosen, shares, arrays)
    return checkpoint_name(mixed, "down")


def _on_own_tokens(
    inputs: Inputs, choices: Int[Array, " choices"], experts: int, compute: Compute, pallas: bool
) -> Float[Array, "tokens width"]:
    """Runs a device's tokens through their experts, all of which it holds."""
    slots = Slots.sorted_by(choices)
    token_slots = slots.of_tokens(len(inputs.x))
    rows = ExpertRows(
        inputs=spread(inputs.x, token_slots),
        shares=spread(inputs.shares, slots),
        experts=choices[slots.source],
        count=experts,
        pallas=pallas,
    )
    return collect(compute(rows, inputs.weights), token_slots)


def mix_experts(
    x: Hidden,
    chosen: Chosen,
    shares: Shares,
    matrices: tuple[jax.Array, jax.Array, jax.Array],
    activation: Callable[[jax.Array], jax.Array],
    *,
    pallas: bool = False,
) -> Hidden:
    """Is `run_experts` for gated MLPs. `matrices` are gate, up and down, [experts, in, out]."""
    gate, up, down = matrices
    weights = {
        "gate": ExpertWeight(gate, INWARD),
        "up": ExpertWeight(up, INWARD),
        "down": ExpertWeight(down, OUTWARD),
    }
    compute = partial(gated_experts, activation=activation)
    return run_experts(x, chosen, shares, weights, compute, pallas=pallas)

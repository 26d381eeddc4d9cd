"""A dropless mixture of experts that does only the routed work.

It has four steps. *Route* chooses each token's experts. *Dispatch* makes a row for each choice, and
sorts the rows by expert. *Compute* applies each expert to its rows. *Combine* adds up each token's
rows with the router's weights.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from easydel_core.kernels import grouped_matmul
from easydel_core.lora import LoraWeight, Weight, path_name
from easydel_core.loss import ratio
from easydel_core.mesh import Axes, gather, layout, mesh_axes_in, per_device
from easydel_core.precision import precision_for
from easydel_core.projection import LOW_RANK, field_axes, in_use

INWARD: Axes = ("experts", "embed", "mlp")
OUTWARD: Axes = ("experts", "mlp", "embed")
TOKENS: Axes = ("batch", "length", None)

Hidden = Float[Array, "batch length width"]
Scores = Float[Array, "batch length experts"]
Chosen = Int[Array, "batch length per_token"]
Shares = Float[Array, "batch length per_token"]


class RouterLoad(NamedTuple):
    """How busy each expert is, summed over the real tokens."""

    assignments: Float[Array, "*layers experts"]
    probability: Float[Array, "*layers experts"]

    @classmethod
    def joined(cls, loads: Sequence["RouterLoad"]) -> "RouterLoad":
        """Returns the loads of several layers, or of several runs of them, as [layers, experts]."""

        def join(*fields: jax.Array) -> jax.Array:
            return jnp.concatenate([field.reshape(-1, field.shape[-1]) for field in fields])

        return jax.tree.map(join, *loads)

    def balance_loss(self) -> Float[Array, ""]:
        """The Switch Transformer's auxiliary loss, with all layers pooled as transformers does."""
        assignments, probability = (field.reshape(-1, field.shape[-1]).sum(0) for field in self)
        tokens = lax.stop_gradient(probability.sum())
        return len(probability) * ratio((assignments * probability).sum(), tokens**2)


class Routing(NamedTuple):
    """Each token's experts, their weights, and the load that results."""

    chosen: Chosen
    shares: Shares
    load: RouterLoad


def route(
    logits: Scores, real: Bool[Array, "batch length"], per_token: int, normalize: bool
) -> Routing:
    """Sends each token to the experts with the highest softmax. Only `real` tokens add load."""
    probabilities = jax.nn.softmax(logits.astype(jnp.float32))
    return weigh(top_experts(probabilities, per_token), probabilities, real, normalize)


def top_experts(scores: Scores, count: int) -> Chosen:
    """Returns the indices of each token's highest scores."""
    tokens = layout(scores.shape, TOKENS)
    top = per_device(lambda local: lax.top_k(local, count)[1], (tokens,), tokens)
    return top(lax.stop_gradient(scores))


def within_best_groups(scores: Scores, groups: int, count: int) -> Scores:
    """Keeps the scores in each token's `count` best groups of experts, and makes the rest -inf.

    A group is a run of neighbouring experts, and ranks by the sum of its two highest scores.
    """
    grouped = scores.reshape(*scores.shape[:-1], groups, -1)
    is_best = jax.nn.one_hot(grouped.argmax(-1), grouped.shape[-1], dtype=bool)
    best_two = grouped.max(-1) + jnp.where(is_best, -jnp.inf, grouped).max(-1)
    is_kept = jax.nn.one_hot(top_experts(best_two, count), groups, dtype=bool).any(-2)
    return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)


def weigh(
    chosen: Chosen, scores: Scores, real: Bool[Array, "batch length"], normalize: bool
) -> Routing:
    """Gives the chosen experts their scores as weights, which `normalize` makes sum to 1."""
    picks = jax.nn.one_hot(chosen, scores.shape[-1])
    shares = (picks * scores[..., None, :]).sum(-1)
    if normalize:
        shares /= shares.sum(-1, keepdims=True)
    load = RouterLoad(
        assignments=(picks.sum(-2) * real[..., None]).sum((0, 1)),
        probability=(scores * real[..., None]).sum((0, 1)),
    )
    return Routing(chosen, shares, load)


class AdaptedMatrices(NamedTuple):
    """Each expert's matrix and its adapter, ready for use. They stand for `w + a @ b`."""

    w: Float[Array, "experts inputs outputs"]
    a: Float[Array, "experts inputs rank"] | None  # None in a later part of a fused matrix
    b: Float[Array, "experts rank outputs"]


Matrices = Float[Array, "experts inputs outputs"] | AdaptedMatrices


class ExpertRows(NamedTuple):
    """One device's tokens, with a row for each choice of an expert, sorted by expert."""

    inputs: Float[Array, "rows width"]
    experts: Int[Array, " rows"]  # each row's expert
    sizes: Int[Array, " experts"]  # how many rows each expert has
    order: Int[Array, " rows"]
    inverse: Int[Array, " rows"]
    pallas: bool

    def matmul(
        self, x: Float[Array, "rows inputs"], matrices: Matrices
    ) -> Float[Array, "rows outputs"]:
        """Multiplies each row of `x` by its own expert's matrix. No update is ever formed."""
        return self.fused_matmul(x, [matrices])[0]

    def fused_matmul(
        self, x: Float[Array, "rows inputs"], parts: Sequence[Matrices]
    ) -> list[Float[Array, "rows outputs"]]:
        """Is `matmul` for each part of a fused matrix. Its adapter's `a` lies in the first."""
        matmul = grouped_matmul.pallas if self.pallas else grouped_matmul.plain
        products = []
        for part in parts:
            if not isinstance(part, AdaptedMatrices):
                products.append(matmul(x, part, self.sizes))
                continue
            if part.a is not None:
                low_rank = checkpoint_name(matmul(x, part.a, self.sizes), LOW_RANK)
            products.append(matmul(x, part.w, self.sizes) + matmul(low_rank, part.b, self.sizes))
        return products

    def pick(self, vectors: Matrices) -> Float[Array, "rows size"]:
        """Returns each row's own expert's vector. As a matmul, its gradient needs no scatter."""
        assert not isinstance(vectors, AdaptedMatrices)
        with precision_for(vectors.dtype):
            return jax.nn.one_hot(self.experts, len(vectors), dtype=vectors.dtype) @ vectors


class ExpertWeight(NamedTuple):
    """An array with the experts' axis first, and its logical axes. `tp` splits the "mlp" axis."""

    array: Matrices
    axes: Axes

    @classmethod
    def of(cls, weight: Weight, axes: Axes, dtype: DTypeLike) -> "ExpertWeight":
        """Gathers one layer's matrices of any leaf type, in `dtype`."""
        base = weight.w if isinstance(weight, LoraWeight) else weight
        # Without the barrier, jax 0.10 copies every layer's experts into the layout that suits one
        # layer's gather.
        w = in_use(lax.optimization_barrier(base), axes, dtype)
        if not isinstance(weight, LoraWeight):
            return cls(w, axes)
        a = None if weight.a is None else gather(weight.a.astype(dtype), field_axes("a", axes))
        b = gather((weight.scale[:, None, None] * weight.b).astype(dtype), field_axes("b", axes))
        return cls(AdaptedMatrices(w, a, b), axes)

    def partition(self) -> PyTree:
        """Returns the `PartitionSpec` of each of its arrays."""

        def of_field(path: jax.tree_util.KeyPath, array: jax.Array) -> PartitionSpec:
            return layout(array.shape, field_axes(path_name(path), self.axes))

        return jax.tree.map_with_path(of_field, self.array)


Compute = Callable[[ExpertRows, Mapping[str, Matrices]], Float[Array, "rows width"]]


def dispatch(x: Hidden, chosen: Chosen, experts: int, pallas: bool) -> ExpertRows:
    """Copies each token once for each of its experts, and sorts the copies by expert."""
    choices = jnp.moveaxis(chosen, -1, 0).ravel()
    order = jnp.argsort(choices)
    inverse = jnp.argsort(order)
    sizes = (choices[:, None] == jnp.arange(experts)).sum(0, dtype=jnp.int32)
    copies = jnp.tile(x.reshape(-1, x.shape[-1]), (chosen.shape[-1], 1))
    inputs = _permute(copies, order, inverse)
    return ExpertRows(inputs, choices[order], sizes, order, inverse, pallas)


def gated_experts(
    rows: ExpertRows, weights: Mapping[str, Matrices], activation: Callable[[jax.Array], jax.Array]
) -> Float[Array, "rows width"]:
    """Computes a gated MLP for each row, from the matrices `gate`, `up` and `down`."""
    gate, up = rows.fused_matmul(rows.inputs, [weights["gate"], weights["up"]])
    hidden = activation(checkpoint_name(gate, "gate")) * checkpoint_name(up, "up")
    return checkpoint_name(rows.matmul(hidden, weights["down"]), "down")


def plain_experts(
    rows: ExpertRows, weights: Mapping[str, Matrices], activation: Callable[[jax.Array], jax.Array]
) -> Float[Array, "rows width"]:
    """Computes an MLP without a gate for each row, from the matrices `up` and `down`."""
    hidden = activation(checkpoint_name(rows.matmul(rows.inputs, weights["up"]), "up"))
    return checkpoint_name(rows.matmul(hidden, weights["down"]), "down")


def combine(results: Float[Array, "rows width"], rows: ExpertRows, shares: Shares) -> Hidden:
    """Undoes `dispatch`, and adds up each token's results with their weights."""
    shares = jnp.moveaxis(shares, -1, 0)
    results = _permute(results, rows.inverse, rows.order).reshape(*shares.shape, -1)
    return (results * shares[..., None]).sum(0).astype(rows.inputs.dtype)


def run_experts(
    x: Hidden,
    chosen: Chosen,
    shares: Shares,
    weights: Mapping[str, ExpertWeight],
    compute: Compute,
    *,
    pallas: bool = False,
) -> Hidden:
    """Dispatches, computes and combines. Tokens stay on their devices, which see every expert.

    `compute` gets one device's slice of the "mlp" axis, and the devices' results are added up. So a
    term that does not pass through that axis, such as an output bias, belongs outside it.
    """
    tokens = layout(x.shape, TOKENS)
    arrays = {name: weight.array for name, weight in weights.items()}
    specs = {name: weight.partition() for name, weight in weights.items()}
    split_over = {axis for spec in jax.tree.leaves(specs) for axis in mesh_axes_in(*spec)}
    experts = len(jax.tree.leaves(arrays)[0])

    def local(x: Hidden, chosen: Chosen, shares: Shares, arrays: dict[str, Matrices]) -> Hidden:
        rows = dispatch(x, chosen, experts, pallas)
        mixed = combine(compute(rows, arrays), rows, shares)
        return lax.psum(mixed, tuple(sorted(split_over)))

    return per_device(local, (tokens, tokens, tokens, specs), tokens)(x, chosen, shares, arrays)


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


@jax.custom_vjp
def _permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Is `x[order]`, with a gather as its gradient. A TPU is slow at autodiff's scatter."""
    return x[order]


_permute.defvjp(
    lambda x, order, inverse: (x[order], inverse),
    lambda inverse, d_y: (d_y[inverse], None, None),
)

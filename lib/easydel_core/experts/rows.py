"""Applies experts to rows that are sorted by expert, on one device."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from easydel_core.kernels import grouped_matmul
from easydel_core.precision import precision_for
from easydel_core.projection import LOW_RANK


class AdaptedMatrices(NamedTuple):
    """Each expert's matrix and its adapter, ready for use. They stand for `w + a @ b`."""

    w: Float[Array, "experts inputs outputs"]
    a: Float[Array, "experts inputs rank"] | None  # None in a later part of a fused matrix
    b: Float[Array, "experts rank outputs"]


Matrices = Float[Array, "experts inputs outputs"] | AdaptedMatrices


class ExpertRows(NamedTuple):
    """A row for each choice of an expert, sorted by expert.

    Empty rows may follow. Their expert is one past the last, and their results mean nothing.
    """

    inputs: Float[Array, "rows width"]
    shares: Float[Array, " rows"]  # the router's weights
    experts: Int[Array, " rows"]  # each row's expert
    count: int  # type: ignore[assignment]  # of the experts
    pallas: bool

    @property
    def sizes(self) -> Int[Array, " experts"]:
        """How many rows each expert has."""
        return (self.experts[:, None] == jnp.arange(self.count)).sum(0, dtype=jnp.int32)

    def output(
        self, hidden: Float[Array, "rows inputs"], matrices: Matrices
    ) -> Float[Array, "rows width"]:
        """Is the last `matmul`, times the router's weights.

        They scale its input, so that their gradient does not need its result.
        """
        return self.matmul((hidden * self.shares[:, None]).astype(hidden.dtype), matrices)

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
            picked = jax.nn.one_hot(self.experts, self.count, dtype=vectors.dtype) @ vectors
        # This keeps an empty row's gradient, which may be NaN, out of the vectors'.
        return jnp.where(self.experts[:, None] < self.count, picked, 0)


Compute = Callable[[ExpertRows, Mapping[str, Matrices]], Float[Array, "rows width"]]


def gated_experts(
    rows: ExpertRows, weights: Mapping[str, Matrices], activation: Callable[[jax.Array], jax.Array]
) -> Float[Array, "rows width"]:
    """Computes a gated MLP for each row, from the matrices `gate`, `up` and `down`."""
    gate, up = rows.fused_matmul(rows.inputs, [weights["gate"], weights["up"]])
    hidden = activation(checkpoint_name(gate, "gate")) * checkpoint_name(up, "up")
    return rows.output(hidden, weights["down"])


def plain_experts(
    rows: ExpertRows, weights: Mapping[str, Matrices], activation: Callable[[jax.Array], jax.Array]
) -> Float[Array, "rows width"]:
    """Computes an MLP without a gate for each row, from the matrices `up` and `down`."""
    hidden = activation(checkpoint_name(rows.matmul(rows.inputs, weights["up"]), "up"))
    return rows.output(hidden, weights["down"])

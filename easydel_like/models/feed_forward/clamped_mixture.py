"""gpt-oss's experts, which have biases and a clamped gate."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from easydel_core.experts import ExpertRows, ExpertWeight, Matrices, Routing
from easydel_like.models.declaration import Role
from easydel_like.models.feed_forward.mixture import MixtureOfExperts
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.weight_mapping import PendingTensor, Tensor, WeightMapping

BIASES = ("experts.gate_up_proj_bias", "experts.down_proj_bias")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClampedMixture(MixtureOfExperts):
    """Experts that compute `down((up + 1) * gate * sigmoid(sharpness * gate))`, with biases.

    Args:
        limit: `gate` is clamped to it from above, and `up` to it from both sides.
        sharpness: The factor inside the sigmoid.
    """

    limit: float
    sharpness: float

    def mix(self, scope: Scope, x: Hidden, routing: Routing) -> Hidden:
        # Added here and not in `compute`, where each device of `tp` would add it again.
        biases = self._biases(scope, "down_proj_bias", x.shape[-1]).astype(x.dtype)
        picks = jax.nn.one_hot(routing.chosen, self.experts.count)
        share_of_each = (picks * routing.shares[..., None]).sum(-2)
        return super().mix(scope, x, routing) + share_of_each.astype(x.dtype) @ biases

    def expert_weights(self, scope: Scope, x: Hidden) -> dict[str, ExpertWeight]:
        biases = self._biases(scope, "gate_up_proj_bias", 2 * self.size)
        return super().expert_weights(scope, x) | {
            "gate_bias": ExpertWeight(biases[:, 0::2], ("experts", "mlp")),
            "up_bias": ExpertWeight(biases[:, 1::2], ("experts", "mlp")),
        }

    def _biases(self, scope: Scope, name: str, size: int) -> Float[Array, "experts size"]:
        """Declares the experts' biases as one vector, since an optimiser would decay a matrix."""
        module = scope.child("experts")
        shape = (self.experts.count * size,)
        biases = module.weight(name, shape, role=Role.BIAS, init=jax.nn.initializers.zeros)
        return biases.reshape(self.experts.count, size)

    def compute(
        self, rows: ExpertRows, weights: Mapping[str, Matrices]
    ) -> Float[Array, "rows width"]:
        gate, up = rows.fused_matmul(rows.inputs, [weights["gate"], weights["up"]])
        gate += rows.pick(weights["gate_bias"])
        up += rows.pick(weights["up_bias"])
        gate = _clamp(checkpoint_name(gate, "gate"), -jnp.inf, self.limit)
        up = _clamp(checkpoint_name(up, "up"), -self.limit, self.limit)
        hidden = (up + 1) * gate * jax.nn.sigmoid(self.sharpness * gate)
        return rows.output(hidden, weights["down"])


def _clamp(x: jax.Array, low: float, high: float) -> jax.Array:
    """Is `jnp.clip`, but a value on a bound keeps its whole gradient, as in PyTorch."""
    return jnp.where(x > high, high, jnp.where(x < low, low, x))


@dataclasses.dataclass(frozen=True)
class FlatBiases(WeightMapping):
    """Converts between a checkpoint's biases, [experts, size], and `ClampedMixture`'s vectors."""

    experts: int

    def from_checkpoint(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: _Flat(x) if name.endswith(BIASES) else x for name, x in tensors.items()}

    def to_checkpoint(self, tensors: Mapping[str, PendingTensor]) -> dict[str, PendingTensor]:
        def by_expert(compute: PendingTensor) -> PendingTensor:
            return lambda: compute().reshape(self.experts, -1)

        return {name: by_expert(x) if name.endswith(BIASES) else x for name, x in tensors.items()}


@dataclasses.dataclass(frozen=True)
class _Flat:
    """A small tensor, seen as a vector."""

    stored: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (math.prod(self.stored.shape),)

    @property
    def dtype(self) -> np.dtype:
        return self.stored.dtype

    def read(self, index: tuple[slice, ...] = ()) -> np.ndarray:
        return self.stored.read().ravel()[index]

"""gpt-oss's experts, which have biases and a clamped gate."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from easydel_core.experts import ExpertRows, ExpertWeight, Routing
from easydel_core.mesh import Axes, gather
from easydel_like.models.declaration import Role
from easydel_like.models.feed_forward.mixture import MixtureOfExperts, experts_module
from easydel_like.models.scope import Hidden, Scope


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
        bias = self._biases(experts_module(scope), "down_proj", x.shape[-1], "embed", x)
        picks = jax.nn.one_hot(routing.chosen, self.experts.count)
        share_of_each = (picks * routing.shares[..., None]).sum(-2)
        return super().mix(scope, x, routing) + share_of_each.astype(x.dtype) @ bias.array

    def expert_weights(self, scope: Scope, x: Hidden) -> dict[str, ExpertWeight]:
        return super().expert_weights(scope, x) | {
            "gate_bias": self._biases(scope, "gate_proj", self.size, "mlp", x),
            "up_bias": self._biases(scope, "up_proj", self.size, "mlp", x),
        }

    def _biases(self, scope: Scope, name: str, size: int, axis: str, x: Hidden) -> ExpertWeight:
        """Declares one bias for each expert, and gathers them in the dtype of `x`."""
        axes: Axes = ("experts", axis)
        biases = scope.child(name).weight(
            "bias",
            (self.experts.count, size),
            role=Role.BIAS,
            axes=axes,
            init=jax.nn.initializers.zeros,
        )
        return ExpertWeight(gather(biases.astype(x.dtype), axes), axes)

    def compute(
        self, rows: ExpertRows, weights: Mapping[str, jax.Array]
    ) -> Float[Array, "rows width"]:
        gate = rows.matmul(rows.inputs, weights["gate"]) + rows.pick(weights["gate_bias"])
        up = rows.matmul(rows.inputs, weights["up"]) + rows.pick(weights["up_bias"])
        gate = _clamp(checkpoint_name(gate, "gate"), -jnp.inf, self.limit)
        up = _clamp(checkpoint_name(up, "up"), -self.limit, self.limit)
        hidden = (up + 1) * gate * jax.nn.sigmoid(self.sharpness * gate)
        return checkpoint_name(rows.matmul(hidden, weights["down"]), "down")


def _clamp(x: jax.Array, low: float, high: float) -> jax.Array:
    """Is `jnp.clip`, but a value on a bound keeps its whole gradient, as in PyTorch."""
    return jnp.where(x > high, high, jnp.where(x < low, low, x))

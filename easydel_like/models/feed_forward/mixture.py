"""A mixture of experts."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from easydel_core import noise
from easydel_core.experts import (
    INWARD,
    OUTWARD,
    ExpertRows,
    ExpertWeight,
    RouterLoad,
    Routing,
    gated_experts,
    route,
    run_experts,
)
from easydel_core.mesh import Axes
from easydel_core.projection import in_use
from easydel_like.models.activations import activation_named
from easydel_like.models.declaration import Role
from easydel_like.models.execution import Execution, pallas_in_words
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.kept import KeptValue
from easydel_like.models.scope import Hidden, Scope


@dataclasses.dataclass(frozen=True)
class Experts:
    """How tokens are routed to experts.

    Args:
        count: The number of experts in a layer.
        per_token: How many of them a token goes to.
        normalize: Whether the chosen experts' weights are rescaled to sum to 1.
        aux_loss: The weight of the balance loss.
        jitter: While training, inputs are scaled by a random factor this far from 1 at most.

    Example:
        >>> Experts(count=8, per_token=2, normalize=True).aux_loss
        0.0
    """

    count: int
    per_token: int
    normalize: bool
    aux_loss: float = 0.0
    jitter: float = 0.0


@dataclasses.dataclass(frozen=True)
class MixtureOfExperts(FeedForward):
    """Gated MLPs of which a softmax router chooses a few for each token. No token is dropped.

    A variant inherits from it, and replaces `route`, or `expert_weights` and `compute`.

    Args:
        size: The inner width of one expert.
        experts: How many there are, and how they are chosen.
        activation: The activation's name, as in a config's `hidden_act`.

    Example:
        >>> MixtureOfExperts(768, Experts(count=128, per_token=8, normalize=True)).aux_loss
        0.0
    """

    size: int
    experts: Experts
    _: dataclasses.KW_ONLY
    activation: str = "silu"

    def __post_init__(self) -> None:
        activation_named(self.activation)

    def __call__(self, scope: Scope, x: Hidden) -> tuple[Hidden, RouterLoad]:
        x = self._jittered(scope, x)
        routing = self.route(scope, x)
        return self.mix(scope, x, routing), routing.load

    def route(self, scope: Scope, x: Hidden) -> Routing:
        """Returns each token's experts and their weights."""
        logits = scope.linear("gate", x, self.experts.count, role=Role.ROUTER)
        is_real = scope.tokens.example_length > 0
        return route(logits, is_real, self.experts.per_token, self.experts.normalize)

    def mix(self, scope: Scope, x: Hidden, routing: Routing) -> Hidden:
        """Returns the weighted sum of the results of each token's experts."""
        experts = scope.child("experts", stored_as="experts.{expert}")
        weights = self.expert_weights(experts, x)
        pallas = scope.execution.pallas
        return run_experts(x, routing.chosen, routing.shares, weights, self.compute, pallas=pallas)

    def expert_weights(self, scope: Scope, x: Hidden) -> dict[str, ExpertWeight]:
        """Declares the weights that `compute` gets, in the scope of the `experts` module."""
        return {
            "gate": self.matrices(scope, "gate_proj", INWARD, x),
            "up": self.matrices(scope, "up_proj", INWARD, x),
            "down": self.matrices(scope, "down_proj", OUTWARD, x),
        }

    def matrices(self, scope: Scope, name: str, axes: Axes, x: Hidden) -> ExpertWeight:
        """Declares one matrix for each expert, and gathers them in the dtype of `x`."""
        sizes = {"experts": self.experts.count, "embed": x.shape[-1], "mlp": self.size}
        weight = scope.kernel(
            name,
            tuple(sizes[str(axis)] for axis in axes),
            axes,
            role=Role.EXPERT,
            active_share=self.experts.per_token / self.experts.count,
        )
        # Without the barrier, jax 0.10 copies every layer's experts into the layout that suits one
        # layer's gather.
        weight = jax.lax.optimization_barrier(weight)
        return ExpertWeight(in_use(weight, axes, x.dtype), axes)

    def compute(
        self, rows: ExpertRows, weights: Mapping[str, jax.Array]
    ) -> Float[Array, "rows width"]:
        """Applies each row's expert to it, on one device. See `run_experts`."""
        return gated_experts(rows, weights, activation_named(self.activation))

    def _jittered(self, scope: Scope, x: Hidden) -> Hidden:
        seeds = scope.seeds("jitter")
        if not self.experts.jitter or seeds is None:
            return x
        jitter = 2 * noise.uniform(seeds[..., None], jnp.arange(x.shape[-1])) - 1
        return (x * (1 + self.experts.jitter * jitter)).astype(x.dtype)

    @property
    def aux_loss(self) -> float:
        return self.experts.aux_loss

    def kept_values(self, width: int) -> dict[str, KeptValue]:
        inner = self.experts.per_token * self.size
        flops = 2 * width * inner
        return {
            "gate": KeptValue(inner, flops),
            "up": KeptValue(inner, flops),
            "down": KeptValue(self.experts.per_token * width, flops, is_split=False),
        }

    def kernel(self, execution: Execution) -> str:
        return f"experts (gmm, {pallas_in_words()})" if execution.pallas else "experts (XLA)"

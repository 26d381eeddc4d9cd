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
    Matrices,
    RouterLoad,
    Routing,
    gated_experts,
    plain_experts,
    run_experts,
)
from easydel_core.mesh import Axes
from easydel_like.models.activations import activation_named
from easydel_like.models.declaration import Role
from easydel_like.models.execution import Execution, pallas_in_words
from easydel_like.models.feed_forward.mlp import Mlp
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.feed_forward.routers import Experts, Router, SoftmaxRouter
from easydel_like.models.kept import KeptValue
from easydel_like.models.scope import Hidden, Scope


@dataclasses.dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token passes through, beside its routed experts.

    Args:
        mlp: The MLP.
        name: Its module's name.
        gate: The name of a linear module with one output, whose sigmoid scales the result.
    """

    mlp: Mlp
    name: str = "shared_experts"
    gate: str | None = None

    def __call__(self, scope: Scope, x: Hidden) -> Hidden:
        y, _ = self.mlp(scope.child(self.name), x)
        if self.gate is None:
            return y
        return y * jax.nn.sigmoid(scope.linear(self.gate, x, 1))


@dataclasses.dataclass(frozen=True)
class Latent:
    """A narrower width in which the routed experts work, between two linear modules."""

    size: int
    bias: bool = False


@dataclasses.dataclass(frozen=True)
class MixtureOfExperts(FeedForward):
    """MLPs of which a router chooses a few for each token. No token is dropped.

    A variant inherits from it, and replaces `expert_weights` and `compute`. A layer whose router
    reads another input than its experts calls `route` and `mix` itself.

    Args:
        size: The inner width of one expert.
        experts: How many there are, and how they are chosen.
        activation: The activation's name, as in a config's `hidden_act`.
        gated: Whether an expert has a `gate_proj` beside its `up_proj`.
        router: What chooses the experts, and weighs them.
        shared: An MLP for every token, whose result is added.
        latent: The width of the routed experts' inputs and results, if it is not the model's.

    Example:
        >>> MixtureOfExperts(768, Experts(count=128, per_token=8, normalize=True)).aux_loss
        0.0
    """

    size: int
    experts: Experts
    _: dataclasses.KW_ONLY
    activation: str = "silu"
    gated: bool = True
    router: Router = dataclasses.field(default_factory=SoftmaxRouter)
    shared: SharedExpert | None = None
    latent: Latent | None = None

    def __post_init__(self) -> None:
        activation_named(self.activation)
        self.router.check(self.experts)

    def __call__(self, scope: Scope, x: Hidden) -> tuple[Hidden, RouterLoad]:
        x = self._jittered(scope, x)
        routing = self.route(scope, x)
        if self.latent is None:
            y = self.mix(scope, x, routing)
        else:
            bias = self.latent.bias
            narrow = scope.linear("fc1_latent_proj", x, self.latent.size, bias=bias)
            mixed = self.mix(scope, narrow, routing)
            y = scope.linear("fc2_latent_proj", mixed, x.shape[-1], axes=(None, "embed"), bias=bias)
        if self.shared is not None:
            y += self.shared(scope, x)
        return y, routing.load

    def route(self, scope: Scope, x: Hidden) -> Routing:
        """Returns each token's experts and their weights."""
        return self.router(scope, x, self.experts)

    def mix(self, scope: Scope, x: Hidden, routing: Routing) -> Hidden:
        """Returns the weighted sum of the results of each token's experts."""
        is_real = scope.tokens.example_length > 0
        experts_stay = scope.execution.expert_parallel or scope.is_decoding
        return run_experts(
            x,
            routing.chosen,
            routing.shares,
            self.expert_weights(scope, x),
            self.compute,
            pallas=scope.execution.pallas,
            travelling=is_real if experts_stay else None,
        )

    def expert_weights(self, scope: Scope, x: Hidden) -> dict[str, ExpertWeight]:
        """Declares the weights that `compute` gets."""
        gate = {"gate": self.matrices(scope, "gate_proj", INWARD, x)} if self.gated else {}
        return gate | {
            "up": self.matrices(scope, "up_proj", INWARD, x),
            "down": self.matrices(scope, "down_proj", OUTWARD, x),
        }

    def matrices(self, scope: Scope, name: str, axes: Axes, x: Hidden) -> ExpertWeight:
        """Declares one matrix for each expert."""
        sizes = {"experts": self.experts.count, "embed": x.shape[-1], "mlp": self.size}
        weight = scope.child("experts", stored_as="experts.{expert}").kernel(
            name,
            tuple(sizes[str(axis)] for axis in axes),
            axes,
            role=Role.EXPERT,
            active_share=self.experts.per_token / self.experts.count,
        )
        return ExpertWeight(weight, axes)

    def compute(
        self, rows: ExpertRows, weights: Mapping[str, Matrices]
    ) -> Float[Array, "rows width"]:
        """Applies each row's expert to it, on one device. It ends in `rows.output`."""
        mlp = gated_experts if self.gated else plain_experts
        return mlp(rows, weights, activation_named(self.activation))

    def _jittered(self, scope: Scope, x: Hidden) -> Hidden:
        seeds = scope.seeds("jitter")
        if not self.experts.jitter or seeds is None:
            return x
        jitter = 2 * noise.uniform(seeds[..., None], jnp.arange(x.shape[-1])) - 1
        return (x * (1 + self.experts.jitter * jitter)).astype(x.dtype)

    @property
    def aux_loss(self) -> float | None:
        return self.experts.aux_loss if self.router.has_balance_loss else None

    def kept_values(self, width: int) -> dict[str, KeptValue]:
        routed_width = self.latent.size if self.latent else width
        inner = self.experts.per_token * self.size
        flops = 2 * routed_width * inner
        kept = {"gate": KeptValue(inner, flops)} if self.gated else {}
        kept["up"] = KeptValue(inner, flops)
        kept["down"] = KeptValue(routed_width, flops, is_split=False, is_result=not self.latent)
        if self.shared is None:
            return kept
        for name, shared in self.shared.mlp.kept_values(width).items():
            routed = kept.get(name, KeptValue(0, 0))
            kept[name] = routed._replace(
                width=routed.width + shared.width, flops=routed.flops + shared.flops
            )
        return kept

    def kernel(self, execution: Execution) -> str:
        how = f"gmm, {pallas_in_words()}" if execution.pallas else "XLA"
        return (
            f"experts ({how}, expert parallel)" if execution.expert_parallel else f"experts ({how})"
        )

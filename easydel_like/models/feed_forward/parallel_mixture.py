"""Gemma 4's experts, which run beside a dense MLP."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from easydel_core.experts import RouterLoad, Routing, route
from easydel_like.models.declaration import Role
from easydel_like.models.feed_forward.mixture import MixtureOfExperts
from easydel_like.models.feed_forward.routers import Experts, Router
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope


@dataclasses.dataclass(frozen=True)
class ScaledRouter(Router):
    """A softmax router with a norm and a trained scale on its input, and a scale for each expert.

    Args:
        eps: The epsilon of that norm.
    """

    eps: float = 1e-6

    def __call__(self, scope: Scope, x: Hidden, experts: Experts) -> Routing:
        module = scope.child("router")
        ones = jax.nn.initializers.ones
        width = x.shape[-1]
        scale = module.weight("scale", (width,), init=ones).astype(jnp.float32) * width**-0.5
        normed = Norm("bare_rms", self.eps)(module, "norm", x)
        scaled = (normed * scale).astype(x.dtype)
        logits = module.linear("proj", scaled, experts.count, role=Role.ROUTER)
        is_real = scope.tokens.example_length > 0
        routing = route(logits, is_real, experts.per_token, experts.normalize)
        by_expert = module.weight("per_expert_scale", (experts.count,), init=ones)
        chosen = (jax.nn.one_hot(routing.chosen, experts.count) * by_expert).sum(-1)
        return routing._replace(shares=routing.shares * chosen)


@dataclasses.dataclass(frozen=True)
class ParallelMixture(MixtureOfExperts):
    """Routed experts and the `shared` MLP as two branches, each between norms of its own.

    The router reads the residual stream itself, so the block must have no norm before this.

    Args:
        norm: The kind of those four norms.
    """

    name: ClassVar[str] = ""

    norm: Norm = dataclasses.field(kw_only=True)

    def __call__(self, scope: Scope, x: Hidden) -> tuple[Hidden, RouterLoad]:
        assert self.shared is not None
        dense = self.shared(scope, self.norm(scope, "pre_feedforward_layernorm", x))
        dense = self.norm(scope, "post_feedforward_layernorm_1", dense)
        routing = self.route(scope, x)
        routed = self.mix(scope, self.norm(scope, "pre_feedforward_layernorm_2", x), routing)
        routed = self.norm(scope, "post_feedforward_layernorm_2", routed)
        return dense + routed, routing.load

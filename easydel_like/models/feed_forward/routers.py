"""The routers, which choose each token's experts and weigh them."""

import dataclasses
from abc import abstractmethod
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp

from easydel_core.errors import UserError
from easydel_core.experts import Routing, route, top_experts, weigh, within_best_groups
from easydel_core.experts.routing import Scores
from easydel_core.precision import precision_for
from easydel_like.models.declaration import Role
from easydel_like.models.scope import Hidden, Scope

TINY = 1e-20  # as in transformers, for a token whose sigmoids are all 0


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


class Router(Protocol):
    """Chooses each token's experts. A router is a frozen dataclass that inherits from this class.

    Attributes:
        has_balance_loss: Whether its load may be trained on. That loss is defined for a softmax.
    """

    has_balance_loss: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, scope: Scope, x: Hidden, experts: Experts) -> Routing:
        """Declares its weights in the feed-forward's `scope`, and routes each token."""

    def check(self, experts: Experts) -> None:
        """Raises a `UserError` if it cannot choose among these experts."""
        if not 1 <= experts.per_token <= experts.count:
            raise UserError(
                f"The model's config sends a token to {experts.per_token} of {experts.count} "
                "experts. Check num_experts_per_tok and the number of experts."
            )


@dataclasses.dataclass(frozen=True)
class SoftmaxRouter(Router):
    """Takes the experts with the highest softmax.

    With `Experts.normalize`, that equals a softmax over the highest logits alone.

    Args:
        name: Its module's name.
        bias: Whether the logits have a bias.
    """

    has_balance_loss: ClassVar[bool] = True

    name: str = "gate"
    bias: bool = False

    def __call__(self, scope: Scope, x: Hidden, experts: Experts) -> Routing:
        logits = scope.linear(self.name, x, experts.count, bias=self.bias, role=Role.ROUTER)
        is_real = scope.tokens.example_length > 0
        return route(logits, is_real, experts.per_token, experts.normalize)


@dataclasses.dataclass(frozen=True)
class SigmoidRouter(Router):
    """DeepSeek-V3's router: a sigmoid for each expert, in float32.

    A buffer is added to the scores for the choice, but not for the weights.

    Args:
        groups: Into how many runs of equal length the experts are divided.
        groups_per_token: From how many of them a token's experts may come.
        scale: A factor on the weights, after any normalisation.
        correction: The buffer's name within the feed-forward, if there is one.
        epsilon: Added to the sum by which the weights are normalised.
    """

    groups: int = 1
    groups_per_token: int = 1
    scale: float = 1.0
    correction: str | None = "gate.e_score_correction_bias"
    epsilon: float = TINY

    def __call__(self, scope: Scope, x: Hidden, experts: Experts) -> Routing:
        with precision_for(jnp.float32):
            logits = scope.linear("gate", x.astype(jnp.float32), experts.count, role=Role.ROUTER)
        return self.routed(scope, logits, experts)

    def scores(self, logits: Scores) -> Scores:
        return jax.nn.sigmoid(logits)

    def routed(self, scope: Scope, logits: Scores, experts: Experts) -> Routing:
        """Returns the experts that the router's logits choose, and their weights."""
        correction = None
        if self.correction is not None:
            module, _, name = self.correction.rpartition(".")
            zeros = jax.nn.initializers.zeros
            correction = scope.child(module).weight(
                name, (experts.count,), init=zeros, trained=False
            )
        scores = self.scores(logits)
        corrected = jax.lax.stop_gradient(scores)
        if correction is not None:
            corrected += correction
        if self.groups_per_token < self.groups:
            corrected = within_best_groups(corrected, self.groups, self.groups_per_token)
        is_real = scope.tokens.example_length > 0
        routing = weigh(top_experts(corrected, experts.per_token), scores, is_real, normalize=False)
        shares = routing.shares
        if experts.normalize:
            shares /= shares.sum(-1, keepdims=True) + self.epsilon
        return routing._replace(shares=self.scale * shares)

    def check(self, experts: Experts) -> None:
        super().check(experts)
        if not 1 <= self.groups_per_token <= self.groups or experts.count % self.groups:
            raise UserError(
                f"The model's config takes {self.groups_per_token} of {self.groups} groups of "
                f"{experts.count} experts. n_group must divide them, and be at least topk_group."
            )
        group_size = experts.count // self.groups
        if group_size < 2 or group_size * self.groups_per_token < experts.per_token:
            raise UserError(
                f"The model's config leaves {group_size} experts in a group, which is too few. "
                "Check n_group, topk_group and num_experts_per_tok."
            )

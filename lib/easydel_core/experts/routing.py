"""Chooses each token's experts, and weighs them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from easydel_core.loss import ratio
from easydel_core.mesh import Axes, layout, per_device

TOKENS: Axes = ("batch", "length", None)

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

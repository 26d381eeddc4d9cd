"""The feed-forward block: dense, or a mixture of experts."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name

from easydel_core import noise
from easydel_core.experts import RouterLoad, mix_experts, route
from easydel_core.mesh import constrain, pad_axis, shards_of
from easydel_core.projection import in_use
from easydel_like.models.architecture import ACTIVATIONS
from easydel_like.models.layers import Layer
from easydel_like.models.tokens import Tokens

FeedForward = Callable[[jax.Array, Tokens], tuple[jax.Array, RouterLoad | None]]


class Mlp(Layer):
    @nn.compact
    def __call__(self, x: jax.Array, tokens: Tokens) -> tuple[jax.Array, RouterLoad | None]:
        function = self.mixture() if self.arch.experts else self.dense()
        if self.execution.use_scan_mlp:
            return in_slices(function, x, tokens, self.execution.scan_mlp_chunk_size)
        return function(x, tokens)

    @nn.nowrap
    def dense(self) -> FeedForward:
        arch, size, activation = self.arch, self.arch.mlp_size, ACTIVATIONS[self.arch.activation]
        modules = {
            "gated": {"gate_proj": size, "up_proj": size},
            "fused_gated": {"gate_up_proj": 2 * size},
            "plain": {"up_proj": size},
        }[arch.mlp]
        widen = self.projections(arch.hidden_size, modules, ("embed", "mlp"), arch.mlp_bias)
        narrow = self.projections(size, {"down_proj": arch.hidden_size}, ("mlp", "embed"), arch.mlp_bias)

        def apply(x: jax.Array, tokens: Tokens) -> tuple[jax.Array, None]:
            parts = widen(x, tokens.seeds)
            gate, *up = jnp.split(parts[0], 2, -1) if arch.mlp == "fused_gated" else parts
            hidden = activation(checkpoint_name(gate, "gate"))
            hidden = hidden * checkpoint_name(up[0], "up") if up else hidden
            return checkpoint_name(narrow(hidden, tokens.seeds)[0], "down"), None

        return apply

    @nn.nowrap
    def mixture(self) -> FeedForward:
        arch, experts, pallas = self.arch, self.arch.experts, self.execution.pallas
        assert experts is not None
        router = self.projections(arch.hidden_size, {"gate": experts.count}, ("embed", None), bias=False)
        weights = ExpertWeights(arch, self.execution, name="experts")()

        def apply(x: jax.Array, tokens: Tokens) -> tuple[jax.Array, RouterLoad]:
            seeds = self.seeds_for("jitter", tokens.seeds)
            if experts.jitter and seeds is not None:
                jitter = 2 * noise.uniform(seeds[..., None], jnp.arange(x.shape[-1])) - 1
                x = (x * (1 + experts.jitter * jitter)).astype(x.dtype)
            logits = router(x, tokens.seeds)[0]
            chosen, shares, load = route(logits, tokens.example_length > 0, experts.per_token, experts.normalize)
            # Without the barrier, jax 0.10 copies every layer's experts into the layout that suits one layer's gather.
            gate, up, down = (in_use(jax.lax.optimization_barrier(weight), axes, x.dtype) for weight, axes in weights)
            return mix_experts(x, chosen, shares, (gate, up, down), ACTIVATIONS[arch.activation], pallas=pallas), load

        return apply


class ExpertWeights(Layer):
    @nn.compact
    def __call__(self) -> list[tuple[Any, Any]]:
        assert self.arch.experts is not None
        sizes = {"experts": self.arch.experts.count, "embed": self.arch.hidden_size, "mlp": self.arch.mlp_size}
        inward, outward = ("experts", "embed", "mlp"), ("experts", "mlp", "embed")
        return [
            (self.matrix(name, tuple(sizes[axis] for axis in axes), axes), axes)
            for name, axes in (("gate_proj", inward), ("up_proj", inward), ("down_proj", outward))
        ]


def in_slices(function: FeedForward, x: jax.Array, tokens: Tokens, size: int) -> tuple[jax.Array, RouterLoad | None]:
    """Runs `function` on at most `size` of each device's positions at a time, and again in the backward pass."""
    shards = math.gcd(shards_of("length"), x.shape[1])
    length = x.shape[1] // shards
    count = math.ceil(length / size)
    if count == 1:
        return function(x, tokens)

    def cut(array: jax.Array) -> jax.Array:
        own = pad_axis(rearrange(array, "b (shards l) ... -> b shards l ...", shards=shards), 2, count)
        return rearrange(own, "b shards (count l) ... -> count b (shards l) ...", count=count)

    @jax.checkpoint
    def one_slice(inputs: tuple[jax.Array, Tokens]) -> tuple[jax.Array, RouterLoad | None]:
        return function(constrain(inputs[0], ("batch", "length", None)), inputs[1])

    slices, load = jax.lax.map(one_slice, jax.tree.map(cut, (x, tokens)))
    own = rearrange(slices, "count b (shards l) d -> b shards (count l) d", shards=shards)[:, :, :length]
    return own.reshape(x.shape), jax.tree.map(lambda field: field.sum(0), load)

"""Runs a feed-forward over slices of the sequence, which is what `use_scan_mlp` asks for."""

import dataclasses
import math

import jax
from einops import rearrange

from easydel_core.experts import RouterLoad
from easydel_core.mesh import constrain, pad_axis, shards_of
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.scope import Hidden, Scope
from easydel_like.models.tokens import Tokens


def in_slices(
    feed_forward: FeedForward, scope: Scope, x: Hidden, size: int
) -> tuple[Hidden, RouterLoad | None]:
    """Runs it on at most `size` of each device's positions at a time.

    The backward pass computes each slice again, so only one slice's inner values ever exist.
    """
    shards = math.gcd(shards_of("length"), x.shape[1])
    length = x.shape[1] // shards
    count = math.ceil(length / size)
    if count == 1:
        return feed_forward(scope, x)

    def cut(array: jax.Array) -> jax.Array:
        own = rearrange(array, "b (shards l) ... -> b shards l ...", shards=shards)
        own = pad_axis(own, 2, count)
        return rearrange(own, "b shards (count l) ... -> count b (shards l) ...", count=count)

    @jax.checkpoint
    def one_slice(inputs: tuple[Hidden, Tokens]) -> tuple[Hidden, RouterLoad | None]:
        part, tokens = inputs
        part = constrain(part, ("batch", "length", None))
        return feed_forward(dataclasses.replace(scope, tokens=tokens), part)

    slices, loads = jax.lax.map(one_slice, jax.tree.map(cut, (x, scope.tokens)))
    own = rearrange(slices, "count b (shards l) d -> b shards (count l) d", shards=shards)
    y = own[:, :, :length].reshape(x.shape)
    return y, jax.tree.map(lambda field: field.sum(0), loads)

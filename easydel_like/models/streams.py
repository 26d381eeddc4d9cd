"""Several residual streams, which each branch reads and writes through gates.

They pass from layer to layer side by side, as one wide residual.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from easydel_like.models.block import Block, BlockOutput
from easydel_like.models.ngrams import NgramEmbedding
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope

Wide = Float[Array, "batch length streams_times_width"]


@dataclasses.dataclass(frozen=True)
class Streams:
    """The gates of a model's streams.

    Args:
        norm: It normalises each stream apart, so its `groups` is their number.
        rank: The inner width of the gate through which they are read.
    """

    norm: Norm
    rank: int

    @property
    def count(self) -> int:
        return self.norm.groups

    def read(self, scope: Scope, x: Wide) -> tuple[Hidden, Wide]:
        """Returns a branch's input, which is the gated mean of the normed streams, and those."""
        normed = self.norm(scope, "hc_norm", x)
        inner = jax.nn.silu(scope.linear("input_mix_weight_down", normed, self.rank) / self.count)
        gate = scope.linear("input_mix_weight_up", inner, x.shape[-1], axes=(None, "embed"))
        gated = jax.nn.sigmoid(gate) * normed
        return gated.reshape(*x.shape[:2], self.count, -1).mean(2), normed

    def written(self, scope: Scope, x: Wide, normed: Wide, y: Hidden) -> Wide:
        """Adds a branch's result to each stream, times a weight from 0 to 2."""
        logits = scope.linear("block_inject_weight", normed, self.count) / self.count
        return x + (2 * jax.nn.sigmoid(logits)[..., None] * y[:, :, None]).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class IntoStreams:
    """Starts each stream as a copy of the embeddings. It is an `Architecture.after_embedding`."""

    streams: Streams

    def __call__(self, scope: Scope, x: Hidden) -> Wide:
        return jnp.tile(x, self.streams.count)


@dataclasses.dataclass(frozen=True)
class OutOfStreams:
    """Reads the streams for the head. It is an `Architecture.final_norm`."""

    streams: Streams

    def __call__(self, scope: Scope, name: str, x: Wide) -> Hidden:
        return self.streams.read(scope.child("hyper_connection_mixer"), x)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamBlock(Block):
    """A layer on several streams. Their gates stand in for its input norms.

    Args:
        streams: The gates.
        ngrams: If given, their embedding is first added to the streams.
    """

    streams: Streams
    ngrams: NgramEmbedding | None = None

    def __call__(self, scope: Scope, x: Wide, cache: PyTree) -> BlockOutput:
        of_mixer, of_ngrams = cache or (None, None)
        if self.ngrams is not None:
            y, of_ngrams = self.ngrams(scope.child("ple"), x, of_ngrams)
            x += y

        gates = scope.child("attn_hyper_connection")
        y, normed = self.streams.read(gates, x)
        y, of_mixer = self.mixed(scope, y, of_mixer)
        x = self.streams.written(gates, x, normed, y)

        gates = scope.child("mlp_hyper_connection")
        y, normed = self.streams.read(gates, x)
        y, load = self.fed_forward(scope, y)
        x = self.streams.written(gates, x, normed, y)
        return BlockOutput(x, cache and (of_mixer, of_ngrams), load)

    def init_cache(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> PyTree:
        of_ngrams = self.ngrams.init_cache(batch, dtype) if self.ngrams else None
        return super().init_cache(batch, capacity, width, dtype), of_ngrams

    def residual_width(self, width: int) -> int:
        return self.streams.count * width

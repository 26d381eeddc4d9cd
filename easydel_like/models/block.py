"""The description of one layer."""

import dataclasses
from typing import NamedTuple, Self

from jax.typing import DTypeLike
from jaxtyping import PyTree

from easydel_core.errors import UserError
from easydel_core.experts import RouterLoad
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.feed_forward.slices import in_slices
from easydel_like.models.kept import KeptValue
from easydel_like.models.mixers.protocol import Mixer
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope


class BlockOutput(NamedTuple):
    """The residual stream after a layer, its mixer's cache and its router's load."""

    x: Hidden
    cache: PyTree
    load: RouterLoad | None


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer: a mixer and then a feed-forward, each added to the residual stream.

    A layer with more branches inherits from it and extends `__call__`.

    Args:
        mixer: What moves information between tokens, if anything.
        feed_forward: What works on each token alone, if anything.
        mixer_input_norm: The module `input_layernorm`.
        mixer_output_norm: The module `attention_output_norm`.
        feed_forward_input_norm: The module `post_attention_layernorm`.
        feed_forward_output_norm: The module `mlp_output_norm`.
        branch_scale: A factor on each branch's result.
        dropout: The rate of dropout on each branch's result.

    Example:
        >>> mlp_only = Block(None, Mlp(1024), feed_forward_input_norm=Norm())
    """

    mixer: Mixer | None
    feed_forward: FeedForward | None
    _: dataclasses.KW_ONLY
    mixer_input_norm: Norm | None = None
    mixer_output_norm: Norm | None = None
    feed_forward_input_norm: Norm | None = None
    feed_forward_output_norm: Norm | None = None
    branch_scale: float = 1.0
    dropout: float = 0.0

    def __call__(self, scope: Scope, x: Hidden, cache: PyTree) -> BlockOutput:
        """Runs the layer. `scope` is the layer's own module, and `cache` its mixer's."""
        load = None
        if self.mixer is not None:
            y = _normed(self.mixer_input_norm, scope, "input_layernorm", x)
            y, cache = self.mixed(scope, y, cache)
            x += y
        if self.feed_forward is not None:
            y = _normed(self.feed_forward_input_norm, scope, "post_attention_layernorm", x)
            y, load = self.fed_forward(scope, y)
            x += y
        return BlockOutput(x, cache, load)

    def mixed(self, scope: Scope, y: Hidden, cache: PyTree) -> tuple[Hidden, PyTree]:
        """Returns the mixer's branch for an input that is normed already, and its cache."""
        assert self.mixer is not None
        module = scope.child(self.mixer.name, own_seeds=False)
        y, cache = _pair(self.mixer, self.mixer(module, y, cache), "its cache")
        return self._finished(self.mixer_output_norm, scope, "attention_output_norm", y), cache

    def fed_forward(self, scope: Scope, y: Hidden) -> tuple[Hidden, RouterLoad | None]:
        """Likewise returns the feed-forward's branch, and its router's load."""
        assert self.feed_forward is not None
        module = scope.child(self.feed_forward.name, own_seeds=False)
        module = dataclasses.replace(module, _is_in_feed_forward=True)
        if scope.execution.use_scan_mlp:
            y, load = in_slices(self.feed_forward, module, y, scope.execution.scan_mlp_chunk_size)
        else:
            y, load = _pair(self.feed_forward, self.feed_forward(module, y), "its router's load")
        return self._finished(self.feed_forward_output_norm, scope, "mlp_output_norm", y), load

    def init_cache(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> PyTree:
        """Returns the layer's empty cache, which is its mixer's. See `Mixer.init_cache`."""
        return None if self.mixer is None else self.mixer.init_cache(batch, capacity, width, dtype)

    def residual_width(self, width: int) -> int:
        """Returns the features that pass from layer to layer, in a model of this `width`."""
        return width

    def _finished(self, norm: Norm | None, scope: Scope, name: str, y: Hidden) -> Hidden:
        y = scope.dropout(name, _normed(norm, scope, name, y), self.dropout)
        return y if self.branch_scale == 1 else y * self.branch_scale

    @property
    def shares(self) -> tuple[str, ...]:
        """The names in `scope.shared` that it sets, for later layers to read."""
        return () if self.mixer is None else self.mixer.shares

    def stacked_with(self, other: "Block") -> Self | None:
        """Returns a block that can run both layers, or None if they need stacks of their own."""
        if self.mixer is None or other.mixer is None:
            return self if self == other else None
        if dataclasses.replace(other, mixer=self.mixer) != self:
            return None
        mixer = self.mixer.stacked_with(other.mixer)
        return None if mixer is None else dataclasses.replace(self, mixer=mixer)

    def kept_values(self, width: int, length: int) -> dict[str, KeptValue]:
        """Returns the values that `gradient_checkpointing` can keep, in rows of this length."""
        kept = {} if self.mixer is None else self.mixer.kept_values(width, length)
        if self.feed_forward is None:
            return kept
        for name, value in self.feed_forward.kept_values(width).items():
            is_result = value.is_result and self.feed_forward_output_norm is None
            kept = kept | {name: value._replace(is_result=is_result)}
        return kept


def _pair(part: object, result: tuple[Hidden, PyTree], second: str) -> tuple[Hidden, PyTree]:
    """Refuses a bare array, which a batch of two rows would otherwise unpack without an error."""
    if not isinstance(result, tuple):
        raise UserError(
            f"{type(part).__name__} must return a pair: its result and {second}. "
            "If it has none, return `y, None`."
        )
    return result


def _normed(norm: Norm | None, scope: Scope, name: str, x: Hidden) -> Hidden:
    return x if norm is None else norm(scope, name, x)

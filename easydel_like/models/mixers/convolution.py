"""Short causal convolutions: the module that recurrent mixers begin with, and LFM2's mixer."""

import dataclasses
from typing import ClassVar

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from easydel_core.convolution import History, causal_convolution
from easydel_core.mesh import constrain
from easydel_like.models.kept import KeptValue
from easydel_like.models.mixers.protocol import Mixer
from easydel_like.models.scope import Hidden, Scope


def convolve(
    scope: Scope,
    name: str,
    x: Hidden,
    history: History | None,
    *,
    taps: int,
    bias: bool,
    dilation: int = 1,
) -> tuple[Hidden, History]:
    """Declares the depthwise convolution `name`, and applies it. See `causal_convolution`."""
    channels = x.shape[-1]
    weight = scope.child(name, own_seeds=False).weight("weight", (channels, 1, taps))
    y, history = causal_convolution(x, weight[:, 0].T, scope.tokens.position, history, dilation)
    if bias:
        y += scope.bias(name, channels)
    return y, history


def empty_history(batch: int, taps: int, channels: int, dtype: DTypeLike) -> History:
    """Returns a convolution's cache before any token."""
    return constrain(jnp.zeros((batch, taps - 1, channels), dtype), ("batch", None, "heads"))


def project_out(scope: Scope, y: Hidden, width: int, *, bias: bool = False) -> Hidden:
    """Applies `out_proj`, with which a convolution or a recurrence ends."""
    y = scope.linear("out_proj", y, width, axes=("heads", "embed"), bias=bias)
    return checkpoint_name(y, "attention_output")


def kept_projections(width: int, projected: int, mixed: int) -> dict[str, KeptValue]:
    """Returns the kept values of a mixer that projects `width` in, and `mixed` features out.

    The mixed values are not among them: the backward pass has to run the mixing again anyway.
    """
    return {
        "qkv": KeptValue(projected, 2 * width * projected),
        "attention_output": KeptValue(width, 2 * mixed * width, is_split=False),
    }


@dataclasses.dataclass(frozen=True)
class ShortConvolution(Mixer):
    """A convolution between two gates: `out_proj(C * conv(B * x))`. `in_proj` gives B, C and x.

    Args:
        channels: The width of each of B, C and x.
        taps: How many tokens the convolution sees, the current one included.
        bias: Whether the convolution and both projections have biases.
    """

    name: ClassVar[str] = "conv"

    channels: int
    _: dataclasses.KW_ONLY
    taps: int = 3
    bias: bool = False

    def __call__(
        self, scope: Scope, x: Hidden, cache: History | None
    ) -> tuple[Hidden, History | None]:
        size = 3 * self.channels
        projected = scope.linear("in_proj", x, size, axes=("embed", "heads"), bias=self.bias)
        input_gate, output_gate, inputs = jnp.split(checkpoint_name(projected, "qkv"), 3, axis=-1)
        gated = input_gate * inputs
        mixed, history = convolve(scope, "conv", gated, cache, taps=self.taps, bias=self.bias)
        y = project_out(scope, (output_gate * mixed).astype(x.dtype), x.shape[-1], bias=self.bias)
        return y, None if cache is None else history

    def init_cache(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> History:
        return empty_history(batch, self.taps, self.channels, dtype)

    def flops(self, context: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        return jnp.full_like(context, 2.0 * self.taps * self.channels)

    def kept_values(self, width: int, length: int) -> dict[str, KeptValue]:
        return kept_projections(width, 3 * self.channels, self.channels)

"""The dense MLP."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from easydel_core.barriers import with_gradient_written_out, written_out
from easydel_core.projection import is_int8
from easydel_like.models.activations import activation_named
from easydel_like.models.feed_forward.protocol import FeedForward
from easydel_like.models.kept import KeptValue
from easydel_like.models.scope import Hidden, Scope


@dataclasses.dataclass(frozen=True)
class Mlp(FeedForward):
    """A dense MLP: `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if plain.

    Args:
        size: Its inner width.
        activation: The activation's name, as in a config's `hidden_act`.
        form: `gated` has `gate_proj` and `up_proj`, `fused_gated` has both in `gate_up_proj`, and
            `plain` has only `up_proj`.
        bias: Whether its projections have biases.

    Example:
        >>> Mlp(3072, activation="gelu_new", form="plain", bias=True).size
        3072
    """

    size: int
    _: dataclasses.KW_ONLY
    activation: str = "silu"
    form: Literal["gated", "fused_gated", "plain"] = "gated"
    bias: bool = False

    def __post_init__(self) -> None:
        activation_named(self.activation)

    def __call__(self, scope: Scope, x: Hidden) -> tuple[Hidden, None]:
        modules = {
            "gated": {"gate_proj": self.size, "up_proj": self.size},
            "fused_gated": {"gate_up_proj": 2 * self.size},
            "plain": {"up_proj": self.size},
        }[self.form]
        parts = scope.linears(modules, x, axes=("embed", "mlp"), bias=self.bias)
        down_axes = ("mlp", "embed")
        # In 8 bits, the pass that rounds these values writes them out anyway.
        is_rounded = is_int8(scope.kernel("down_proj", (self.size, x.shape[-1]), down_axes))
        if not is_rounded:
            parts = [with_gradient_written_out(part) for part in parts]
        if self.form == "fused_gated":
            parts = jnp.split(parts[0], 2, axis=-1)
        hidden = activation_named(self.activation)(checkpoint_name(parts[0], "gate"))
        if self.form != "plain":
            hidden *= checkpoint_name(parts[1], "up")
        if not is_rounded:
            hidden = written_out(hidden)
        y = scope.linear("down_proj", hidden, x.shape[-1], axes=down_axes, bias=self.bias)
        return checkpoint_name(y, "down"), None

    def kept_values(self, width: int) -> dict[str, KeptValue]:
        flops = 2 * width * self.size
        kept = {
            "gate": KeptValue(self.size, flops),
            "down": KeptValue(width, flops, is_split=False, is_result=True),
        }
        if self.form != "plain":
            kept["up"] = KeptValue(self.size, flops)
        return kept

"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from easydel_core.recurrence import Keys, PerHead, linear_recurrence
from easydel_like.models.activations import activation_named
from easydel_like.models.execution import Execution, pallas_in_words
from easydel_like.models.kept import KeptValue
from easydel_like.models.mixers.convolution import kept_projections, project_out
from easydel_like.models.mixers.recurrent import Recurrent, RecurrentCache, into_heads
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope

UNIT_LENGTH_EPS = 1e-6


class DeltaInputs(NamedTuple):
    """The results of the input projections. Checkpoints call them qkv, z, b and a."""

    qkv: Hidden
    gate: Hidden
    rate_logits: PerHead
    time_step_logits: PerHead


@dataclasses.dataclass(frozen=True)
class GatedDeltaNet(Recurrent):
    """Each token decays a state, and then moves the state's answer for its key towards its value.

    `Recurrent` describes the other fields.

    Args:
        gate_activation: The name of the output gate's activation.
        highest_rate: How far a token can move the answer. At 2 it can flip the error's sign.
    """

    name: ClassVar[str] = "linear_attn"

    _: dataclasses.KW_ONLY
    gate_activation: str = "silu"
    highest_rate: float = 1.0

    def __call__(
        self, scope: Scope, x: Hidden, cache: RecurrentCache | None
    ) -> tuple[Hidden, RecurrentCache | None]:
        inputs = self.project(scope, x)
        qkv, history = self.convolved(scope, inputs.qkv, cache)
        queries, keys, values = lax.split(qkv, [self.key_width] * 2 + [self.value_width], axis=2)
        mixed, state = linear_recurrence(
            _with_length(into_heads(queries, self.groups), self.key_dim**-0.5),
            _with_length(into_heads(keys, self.groups), 1.0),
            into_heads(values, self.heads),
            self.log_decay(scope, self.time_step(scope, inputs.time_step_logits)),
            scope.tokens.position,
            rate=self._rate(inputs.rate_logits),
            state=None if cache is None else cache.state,
            pallas=scope.execution.pallas,
        )
        normed = Norm(eps=self.norm_eps)(scope, "norm", mixed).reshape(inputs.gate.shape)
        gated = normed * activation_named(self.gate_activation)(inputs.gate.astype(jnp.float32))
        y = project_out(scope, gated.astype(x.dtype), x.shape[-1])
        return y, None if cache is None else RecurrentCache(history, state)

    def _rate(self, logits: PerHead) -> PerHead:
        rate = jax.nn.sigmoid(logits.astype(jnp.float32))
        return rate if self.highest_rate == 1 else self.highest_rate * rate

    def project(self, scope: Scope, x: Hidden) -> DeltaInputs:
        """Applies the input projections."""
        modules = {
            "in_proj_qkv": self.channels,
            "in_proj_z": self.value_width,
            "in_proj_b": self.heads,
            "in_proj_a": self.heads,
        }
        parts = scope.linears(modules, x, axes=("embed", "heads"))
        return DeltaInputs(*(checkpoint_name(part, "qkv") for part in parts))

    def flops(self, context: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        """The delta rule reads the state once more, with the key."""
        return super().flops(context) + 2.0 * self.key_dim * self.value_width

    def kept_values(self, width: int, length: int) -> dict[str, KeptValue]:
        projected = self.channels + self.value_width + 2 * self.heads
        return kept_projections(width, projected, self.value_width)

    def kernel(self, execution: Execution) -> str:
        how = pallas_in_words() if execution.pallas else "chunked XLA"
        return f"gated delta rule ({how})"


@dataclasses.dataclass(frozen=True)
class FusedGatedDeltaNet(GatedDeltaNet):
    """Qwen3-Next's variant. It has two input projections, whose columns are ordered by key head."""

    def project(self, scope: Scope, x: Hidden) -> DeltaInputs:
        modules = {"in_proj_qkvz": self.channels + self.value_width, "in_proj_ba": 2 * self.heads}
        qkvz, ba = scope.linears(modules, x, axes=("embed", "heads"))

        def parts_of(fused: Hidden, widths: list[int]) -> list[Hidden]:
            by_group = into_heads(checkpoint_name(fused, "qkv"), self.groups)
            parts = lax.split(by_group, [width // self.groups for width in widths], axis=3)
            return [part.reshape(*x.shape[:2], -1) for part in parts]

        *qkv, gate = parts_of(qkvz, [self.key_width] * 2 + [self.value_width] * 2)
        return DeltaInputs(jnp.concatenate(qkv, axis=-1), gate, *parts_of(ba, [self.heads] * 2))


@dataclasses.dataclass(frozen=True)
class SplitGatedDeltaNet(GatedDeltaNet):
    """OLMo's variant. Queries, keys and values each have their own projection."""

    def project(self, scope: Scope, x: Hidden) -> DeltaInputs:
        widths = (*[self.key_width] * 2, *[self.value_width] * 2, *[self.heads] * 2)
        modules = {f"{name}_proj": width for name, width in zip("qkvgba", widths, strict=True)}
        parts = scope.linears(modules, x, axes=("embed", "heads"))
        *qkv, gate, rate, time_step = (checkpoint_name(part, "qkv") for part in parts)
        return DeltaInputs(jnp.concatenate(qkv, axis=-1), gate, rate, time_step)


def _with_length(vectors: Keys, length: float) -> Keys:
    """Scales each head's vector to a Euclidean length."""
    precise = vectors.astype(jnp.float32)
    factor = length * lax.rsqrt(jnp.square(precise).sum(-1, keepdims=True) + UNIT_LENGTH_EPS)
    return (precise * factor).astype(vectors.dtype)

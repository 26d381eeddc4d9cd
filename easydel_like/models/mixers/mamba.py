"""Mamba-2, the state-space layer of Nemotron-H and Granite."""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from easydel_core.recurrence import linear_recurrence
from easydel_like.models.declaration import Role
from easydel_like.models.execution import Execution
from easydel_like.models.kept import KeptValue
from easydel_like.models.mixers.convolution import kept_projections, project_out
from easydel_like.models.mixers.recurrent import Recurrent, RecurrentCache, into_heads
from easydel_like.models.norm import Norm
from easydel_like.models.scope import Hidden, Scope


@dataclasses.dataclass(frozen=True)
class Mamba2(Recurrent):
    """Each token decays a state for its time step, and adds its value times that step.

    Mamba's x, B and C are the values, keys and queries. `Recurrent` describes the other fields.

    Args:
        bias: Whether `in_proj` and `out_proj` have biases.
        time_step_limits: The least and the greatest time step.
    """

    name: ClassVar[str] = "mamba"

    _: dataclasses.KW_ONLY
    bias: bool = False
    time_step_limits: tuple[float, float] = (0.0, math.inf)

    def __call__(
        self, scope: Scope, x: Hidden, cache: RecurrentCache | None
    ) -> tuple[Hidden, RecurrentCache | None]:
        widths = [self.value_width, self.channels, self.heads]
        projected = scope.linear("in_proj", x, sum(widths), axes=("embed", "heads"), bias=self.bias)
        gate, vkq, time_step_logits = lax.split(checkpoint_name(projected, "qkv"), widths, axis=2)
        vkq, history = self.convolved(scope, vkq, cache)
        values, keys, queries = lax.split(vkq, [self.value_width] + [self.key_width] * 2, axis=2)
        values = into_heads(values, self.heads)
        time_step = jnp.clip(self.time_step(scope, time_step_logits), *self.time_step_limits)
        mixed, state = linear_recurrence(
            into_heads(queries, self.groups),
            into_heads(keys, self.groups),
            (values * time_step[..., None]).astype(x.dtype),
            self.log_decay(scope, time_step),
            scope.tokens.position,
            state=None if cache is None else cache.state,
        )
        skip = scope.weight("D", (self.heads,), init=jax.nn.initializers.ones).astype(jnp.float32)
        mixed = (mixed + skip[:, None] * values).reshape(gate.shape)
        normed = self._normed_by_group(scope, mixed * jax.nn.silu(gate.astype(jnp.float32)))
        y = project_out(scope, normed.astype(x.dtype), x.shape[-1], bias=self.bias)
        return y, None if cache is None else RecurrentCache(history, state)

    def _normed_by_group(self, scope: Scope, x: Hidden) -> Hidden:
        """An RMS norm within each group, with one scale for the whole width."""
        normed = Norm("bare_rms", self.norm_eps)(scope, "norm", into_heads(x, self.groups))
        scale = scope.child("norm", own_seeds=False).weight(
            "scale",
            (self.value_width,),
            role=Role.NORM,
            init=jax.nn.initializers.ones,
            stored_as="weight",
        )
        return normed.reshape(x.shape) * scale

    def kept_values(self, width: int, length: int) -> dict[str, KeptValue]:
        projected = self.value_width + self.channels + self.heads
        return kept_projections(width, projected, self.value_width)

    def kernel(self, execution: Execution) -> str:
        return "Mamba-2 scan (chunked XLA)"


def time_step_limits(stored: Sequence[float | dict[str, str]] | None) -> tuple[float, float]:
    """Reads a config's `time_step_limit`. transformers writes `{"__float__": "Infinity"}`."""
    least, greatest = (
        float(limit["__float__"] if isinstance(limit, dict) else limit)
        for limit in stored or (0.0, math.inf)
    )
    return least, greatest

"""What Gated DeltaNet and Mamba-2 have in common: a convolution, and then a decaying state."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from easydel_core.convolution import History
from easydel_core.errors import UserError
from easydel_core.mesh import constrain
from easydel_core.recurrence import PerHead, State
from easydel_like.models.activations import activation_named
from easydel_like.models.mixers.convolution import convolve, empty_history
from easydel_like.models.mixers.protocol import Mixer
from easydel_like.models.scope import Hidden, Scope


class RecurrentCache(NamedTuple):
    """All that a recurrent layer remembers. Its size does not depend on the length."""

    history: History
    state: State


@dataclasses.dataclass(frozen=True)
class Recurrent(Mixer):
    """The base of mixers that run `easydel_core.recurrence.linear_recurrence`.

    Args:
        heads: The number of value heads, each with a state of its own.
        groups: The number of query and key heads, which must divide `heads`.
        key_dim: The width of a query or a key.
        value_dim: The width of a value.
        taps: How many tokens the convolution sees, the current one included.
        convolution_bias: Whether it has a bias.
        activation: The name of the activation that follows it.
        norm_eps: The epsilon of the norm on the recurrence's output.
    """

    _: dataclasses.KW_ONLY
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    taps: int = 4
    convolution_bias: bool = False
    activation: str = "silu"
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        activation_named(self.activation)
        if self.groups < 1 or self.heads % self.groups:
            raise UserError(
                f"The model's config gives its recurrent layers {self.heads} heads, which do not "
                f"divide among {self.groups} groups or key heads. Check its config.json."
            )

    @property
    def key_width(self) -> int:
        """The width of a token's keys, or queries, side by side."""
        return self.groups * self.key_dim

    @property
    def value_width(self) -> int:
        """The width of a token's values side by side."""
        return self.heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of the convolution, which queries, keys and values all pass."""
        return 2 * self.key_width + self.value_width

    def convolved(
        self, scope: Scope, x: Hidden, cache: RecurrentCache | None
    ) -> tuple[Hidden, History]:
        """Applies `conv1d` and the activation."""
        history = None if cache is None else cache.history
        bias = self.convolution_bias
        y, history = convolve(scope, "conv1d", x, history, taps=self.taps, bias=bias)
        return activation_named(self.activation)(y).astype(x.dtype), history

    def time_step(self, scope: Scope, logits: PerHead) -> PerHead:
        """Returns for how long each token lets the state decay."""
        bias = scope.weight("dt_bias", (self.heads,), init=jax.nn.initializers.ones)
        return jax.nn.softplus(logits.astype(jnp.float32) + bias)

    def log_decay(self, scope: Scope, time_step: PerHead) -> PerHead:
        """Returns the logarithm of the share of the state that outlasts each time step."""
        log_speed = scope.weight("A_log", (self.heads,), init=_random_log_speeds)
        return -jnp.exp(log_speed.astype(jnp.float32)) * time_step

    def init_cache(self, batch: int, capacity: int, width: int, dtype: DTypeLike) -> RecurrentCache:
        state = jnp.zeros((batch, self.heads, self.key_dim, self.value_dim), jnp.float32)
        return RecurrentCache(
            empty_history(batch, self.taps, self.channels, dtype),
            constrain(state, ("batch", "heads", None, None)),
        )

    def flops(self, context: Float[Array, "*tokens"]) -> Float[Array, "*tokens"]:
        """A token passes the convolution, writes to the state and reads from it."""
        multiplications = self.taps * self.channels + 2 * self.key_dim * self.value_width
        return jnp.full_like(context, 2.0 * multiplications)


def into_heads(x: Hidden, heads: int) -> Float[Array, "batch length heads depth"]:
    """Splits the last axis into heads."""
    return x.reshape(*x.shape[:2], heads, -1)


def _random_log_speeds(
    key: jax.Array,
    shape: Sequence[int],
    dtype: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    speeds = jax.random.uniform(key, shape, dtype, 1.0, 16.0, out_sharding=out_sharding)
    return jnp.log(speeds)

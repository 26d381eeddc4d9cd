"""A short causal convolution that treats each channel alone."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Channels = Float[Array, "batch length channels"]
History = Float[Array, "batch reach channels"]


def causal_convolution(
    x: Channels,
    taps: Float[Array, "taps channels"],
    position: Int[Array, "batch length"],
    history: History | None = None,
    dilation: int = 1,
) -> tuple[Channels, History]:
    """Mixes each token with the few before it in its own example.

    Args:
        x: The input.
        taps: The weights, the oldest token's first and the current token's last.
        position: Each token's place in its example. No tap reaches back past place 0.
        history: The inputs that came just before `x`, when a row is given in parts.
        dilation: How many tokens apart the taps lie.

    Returns:
        The result in float32, and the history for the tokens that follow.
    """
    length = x.shape[1]
    reach = (len(taps) - 1) * dilation
    if history is None:
        extended = jnp.pad(x, ((0, 0), (reach, 0), (0, 0)))
    else:
        extended = jnp.concatenate([history, x], axis=1)
    taps = taps.astype(jnp.float32)
    y = x * taps[len(taps) - 1]
    for lag in range(dilation, reach + 1, dilation):
        earlier = extended[:, reach - lag :][:, :length]
        y += jnp.where(position[..., None] >= lag, earlier, 0) * taps[(reach - lag) // dilation]
    return y, extended[:, length:]

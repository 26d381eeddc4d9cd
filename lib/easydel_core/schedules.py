"""Learning-rate schedules, equal to transformers'. Updates count from 0."""

import jax
import jax.numpy as jnp
import optax

from easydel_core.errors import UserError

DECAYS = {
    "constant": jnp.ones_like,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - jnp.sqrt(progress),
}


def make_schedule(
    peak: float,
    steps: int,
    decay: str = "cosine",
    *,
    warmup_steps: int = 0,
    decay_steps: int | None = None,
    floor: float = 0.0,
) -> optax.Schedule:
    """Rises from 0, holds, and decays to `floor * peak` over the last `decay_steps`: by default, all after warm-up."""
    if decay not in DECAYS:
        raise UserError(f"Unknown decay {decay!r}. Choose from {', '.join(DECAYS)}.")
    start = warmup_steps if decay_steps is None else max(steps - decay_steps, warmup_steps)

    def schedule(step: jax.typing.ArrayLike) -> jax.Array:
        step = jnp.asarray(step, jnp.float32)
        progress = jnp.clip((step - start) / max(steps - start, 1), 0, 1)
        decayed = floor + (1 - floor) * DECAYS[decay](progress)
        return peak * jnp.where(step < warmup_steps, step / max(warmup_steps, 1), decayed)

    return schedule

"""Learning-rate schedules, equal to transformers'. Updates count from 0."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from easydel_core.errors import UserError

# Each maps the progress of the decay, from 0 to 1, to a share of the peak rate.
DECAYS: dict[str, Callable[[Array], Array]] = {
    "constant": jnp.ones_like,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + jnp.cos(jnp.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - jnp.sqrt(progress),
}


@struct.dataclass
class Schedule:
    """A schedule as numbers, so that a compiled program can take it as an argument."""

    decay: ArrayLike  # its place in `DECAYS`
    peak: ArrayLike
    floor: ArrayLike
    warmup_steps: ArrayLike
    decay_start: ArrayLike
    decay_steps: ArrayLike

    def __call__(self, step: ArrayLike) -> Float[Array, ""]:
        step = jnp.asarray(step, jnp.float32)
        progress = jnp.clip((step - self.decay_start) / self.decay_steps, 0, 1)
        share = lax.select_n(self.decay, *(decay(progress) for decay in DECAYS.values()))
        decayed = self.floor + (1 - self.floor) * share
        warming = step / jnp.maximum(self.warmup_steps, 1)
        return jnp.where(step < self.warmup_steps, warming, decayed) * self.peak


def make_schedule(
    peak: float,
    steps: int,
    decay: str = "cosine",
    *,
    warmup_steps: int = 0,
    decay_steps: int | None = None,
    floor: float = 0.0,
) -> Schedule:
    """Makes a schedule that warms up linearly from 0, holds its peak, and then decays.

    As the decay's progress p goes from 0 to 1, the rate is `peak * (floor + (1 - floor) * f(p))`.

    Args:
      peak: The highest learning rate.
      steps: The number of updates in the run.
      decay: The shape f: "constant" is `1`, "linear" is `1 - p`, "cosine" is
        `(1 + cos(pi * p)) / 2`, and "1-sqrt" is `1 - sqrt(p)`.
      warmup_steps: The number of updates that the warm-up takes.
      decay_steps: The number of last updates that decay. By default all after the warm-up do.
      floor: The final rate, as a share of `peak`.

    Returns:
      A function from an update's number, counted from 0, to its learning rate.

    Raises:
      UserError: If `decay` is unknown.

    Example:
      >>> schedule = make_schedule(1.0, steps=6, decay="linear", warmup_steps=2)
      >>> [float(schedule(step)) for step in range(6)]
      [0.0, 0.5, 1.0, 0.75, 0.5, 0.25]
    """
    if decay not in DECAYS:
        raise UserError(f"Unknown decay {decay!r}. Choose from {', '.join(DECAYS)}.")
    decay_start = warmup_steps if decay_steps is None else max(steps - decay_steps, warmup_steps)

    numbers = (peak, floor, warmup_steps, decay_start, max(steps - decay_start, 1))
    return Schedule(list(DECAYS).index(decay), *map(float, numbers))

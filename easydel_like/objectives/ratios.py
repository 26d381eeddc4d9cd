"""What GRPO and RLOO share: the ratio to the policy that drew the samples, and its clipping."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from easydel_like.config import RunConfig
from easydel_like.objectives.batch import TokenBatch
from easydel_like.objectives.metrics import Greatest, Least
from easydel_like.objectives.pairs import mean_of_tokens
from easydel_like.objectives.protocol import Mean

# The names of a batch's extras.
ADVANTAGE = "advantage"
MEAN_LENGTH = "mean_length"  # of the round's completions, in which a masked one counts as 0
OLD_LOG_PROB = "old_log_prob"  # of each target; it is there only if a round serves several updates

PerToken = Float[Array, "rows length"]


def log_ratios_of(log_probs: PerToken, batch: TokenBatch) -> PerToken:
    """Returns how much likelier each target has become since it was drawn, as a logarithm."""
    return log_probs - batch.numbers.get(OLD_LOG_PROB, jax.lax.stop_gradient(log_probs))


class Clipping(NamedTuple):
    """The range of ratios within which a sample has a gradient."""

    low: float
    high: float
    cap: float | None = None  # on the ratio of a sample whose advantage is negative

    @classmethod
    def of(cls, config: RunConfig) -> "Clipping":
        above = config.clip_epsilon_high
        return cls(1 - config.clip_epsilon, 1 + (config.clip_epsilon if above is None else above))

    def loss(self, ratios: Array, advantages: Array) -> Array:
        clipped = jnp.clip(ratios, self.low, self.high)
        capped = ratios if self.cap is None else jnp.minimum(ratios, self.cap)
        return -jnp.minimum(capped * advantages, clipped * advantages)

    def metrics(self, batch: TokenBatch, weights: PerToken, ratios: PerToken) -> dict[str, Mean]:
        """Returns the share that is clipped, over all completions and in the extreme ones."""
        advantages = batch.numbers[ADVANTAGE]
        is_low = (ratios < self.low) & (advantages < 0)
        is_high = (ratios > self.high) & (advantages > 0)
        totals = batch.sum_per_sequence(weights)

        def shares(is_clipped: Array, otherwise: float) -> Array:
            clipped = batch.sum_per_sequence(weights * is_clipped)
            return jnp.where(totals > 0, clipped / totals, otherwise)

        return {
            "clip_ratio/low_mean": mean_of_tokens(weights, is_low),
            "clip_ratio/low_min": Least(shares(is_low, 1).min(), 1),
            "clip_ratio/high_mean": mean_of_tokens(weights, is_high),
            "clip_ratio/high_max": Greatest(shares(is_high, 0).max(), 1),
            "clip_ratio/region_mean": mean_of_tokens(weights, is_low | is_high),
        }

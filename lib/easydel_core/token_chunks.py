"""A loop over chunks of one device's tokens, for losses whose logits must never be whole."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from easydel_core.mesh import pad_axis, round_up

LOGITS_PER_CHUNK = 2**25  # on each device
MOST_TOKENS_PER_CHUNK = 4096

Carry = TypeVar("Carry")
Tokens = TypeVar("Tokens")
Result = TypeVar("Result")


class MeshAxes(NamedTuple):
    """The mesh axes that split the tokens, and those that split the table's rows."""

    tokens: tuple[str, ...]
    rows: tuple[str, ...]

    @property
    def both(self) -> tuple[str, ...]:
        """The axes that split both, along which tokens are all-gathered."""
        return tuple(axis for axis in self.tokens if axis in self.rows)

    @property
    def tokens_only(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.tokens if axis not in self.rows)

    @property
    def rows_only(self) -> tuple[str, ...]:
        return tuple(axis for axis in self.rows if axis not in self.tokens)


def chunk_size(tokens: int, rows: int, axes: MeshAxes, gathered: int | None, multiple: int) -> int:
    """Returns how many of one device's tokens go into a chunk, before the all-gather.

    Args:
      tokens: The device's tokens.
      rows: The logits that it computes for each.
      axes: How both are split.
      gathered: The tokens of a chunk after the all-gather. By default it follows `rows`.
      multiple: What those must be a multiple of.
    """
    devices = math.prod(lax.axis_size(axis) for axis in axes.both)
    if not gathered:
        gathered = min(2 ** int(math.log2(LOGITS_PER_CHUNK / rows)), MOST_TOKENS_PER_CHUNK)
    own = min(max(gathered // devices, 1), tokens)
    return round_up(own, multiple // math.gcd(multiple, devices))


def scan_chunks(
    score: Callable[[Carry, Tokens], tuple[Carry, Result]],
    skip: Callable[[Carry, Tokens], tuple[Carry, Result]],
    carry: Carry,
    tokens: Tokens,
    weights: Float[Array, "batch length"],
    size: int,
    axes: MeshAxes,
) -> tuple[Carry, Result]:
    """Moves the tokens that have weight to the front, and scans over chunks of `size` tokens.

    `tokens` and the result are trees of arrays [batch, length, ...]. A chunk in which no device
    has a token with weight goes to `skip`, and any other to `score`.
    """
    order = jnp.argsort(weights.ravel() == 0, stable=True)

    def to_chunks(array: Float[Array, "batch length *rest"]) -> Float[Array, "chunks size *rest"]:
        rest = array.shape[2:]
        ordered = array.reshape(-1, *rest)[order]
        return pad_axis(ordered, 0, size).reshape(-1, size, *rest)

    def from_chunks(array: Float[Array, "chunks size *rest"]) -> Float[Array, "batch length *rest"]:
        rest = array.shape[2:]
        return array.reshape(-1, *rest)[jnp.argsort(order)].reshape(*weights.shape, *rest)

    def step(carry: Carry, inputs: tuple[Bool[Array, ""], Tokens]) -> tuple[Carry, Result]:
        is_needed, chunk = inputs
        return lax.cond(is_needed, score, skip, carry, chunk)

    # Scoring a chunk takes collectives, so if one device needs it, all must take part.
    has_weight = (to_chunks(weights) != 0).any(-1)
    is_needed = lax.pmax(has_weight.astype(jnp.int32), axes.tokens) > 0
    carry, results = lax.scan(step, carry, (is_needed, jax.tree.map(to_chunks, tokens)))
    return carry, jax.tree.map(from_chunks, results)

"""Copies tokens into slots and adds them up again, with gathers in both directions.

Each is the other's gradient. Autodiff would use a scatter, at which a TPU is slow.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


class Slots(NamedTuple):
    """Where the copies of some items go."""

    source: Int[Array, " slots"]  # the item in each slot; any item, if the slot is empty
    of_copy: Int[Array, "copies items"]  # the slot of each copy; any slot, if it has none
    is_placed: Bool[Array, "copies items"] | None = None  # None if every copy has a slot

    @classmethod
    def sorted_by(cls, keys: Int[Array, " items"]) -> Self:
        """Gives each item one slot, in the order of their keys."""
        order = jnp.argsort(keys)
        return cls(order, jnp.argsort(order)[None])

    def reversed(self) -> "Slots":
        """Undoes an arrangement in which each item has just one slot."""
        return Slots(self.of_copy[0], self.source[None])

    def of_tokens(self, tokens: int) -> "Slots":
        """Takes items that are choices, [per_token * tokens], for copies of their tokens."""
        is_placed = None if self.is_placed is None else self.is_placed.reshape(-1, tokens)
        return Slots(self.source % tokens, self.of_copy.reshape(-1, tokens), is_placed)


@jax.custom_vjp
def spread(items: Float[Array, "items ..."], slots: Slots) -> Float[Array, "slots ..."]:
    """Fills each slot with its item."""
    return items[slots.source]


@jax.custom_vjp
def collect(values: Float[Array, "slots ..."], slots: Slots) -> Float[Array, "items ..."]:
    """Adds up each item's slots, in float32. What the empty ones hold is ignored, even NaN."""
    copies = values[slots.of_copy]
    if slots.is_placed is not None:
        is_placed = jnp.expand_dims(slots.is_placed, range(2, copies.ndim))
        copies = jnp.where(is_placed, copies, 0)
    return copies.sum(0)


spread.defvjp(
    lambda items, slots: (spread(items, slots), slots),
    lambda slots, d_values: (collect(d_values, slots), None),
)
collect.defvjp(
    lambda values, slots: (collect(values, slots), slots),
    lambda slots, d_items: (spread(d_items, slots), None),
)

"""Weights on the loss, which a row gives to its example or a chat to its messages."""

import numbers
from collections.abc import Sequence

import numpy as np

from easydel_like.data.examples import Example
from easydel_like.data.reading.row import Row

LARGEST_WEIGHT = 1e12  # so that an update's sum of them stays finite in float32


class WeightedExample(Example):
    """An example whose tokens each have a weight as a target."""

    weights: np.ndarray  # [length] float32

    def cut(self, start: int, end: int) -> Example:
        return with_weights(super().cut(start, end), self.weights[start:end])


def with_weights(example: Example, weights: np.ndarray) -> WeightedExample:
    weighted = WeightedExample(*example)
    weighted.weights = weights
    return weighted


def joined_weights(examples: Sequence[Example]) -> np.ndarray | None:
    """Returns the weights of examples that lie end to end, or None if none has any."""
    if not any(isinstance(example, WeightedExample) for example in examples):
        return None
    each = [
        x.weights if isinstance(x, WeightedExample) else np.ones(len(x.input_ids)) for x in examples
    ]
    return np.concatenate(each)


def checked_weight(value: object, name: str, row: Row) -> float:
    """Returns a weight as a float. A table's cell holds it as text."""
    try:
        weight = float(value) if isinstance(value, str | numbers.Real) else -1.0
    except (ValueError, OverflowError):
        weight = -1.0
    if not 0 <= weight <= LARGEST_WEIGHT:
        raise row.error(
            f"{name} is {value!r:.40}. Expected a number from 0 to {LARGEST_WEIGHT:.0e}."
        )
    return weight

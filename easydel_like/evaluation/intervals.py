"""95% intervals of a score, and of the difference between two scores on the same rows.

They say how much a score would vary with another draw of rows, and not with another training seed.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

UPPER_TAIL = 0.975
Z = float(special.ndtri(UPPER_TAIL))


class Interval(NamedTuple):
    """A value with its 95% interval, whose ends are None if the rows are too few to give one."""

    value: float
    low: float | None
    high: float | None


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean over independent units, which are rows or batches.

    Attributes:
      value: The mean.
      influences: How far each unit moves it. They add up to 0.
      is_counted: Whether each unit has any weight.
      outcomes: Each unit's score, if all are 0 or 1.
    """

    value: float
    influences: np.ndarray
    is_counted: np.ndarray
    outcomes: np.ndarray | None = None

    @classmethod
    def of_scores(cls, scores: ArrayLike) -> Self:
        """Returns the mean of the rows' scores. A row whose score is NaN is left out."""
        scores = np.asarray(scores, np.float64)
        return cls.of_ratio(np.where(np.isnan(scores), 0, scores), ~np.isnan(scores))

    @classmethod
    def of_ratio(cls, totals: ArrayLike, weights: ArrayLike) -> Self:
        """Returns the sum of the units' totals over the sum of their weights."""
        totals, weights = np.asarray(totals, np.float64), np.asarray(weights, np.float64)
        whole = weights.sum() or math.nan
        value = totals.sum() / whole
        is_binary = (weights == 1).all() and np.isin(totals, (0, 1)).all()
        influences = (totals - value * weights) / whole
        return cls(float(value), influences, weights != 0, totals if is_binary else None)

    @classmethod
    def of_sum(cls, terms: Iterable[tuple[float, "Estimate"]]) -> Self:
        """Returns a sum of means over the same units, each times its coefficient."""
        terms = list(terms)
        return cls(
            sum(coefficient * term.value for coefficient, term in terms),
            np.sum([coefficient * term.influences for coefficient, term in terms], axis=0),
            np.logical_or.reduce([term.is_counted for _, term in terms]),
        )

    @property
    def count(self) -> int:
        return int(self.is_counted.sum())

    @property
    def interval(self) -> Interval:
        """Wilson's interval for a share of right answers, and Student's for any other mean."""
        count = self.count
        if self.outcomes is not None:
            centre = (count * self.value + Z**2 / 2) / (count + Z**2)
            spread = math.sqrt(count * self.value * (1 - self.value) + Z**2 / 4)
            reach = Z * spread / (count + Z**2)
            return Interval(self.value, max(centre - reach, 0.0), min(centre + reach, 1.0))
        if count < 2 or not math.isfinite(self.value):
            return Interval(self.value, None, None)
        error = math.sqrt(np.square(self.influences).sum() * count / (count - 1))
        reach = float(special.stdtrit(count - 1, UPPER_TAIL)) * error
        return Interval(self.value, self.value - reach, self.value + reach)

    def minus(self, other: "Estimate") -> Interval:
        """Returns the paired difference. For two shares, the interval is Bonett and Price's."""
        if self.outcomes is None or other.outcomes is None:
            return Estimate.of_sum([(1.0, self), (-1.0, other)]).interval
        count = self.count + 2
        gained = ((self.outcomes > other.outcomes).sum() + 1) / count
        lost = ((self.outcomes < other.outcomes).sum() + 1) / count
        reach = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
        low, high = np.clip([gained - lost - reach, gained - lost + reach], -1, 1).tolist()
        return Interval(self.value - other.value, low, high)

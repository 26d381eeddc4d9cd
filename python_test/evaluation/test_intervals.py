"""The intervals are the textbook's, and hold the true value 95 times in 100."""

import itertools

import numpy as np
import pytest
from scipy import stats

from easydel_like.evaluation.intervals import Estimate, Interval

DRAWS = 2000


def holds(interval, truth):
    return interval.low <= truth <= interval.high


def outcomes(right, count):
    return Estimate.of_scores(np.arange(count) < right)


@pytest.mark.parametrize(("right", "count"), [(0, 5), (3, 10), (32, 32), (700, 1319)])
def test_a_share_has_wilsons_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert outcomes(right, count).interval == pytest.approx((right / count, *expected), abs=1e-12)


def test_other_scores_and_their_differences_have_students():
    one, other = np.random.default_rng(0).normal(size=(2, 12))
    estimate = Estimate.of_scores([*one, np.nan])
    assert estimate.count == 12
    assert estimate.interval[1:] == pytest.approx(stats.ttest_1samp(one, 0).confidence_interval())
    difference = Estimate.of_scores(one).minus(Estimate.of_scores(other))
    assert difference[1:] == pytest.approx(stats.ttest_rel(one, other).confidence_interval())


def test_one_row_gives_no_interval():
    assert Estimate.of_scores([0.5]).interval == Interval(0.5, None, None)


@pytest.mark.parametrize("count", [20, 100, 500])
def test_a_shares_interval_covers(count):
    """It is exact: every number of right answers counts by its probability."""
    intervals = [outcomes(right, count).interval for right in range(count + 1)]
    coverage = [
        stats.binom.pmf(range(count + 1), count, truth) @ [holds(x, truth) for x in intervals]
        for truth in np.linspace(0.05, 0.95, 37)
    ]
    assert min(coverage) > 0.92 and np.mean(coverage) == pytest.approx(0.95, abs=0.006)


@pytest.mark.parametrize(("gained", "lost"), [(0.02, 0.02), (0.1, 0.05), (0.3, 0.1), (0.2, 0.0)])
def test_a_paired_difference_of_shares_covers(gained, lost, count=40):
    coverage = 0.0
    for more, fewer in itertools.product(range(count + 1), repeat=2):
        if more + fewer <= count:
            one = Estimate.of_scores(np.arange(count) < more)
            other = Estimate.of_scores(np.arange(count) >= count - fewer)
            chance = stats.multinomial.pmf(
                [more, fewer, count - more - fewer], count, [gained, lost, 1 - gained - lost]
            )
            coverage += chance * holds(one.minus(other), gained - lost)
    assert coverage > 0.935 and (coverage < 0.975 or gained + lost < 0.1)


def test_a_loss_over_batches_of_unequal_size_covers_and_pairing_narrows_it():
    random = np.random.default_rng(0)
    covered = np.zeros(2)
    for _ in range(DRAWS):
        tokens = random.integers(5, 200, 40)
        losses = random.normal(2.0, 0.5, 40)
        one = Estimate.of_ratio(tokens * (losses + random.normal(-0.1, 0.05, 40)), tokens)
        other = Estimate.of_ratio(tokens * losses, tokens)
        covered += holds(other.interval, 2.0), holds(one.minus(other), -0.1)
    assert covered / DRAWS == pytest.approx([0.95, 0.95], abs=0.02)
    assert np.ptp(one.minus(other)[1:]) < np.ptp(other.interval[1:]) / 4

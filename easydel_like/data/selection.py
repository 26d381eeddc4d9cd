"""Which of the tokenised examples a run takes, and how often: filters, and mixing by weight."""

import math
from collections.abc import Sequence

import numpy as np
import xxhash

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log
from easydel_like.data.counts import DUPLICATE, IN_TEST_DATA, TOO_SHORT, Counts
from easydel_like.data.examples import Examples

MOST_MIXED_EXAMPLES = 200_000_000  # in an epoch; each takes some tens of bytes on every host


def filtered(
    examples: Examples,
    config: RunConfig,
    counts: Counts,
    test_data: Examples | None = None,
    *,
    is_block: bool = False,
) -> Examples:
    """Applies `min_sample_len` and `dataset_exact_deduplication`, and counts what they drop.

    A later block of a stream may come to nothing, and is not announced.
    """

    def keep(is_kept: np.ndarray, reason: str) -> Examples:
        if is_kept.all():
            return examples
        if not is_kept.any() and not is_block:
            raise UserError(
                f"Nothing is left of the data: all {len(examples):,} examples are {reason}. Check "
                "min_sample_len, and that test_datasets is not the training data."
            )
        dropped = len(examples) - int(is_kept.sum())
        counts.drop(reason, dropped)
        if not is_block:
            log.info("%s examples dropped: %s.", f"{dropped:,} of {len(examples):,}", reason)
        return examples.select(np.flatnonzero(is_kept))

    if config.min_sample_len:
        examples = keep(examples.lengths >= config.min_sample_len, TOO_SHORT)
    if config.dataset_exact_deduplication:
        digests = _digests(examples)
        is_first = np.zeros(len(examples), bool)
        is_first[np.unique(digests, return_index=True)[1]] = True
        examples = keep(is_first, DUPLICATE)
        if test_data is not None:
            examples = keep(~np.isin(digests[is_first], _digests(test_data)), IN_TEST_DATA)
    return examples


def _digests(examples: Examples) -> np.ndarray:
    """Returns a hash of each group's tokens, masks and extras."""
    digests = np.zeros(len(examples), "S16")
    for index in range(len(examples)):
        group = examples.group(index)
        state = xxhash.xxh3_128(repr(group.extras).encode())
        for input_ids, supervised, *_ in group.examples:
            state.update(b"%d:" % len(input_ids) + input_ids.tobytes() + supervised.tobytes())
        state.update("".join(group.examples[0].image_digests).encode())
        digests[index] = state.digest()
    return digests


def shares_of(specs: Sequence[DatasetSpec]) -> list[float] | None:
    """Returns each entry's share of the mix, or None if the entries have no weights."""
    weights = [spec.weight for spec in specs if spec.weight]
    return [weight / sum(weights) for weight in weights] if weights else None


def mixed(examples: Examples, entries: np.ndarray, config: RunConfig) -> Examples:
    """Returns the shortest epoch that holds every example, and each entry in its share.

    Args:
      examples: The training examples.
      entries: The number of each example's entry in `datasets`.
      config: The run, whose entries have weights.
    """
    shares = shares_of(config.datasets)
    assert shares is not None
    names = [spec.path or f"entry {n + 1} of datasets" for n, spec in enumerate(config.datasets)]
    members = [np.flatnonzero(entries == number) for number in range(len(shares))]
    if empty := [name for name, own in zip(names, members, strict=True) if not len(own)]:
        raise UserError(
            f"No example of {empty[0]} is left to fill its weight: all are held out, too short or "
            "duplicates. Check val_set_size and min_sample_len, or leave the entry out."
        )
    total = max(len(own) / share for own, share in zip(members, shares, strict=True))
    if total > max(MOST_MIXED_EXAMPLES, 2 * len(examples)):
        raise UserError(
            f"With these weights, an epoch that holds every example has {total:.3g} of them. Give "
            "the largest data set more weight, or take a part of it with split: 'train[:1%]'."
        )
    random = np.random.RandomState([config.seed, len(shares)])
    taken = []
    places = []
    for name, own, share in zip(names, members, shares, strict=True):
        count = round(total * share)
        taken.append(np.resize(random.permutation(own) if config.shuffle else own, count))
        places.append((np.arange(count) + 0.5) / count)  # spread evenly, for a run with no shuffle
        log.info(
            "%s is %.1f%% of the mix, and an epoch takes each of its %s examples %.3g time(s).",
            name,
            100 * share,
            f"{len(own):,}",
            count / len(own),
        )
    order = np.argsort(np.concatenate(places), kind="stable")
    return examples.select(np.concatenate(taken)[order])


def rows_needed_of(specs: Sequence[DatasetSpec], rows_needed: int | None) -> list[int | None]:
    """Returns how many of a run's rows each entry has to fill, if it is a stream."""
    shares = shares_of(specs)
    if shares is None or rows_needed is None:
        return [rows_needed] * len(specs)
    return [math.ceil(rows_needed * share) for share in shares]

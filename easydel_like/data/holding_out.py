"""Keeps what is evaluated apart from what is trained on, by the rows that both came from."""

import math

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.data.counts import IN_TEST_DATA, Counts
from easydel_like.data.examples import Examples


def held_out_count(total: int, val_set_size: float) -> int:
    """Returns how many of `total` rows are held out. A size below 1 is a share."""
    if val_set_size >= 1:
        return int(val_set_size)
    return math.ceil(round(total * val_set_size, 6))


def hold_out(examples: Examples, config: RunConfig) -> tuple[Examples, Examples]:
    """Returns the examples to train on, and those of the last rows of the shuffled data."""
    if config.data_version == 1:
        row_of = firsts = np.arange(len(examples))
    else:
        _, firsts, inverse = np.unique(examples.origins, return_index=True, return_inverse=True)
        firsts, row_of = np.unique(firsts[inverse], return_inverse=True)
    total = len(firsts)
    held = max(held_out_count(total, config.val_set_size), 1)
    if held >= total:
        raise UserError(
            f"val_set_size takes {held:,} of the data's {total:,} different rows, and leaves none "
            "to train on. Lower it, or give test_datasets."
        )
    order = np.arange(total)
    if config.shuffle:
        order = np.random.RandomState(config.seed).permutation(total)
    if config.data_version > 1:
        # A token file gives its end, since a stretch amid it shares documents with its neighbours.
        places = np.argsort(examples.part_numbers[firsts][order], kind="stable")
        is_of_file = examples.is_of_one_text[firsts]
        order[places[is_of_file]] = np.flatnonzero(is_of_file)
    is_held = np.isin(row_of, order[-held:])
    return examples.select(np.flatnonzero(~is_held)), examples.select(np.flatnonzero(is_held))


def without_test_rows(examples: Examples, test: Examples, counts: Counts) -> Examples:
    """Drops the training examples whose rows the test data has. Refuses to drop a whole source."""
    is_seen = np.isin(examples.origins, test.origins)
    if not is_seen.any():
        return examples
    parts = examples.part_numbers
    if not np.isin(parts, parts[~is_seen]).all():
        raise UserError(
            "test_datasets has every row of a source in datasets, and what is trained on cannot "
            "also be a test. Give each its own file or split, as in split: 'train[:90%]' and "
            "'train[90%:]', or set val_set_size instead."
        )
    counts.drop(IN_TEST_DATA, int(is_seen.sum()))
    log.warning(
        "%s of %s examples are not trained on, since test_datasets has their rows.",
        f"{is_seen.sum():,}",
        f"{len(examples):,}",
    )
    return examples.select(np.flatnonzero(~is_seen))

"""Chooses the rows in which an update's pairs cost the least.

Pairs are long and few, so rows as long as the longest one would often be half empty. And where all
prompts start alike, as with a system prompt or worked examples, a row may hold that prefix once.
"""

import math
from typing import NamedTuple

import numpy as np

from easydel_like.batching.packing import LENGTH_MULTIPLE, best_fit, row_length_for
from easydel_like.data.examples import Examples


class PairRows(NamedTuple):
    """One way to lay pairs out.

    With a `prefix`, every pair after a row's first leaves out that many tokens.
    """

    lengths: np.ndarray  # of each pair, apart from the prefix
    prefix: int
    length: int  # of a row
    mean_rows: float  # in an update's micro-batches that are not empty


def cheapest_rows(
    examples: Examples,
    shared_lengths: np.ndarray | None,
    updates: list[np.ndarray],
    *,
    limit: int,
    rows_per_micro_batch: int,
    data_shards: int,
) -> PairRows:
    """Returns the layout with the fewest positions.

    Args:
      examples: The pairs.
      shared_lengths: The tokens that each one's answers can share, if the model allows it.
      updates: The pairs of some updates, on which the layouts are tried.
      limit: The longest row.
      rows_per_micro_batch: The most that run at once.
      data_shards: What their number must be a multiple of.
    """

    def tried(lengths: np.ndarray, prefix: int, length: int) -> PairRows:
        longest_first = (sorted(lengths[pairs].tolist(), reverse=True) for pairs in updates)
        rows = np.array([1 + max(best_fit(each, length - prefix)) for each in longest_first])
        most_per_shard = math.ceil(rows.max() / data_shards)
        micro_batches = math.ceil(most_per_shard / math.ceil(rows_per_micro_batch / data_shards))
        in_each = math.ceil(most_per_shard / micro_batches) * data_shards
        return PairRows(lengths, prefix, length, np.ceil(rows / in_each).mean() * in_each)

    by_prefix = {0: examples.lengths}
    if shared_lengths is not None:
        by_prefix[0] = examples.lengths - (examples.layout.size - 1) * shared_lengths
        # The placeholders of different images are the same tokens.
        if not examples.has_images and (prefix := _common_prefix(examples, shared_lengths)):
            by_prefix[prefix] = by_prefix[0] - prefix
    layouts = []
    for prefix, lengths in by_prefix.items():
        shortest = min(row_length_for(prefix + int(lengths.max())), limit)
        longest = min(2 * shortest, limit)
        for length in [*range(shortest, longest, LENGTH_MULTIPLE), longest]:
            layouts.append(tried(lengths, prefix, length))
    return min(layouts, key=lambda rows: rows.length * rows.mean_rows)


def _common_prefix(examples: Examples, shared_lengths: np.ndarray) -> int:
    """Counts the unscored tokens that all prompts start with, or gives 0 if they are too few."""
    prefix = examples[0].input_ids[: shared_lengths.min()]
    # A template's few opening tokens are not worth a second gap in every mask.
    least = shared_lengths.mean() / 2
    for index in range(len(examples)):
        if len(prefix) <= least:
            return 0
        ids, supervised, *_ = examples[index]
        ends = (ids[: len(prefix)] != prefix) | supervised[1 : len(prefix) + 1]
        prefix = prefix[: ends.argmax()] if ends.any() else prefix
    return len(prefix) if len(prefix) > least else 0

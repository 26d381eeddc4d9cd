import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.data_helpers import rows_of
from easydel_like.batching.batches import Batches
from easydel_like.batching.packing import pack
from easydel_like.data import Examples

MODES = [(True, False), (False, True), (False, False)]


def batches_of(
    examples, sequence_len=128, rows=3, packing=False, padded=False, shuffle=True, seed=0
):
    return Batches(
        examples,
        sequence_len=sequence_len,
        rows_per_update=rows,
        packing=packing,
        pad_to_sequence_len=padded,
        shuffle=shuffle,
        seed=seed,
    )


def numbered(lengths):
    """Every token of example n is n + 1."""
    return Examples.from_lists(
        [([n + 1] * length, [True] * length) for n, length in enumerate(lengths)]
    )


def members(batch):
    """The number and the length of each example."""
    return [
        (int(ids[segments == segment][0]) - 1, int((segments == segment).sum()))
        for ids, segments in zip(batch.input_ids, batch.segment_ids, strict=True)
        for segment in range(1, segments.max() + 1)
    ]


def test_eos_that_doubles_as_padding_is_trained_once_a_row():
    examples = Examples.from_lists([([5, 6, 2], [1, 1, 1]), ([5, 2], [1, 1])])
    batch = rows_of(
        batches_of(examples, sequence_len=4, padded=True, shuffle=False), 0, [0, 1, 2], 4
    )
    assert batch.labels.tolist() == [[-100, 6, 2, -100], [-100, 2, -100, -100], [-100] * 4]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 0], [1, 1, 0, 0], [0] * 4]


def test_packed_examples_have_their_own_segments_and_no_loss_across_the_seam():
    examples = Examples.from_lists([([3, 4, 5], [1, 0, 1]), ([6, 7], [1, 1])])
    batch = rows_of(batches_of(examples, sequence_len=5, packing=True), 0, [0], 6)
    assert [array.tolist() for array in batch[:3]] == [
        [[3, 4, 5, 6, 7, 0]],
        [[-100, -100, 5, -100, 7, -100]],
        [[1, 1, 1, 2, 2, 0]],
    ]
    assert {array.dtype for array in batch[:3]} == {np.dtype(np.int32)}


@pytest.mark.parametrize(("packing", "padded"), MODES)
@given(
    lengths=st.lists(st.integers(1, 128), min_size=1, max_size=30),
    rows=st.integers(1, 8),
    shuffle=st.booleans(),
)
def test_each_epoch_holds_every_example_once_within_the_shape(
    packing, padded, lengths, rows, shuffle
):
    batches = batches_of(numbered(lengths), 128, rows, packing, padded, shuffle)
    steps = batches.steps_per_epoch
    height, length = batches.shape(3 * steps)
    updates = [rows_of(batches, step, range(height), length) for step in range(3 * steps)]
    for epoch in range(3):
        seen = [
            member
            for update in updates[epoch * steps : (epoch + 1) * steps]
            for member in members(update)
        ]
        assert sorted(seen) == list(enumerate(lengths))
    assert [batches.examples_in(step) for step in range(3 * steps)] == [
        len(members(update)) for update in updates
    ]
    if not packing and not padded:
        assert any(update.segment_ids[-1].any() for update in updates), "a row that no update needs"
        assert length == (64 if max(lengths) <= 64 else 128)


@pytest.mark.parametrize("shuffle", [False, True])
def test_sharing_rows_keeps_each_updates_examples(shuffle):
    examples = numbered([9, 30, 5, 60, 22, 8, 41])
    shared, padded = (
        batches_of(examples, padded=padded, shuffle=shuffle) for padded in (False, True)
    )
    for step in range(7):
        assert sorted(members(rows_of(shared, step, range(3), 64))) == sorted(
            members(rows_of(padded, step, range(3), 128))
        )
    if not shuffle:
        assert members(rows_of(padded, 4, range(3), 128)) == [(3, 60), (4, 22), (5, 8)]
        assert (shared.shape(1), shared.shape(2)) == ((1, 64), (2, 64))


@pytest.mark.parametrize(("packing", "padded"), MODES)
def test_hosts_and_resumed_runs_see_the_same_rows(packing, padded):
    examples = numbered(range(30, 70))

    def fresh(seed=5):
        return batches_of(examples, rows=4, packing=packing, padded=padded, seed=seed)

    unbroken = fresh()
    whole = [rows_of(unbroken, step, range(4), 128).input_ids for step in range(25)]
    halves = [rows_of(fresh(), 23, numbers, 128).input_ids for numbers in ([0, 1], [2, 3])]
    assert np.array_equal(np.concatenate(halves), whole[23])
    assert not np.array_equal(whole[0], whole[unbroken.steps_per_epoch])
    assert not np.array_equal(whole[0], rows_of(fresh(seed=6), 0, range(4), 128).input_ids)


def test_unshuffled_packed_rows_follow_their_earliest_example():
    batches = batches_of(numbered([2, 5, 8, 5]), sequence_len=10, packing=True, shuffle=False)
    assert members(rows_of(batches, 0, range(3), 10)) == [(0, 2), (2, 8), (1, 5), (3, 5)]
    assert batches.efficiency == 1


@given(st.lists(st.integers(1, 20), max_size=40))
def test_packing_is_best_fit_decreasing(lengths):
    loads = []
    for length in sorted(lengths, reverse=True):
        fitting = [load for load in loads if load + length <= 20]
        if fitting:
            loads.remove(max(fitting))
        loads.append(max(fitting, default=0) + length)
    packed = pack(np.array(lengths, np.int32), 20)
    assert sorted(
        sum(lengths[i] for i in packed.row(row)) for row in range(packed.row_count)
    ) == sorted(loads)


def test_a_million_examples_pack_tightly_in_seconds():
    lengths = np.random.default_rng(0).lognormal(5.1, 0.4, 1_000_000).clip(2, 2048).astype(np.int32)
    started = time.process_time()
    rows = pack(lengths, 2048).row_count
    assert time.process_time() - started < 20
    assert lengths.sum() / (rows * 2048) > 0.97

"""Weights on rows and messages, mixing by weight, and dropping duplicates."""

import itertools
from collections import Counter

import numpy as np
import pytest

from data.data_helpers import changed, dialogue, learnt, rows_of, run, write_rows
from easydel_like import UserError
from easydel_like.batching.batches import Batches


def weighted_parts(rows, entry=None, **settings):
    """The supervised stretches with their weights, as a packed batch hands them to the loss."""
    data, tokenizer = run(rows, entry=entry, **settings)
    options = {"packing": True, "pad_to_sequence_len": True, "shuffle": False, "seed": 0}
    batch = rows_of(
        Batches(data.train, sequence_len=512, rows_per_update=1, **options), 0, [0], 512
    )
    weights = batch.extras["target_weight"][0, :-1] * (batch.labels[0, 1:] >= 0)
    runs = itertools.groupby(zip(batch.input_ids[0, 1:], weights, strict=True), lambda x: x[1])
    return sorted((tokenizer.decode([id for id, _ in run]), w) for w, run in runs if w)


def test_a_rows_weight_multiplies_those_of_its_messages():
    chat = changed(dialogue("a", "b", "c", "d"), 1, weight=0.25) | {"system": "s", "w": "2"}
    rows = [dialogue("e", "f") | {"w": 1}, chat, dialogue("g", "h") | {"w": 0}]
    expected = [("b<close>", 0.5), ("d<close>", 2), ("f<close>", 1)]
    assert weighted_parts(rows, {"field_weight": "w"}) == expected


def test_weights_follow_a_cut_and_come_back_from_the_cache(tmp_path):
    chat = changed(dialogue("a" * 50, "b", "c", "d"), 3, weight=3)
    path = write_rows(tmp_path / "chats.jsonl", [chat])
    keys = {"sequence_len": 40, "excess_length_strategy": "truncate_start"}
    for _ in range(2):
        parts = weighted_parts(path, dataset_prepared_path=str(tmp_path / "cache"), **keys)
        assert parts == [("b<close>", 1), ("d<close>", 3)]


def test_a_late_weight_leaves_earlier_rows_at_one_and_changes_the_fingerprint():
    def train(weight):
        rows = [{"input_ids": [1, 2], "w": weight if n == 1200 else 1} for n in range(2100)]
        return run(rows, entry={"field_weight": "w"})[0].train

    examples = train(4)
    assert [examples[n].weights[1] for n in (0, 1199, 1200, 1201, 2099)] == [1, 1, 4, 1, 1]
    plain = run([{"input_ids": [1, 2]}] * 2100)[0].train
    assert train(1).fingerprint == plain.fingerprint != examples.fingerprint


@pytest.mark.parametrize("weight", [-1, float("nan"), "heavy", [1]])
def test_a_weight_that_is_none_names_its_row(weight):
    with pytest.raises(UserError, match=r"row 1: w is .* Expected a number"):
        run([{"text": "a", "w": weight}], entry={"field_weight": "w"})
    with pytest.raises(UserError, match=r"row 1, message 2: its weight is"):
        run([changed(dialogue("a", "b"), 1, weight=weight)])


def entry(kind, count, **keys):
    return {"data": [{"input_ids": [kind, 10 + n]} for n in range(count)], **keys}


def ids(examples):
    return [tuple(example.input_ids.tolist()) for example in examples]


def test_a_mix_has_its_shares_and_every_example_and_holds_out_first():
    entries = [entry(1, 90, weight=0.6), entry(2, 10, weight=0.4)]
    data, _ = run([], datasets=entries, val_set_size=20)
    train, held_out = ids(data.train), ids(data.eval)
    assert np.mean([kind == 1 for kind, _, *_ in train]) == pytest.approx(0.6, abs=0.01)
    assert len({*train, *held_out}) == 100 and not {*train} & {*held_out}
    repeats = {kind: {n for x, n in Counter(train).items() if x[0] == kind} for kind in (1, 2)}
    assert repeats[1] == {1} and max(repeats[2]) - min(repeats[2]) <= 1


def test_without_shuffling_entries_take_turns():
    data, _ = run([], datasets=[entry(1, 4, weight=2), entry(2, 1, weight=1)], shuffle=False)
    assert ids(data.train) == [(1, 10), (2, 10), (1, 11), (1, 12), (2, 10), (1, 13)]
    with pytest.raises(UserError, match="Only some entries"):
        run([], datasets=[entry(1, 4, weight=2), entry(2, 1)])


def test_duplicates_go_across_entries_and_the_test_data_stays():
    other_mask = {"data": [{"input_ids": [1, 2, 3], "labels": [-100, x, 3]} for x in (2, -100)]}
    keys = {"datasets": [entry(1, 3), entry(1, 4), other_mask], "test_datasets": [entry(1, 1)]}
    data, _ = run([], dataset_exact_deduplication=True, **keys)
    assert ids(data.train) == [(1, 11), (1, 12), (1, 13), (1, 2, 3), (1, 2, 3)]
    assert ids(data.eval) == [(1, 10)]
    assert data.counts.dropped == {"the same as an earlier one": 3, "also in test_datasets": 1}
    assert len(run([], **keys)[0].train) == 7


def test_short_examples_are_dropped_on_request():
    assert learnt([{"text": "a"}, {"text": "ab"}], min_sample_len=4) == ["<bos>⟦ab<eos>⟧"]
    with pytest.raises(UserError, match="shorter than min_sample_len"):
        run([{"text": "a"}], min_sample_len=4)

import logging

import numpy as np
import pytest

from data.data_helpers import (
    dialogue,
    make_tokenizer,
    marked,
    rows_of,
    run,
    template_with,
    write_rows,
)
from easydel_core.errors import UserError
from easydel_like.batching.batches import Batches
from easydel_like.data import Group


def pair(row):
    sequences = [{"input_ids": row["chosen"]}, {"input_ids": row["rejected"]}]
    return Group(sequences, {"weight": row["weight"], "bonus": -row["weight"]})


def pair_row(chosen, rejected, weight=1.0):
    return {"chosen": list(chosen), "rejected": list(rejected), "weight": weight}


def weighted(row):
    return Group([row], {"weight": row["weight"]})


def ids_of(examples):
    return [
        [sequence.input_ids.tolist() for sequence in examples.group(index).examples]
        for index in range(len(examples))
    ]


def batches_of(examples, **options):
    defaults = {"sequence_len": 12, "rows_per_update": 2, "packing": True, "shuffle": False}
    return Batches(examples, **defaults | options, pad_to_sequence_len=False, seed=0)


def test_a_row_holds_whole_groups_with_a_segment_for_each_sequence():
    rows = [pair_row([1, 2, 3], [4, 5], 0.5), pair_row([6, 7], [8, 9, 10], 2)]
    train = run(rows, group_of=pair)[0].train
    batches = batches_of(train)
    batch = rows_of(batches, 0, [0, 1], 12)
    assert train.layout.size == 2
    assert train.layout.extra_names == ("bonus", "weight")
    assert batch.input_ids[0].tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 0]
    assert batch.segment_ids[0].tolist() == [1, 1, 1, 2, 2, 3, 3, 4, 4, 4, 0, 0]
    assert batch.labels[0].tolist() == [-100, 2, 3, -100, 5, -100, 7, -100, 9, 10, -100, -100]
    assert batch.extras["weight"].tolist() == [[0.5] * 5 + [2] * 5 + [0] * 2, [0] * 12]
    assert np.array_equal(batch.extras["bonus"], -batch.extras["weight"])
    assert batch.extras["weight"].dtype == np.float32
    assert (len(train), batches.examples_in(0)) == (2, 2)
    assert [x.input_ids.tolist() for x in train.group(1).examples] == [[6, 7], [8, 9, 10]]


@pytest.mark.parametrize("packing", [False, True])
def test_groups_stay_whole_through_entries_holding_out_and_shuffling(packing):
    rows = [pair_row([n] * (2 + n % 3), [n + 100] * (2 + n % 2), n) for n in range(1, 21)]
    entries = [{"data": rows[:7]}, {"data": rows[7:]}]
    data, _ = run([], group_of=pair, datasets=entries, val_set_size=5)
    assert (len(data.train), len(data.eval)) == (15, 5)
    seen = []
    for examples in (data.train, data.eval):
        batches = batches_of(examples, packing=packing, shuffle=True)
        for step in range(batches.steps_per_epoch):
            batch = rows_of(batches, step, range(2), 12)
            for row, segments in enumerate(batch.segment_ids):
                for first in range(1, segments.max(), 2):
                    chosen = batch.input_ids[row, segments == first]
                    rejected = batch.input_ids[row, segments == first + 1]
                    in_group = np.isin(segments, [first, first + 1])
                    [weight] = set(batch.extras["weight"][row, in_group])
                    seen.append(pair_row(chosen, rejected, weight))
    assert sorted(seen, key=lambda row: row["weight"]) == rows


def test_each_sequence_has_its_own_shape_and_mask():
    def mixed(row):
        return Group([dialogue(row["q"], row["a"]), {"prompt": row["q"], "completion": "x"}])

    data, tokenizer = run([{"q": "q", "a": "a"}], group_of=mixed)
    assert [marked(sequence, tokenizer) for sequence in data.train.group(0).examples] == [
        "<bos><open>user:q<close>\n<open>assistant:⟦a<close>⟧\n",
        "<bos>q⟦x<eos>⟧",
    ]


def test_only_groups_and_numbers_change_the_fingerprint():
    def fingerprint(group_of, weight=1):
        return run([{"input_ids": [1, 2, 3], "weight": weight}], group_of=group_of)[0].fingerprint

    assert fingerprint(lambda row: Group([row])) == fingerprint(None)
    assert len({fingerprint(None), fingerprint(weighted), fingerprint(weighted, 2)}) == 3
    assert rows_of(batches_of(run([{"text": "a"}])[0].train), 0, [0], 12).extras == {}


def test_a_group_goes_with_any_of_its_sequences():
    rows = [pair_row([1, 2], []), pair_row([1], [2, 3]), pair_row(range(5), range(4))]
    data, _ = run([*rows, pair_row([1, 2], [3, 4], 7)], group_of=pair, sequence_len=8)
    assert ids_of(data.train) == [[[1, 2], [3, 4]]]
    assert data.train.group(0).extras == {"bonus": -7, "weight": 7}
    assert data.counts.read == 4
    assert data.counts.dropped == {
        "empty": 1,
        "with nothing supervised": 1,
        "longer than sequence_len": 1,
    }


def test_truncation_cuts_the_longest_sequences_first():
    rows = [pair_row(range(9), range(2)), pair_row(range(5), range(9))]
    data, _ = run(rows, group_of=pair, sequence_len=8, excess_length_strategy="truncate")
    assert ids_of(data.train) == [[[0, 1, 2, 3, 4, 5], [0, 1]], [[0, 1, 2, 3], [0, 1, 2, 3]]]
    assert data.counts.truncated == 2


@pytest.mark.parametrize("strategy", ["raise", "truncate_start"])
def test_other_strategies_refuse_a_long_group(strategy):
    rows = [pair_row(range(5), range(4))]
    with pytest.raises(UserError, match="row 1 has 9 tokens in its 2 sequences"):
        run(rows, group_of=pair, sequence_len=8, excess_length_strategy=strategy)


def test_only_a_lone_sequence_may_give_several_examples():
    rows = [{"text": "abcdefghij", "weight": 3}]
    options = {"entry": {"split_long_text": True}, "sequence_len": 4}
    train = run(rows, group_of=weighted, **options)[0].train
    assert [train.group(index).extras for index in range(len(train))] == [{"weight": 3}] * 3
    with pytest.raises(UserError, match=r"row 1: .* split_long_text: false"):
        run(rows, group_of=lambda row: Group([row, row]), **options)

    last_reasoning = "{% if loop.last %}{{ turn.reasoning_content }}{% endif %}{{ turn.content }}"
    tokenizer = make_tokenizer(template_with(last_reasoning))
    chat = dialogue("q", "a", "r", "b") | {"weight": 2}
    for answer in chat["messages"][1::2]:
        answer["reasoning_content"] = "think"
    train = run([chat], tokenizer, group_of=weighted)[0].train
    assert [train.group(index).extras for index in range(len(train))] == [{"weight": 2}] * 2
    with pytest.raises(UserError, match="row 1: sequence 1 of its group gives 2 examples"):
        run([chat], tokenizer, group_of=lambda row: Group([row, row]))


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda row: Group([row, row], {"w": 1}), "has 2 sequences .* row 1 has 1 sequence"),
        (lambda row: Group([row]), "no numbers, but .* the numbers w"),
        (lambda row: Group([row], {"w": float("nan")}), "'w' is nan"),
        (lambda row: Group([row], {"w": 1e39}), "not finite in float32"),
        (lambda row: Group([row], {"w": "1"}), r"float\(\)"),
        (lambda row: Group([], {"w": 1}), "Return a Group"),
        (lambda row: Group(row, {"w": 1}), "Return a Group"),
        (lambda row: [row], "Return a Group"),
        (lambda row: row["missing"], r"KeyError\('missing'\)"),
    ],
)
def test_a_bad_group_is_refused_with_its_row(second, message):
    def group_of(row):
        return Group([row], {"w": np.float32(1)}) if row["text"] == "a" else second(row)

    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        run([{"text": "a"}, {"text": "b"}], group_of=group_of)


def test_evaluation_data_must_have_the_same_groups():
    def group_of(row):
        return Group([row] * len(row["text"]))

    with pytest.raises(UserError, match="has 2 sequences"):
        run([{"text": "a"}], group_of=group_of, test_datasets=[{"data": [{"text": "bb"}]}])


@pytest.mark.parametrize(
    "group_of",
    [
        weighted,
        lambda row: Group([dict(row)], {"weight": row.get("Weight")}),
        lambda row: Group([{"text": row["text"]}] * 2, {"weight": row.pop("weight")}),
    ],
)
def test_only_columns_that_nothing_reads_are_reported(group_of, caplog):
    run([{"text": "a", "weight": 2, "source": "web"}], group_of=group_of)
    assert "the column 'source', in 1 row" in caplog.text
    assert "'weight'" not in caplog.text
    assert "'text'" not in caplog.text


def test_groups_are_not_cached_and_token_files_have_none(tmp_path, caplog):
    caplog.set_level(logging.INFO, "easydel_like")
    path = write_rows(tmp_path / "rows.jsonl", [{"text": "a", "weight": 2}])
    run(path, group_of=weighted, dataset_prepared_path=str(tmp_path / "cache"))
    assert "are not kept" in caplog.text
    assert not list((tmp_path / "cache").iterdir())
    np.save(tmp_path / "tokens.npy", np.arange(64))
    with pytest.raises(UserError, match="no rows to read as prompts, answers or groups"):
        run(tmp_path / "tokens.npy", group_of=weighted)

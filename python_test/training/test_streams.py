"""Data that is read while training goes on."""

import itertools
import os
import signal
import threading
from collections import Counter

import datasets
import numpy as np
import pytest

import easydel_like
from easydel_like import Trainer, UserError
from easydel_like.reporting.metrics_file import read_metrics
from support import LORA, figures, job_keys, tensors_in, write_model, write_rows

BLOCK = 20


def row(number):
    """Its first two ids spell its number."""
    return {"input_ids": [number // 200, number % 200, *[7] * (number % 11)]}


def endless():
    return map(row, itertools.count())


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("streams") / "base", num_hidden_layers=1)


@pytest.fixture
def keys(base, tmp_path):
    return job_keys(tmp_path, base, **LORA, streaming_buffer_size=BLOCK, shuffle=True, max_steps=12)


def batches_of(keys, data, **changes):
    entries = data if isinstance(data, list) else [{"data": data}]
    batches = Trainer(keys, datasets=entries, **changes).batches
    batches.go_to(0, None)
    return batches


def numbers(batches, steps):
    """Returns the numbers of the rows in each step."""
    updates = map(batches.update, steps)
    groups = (map(x.group_at, sorted(itertools.chain(*x.rows))) for x in updates)
    return [[int(x.examples[0].input_ids[:2] @ [200, 1]) for x in each] for each in groups]


def test_each_block_is_shuffled_in_its_own_way_and_gives_each_row_once(keys):
    order = np.reshape(numbers(batches_of(keys, endless()), range(10)), (4, BLOCK))
    np.testing.assert_array_equal(np.sort(order), np.arange(80).reshape(4, BLOCK))
    assert len({tuple(block % BLOCK) for block in order}) == 4


@pytest.mark.parametrize("packing", [False, True])
def test_the_order_depends_on_neither_the_length_nor_the_mesh(keys, packing):
    keys["sample_packing"] = packing
    other = batches_of(keys, endless(), max_steps=10**6, sharding_array=[1, 2, 4, 1])
    order = numbers(batches_of(keys, endless()), range(5))
    assert order == numbers(other, range(5))
    assert (min(map(len, order)) > 16) == packing


def test_a_stream_is_read_one_block_ahead(keys):
    read = itertools.count()
    numbers(batches_of(keys, map(row, read), max_steps=10**6), range(3))
    assert 2 * BLOCK <= next(read) <= 3 * BLOCK


def test_held_out_rows_are_in_no_block_of_any_epoch(keys, tmp_path):
    path = write_rows(tmp_path / "fifty.jsonl", map(row, range(50)))
    trainer = Trainer(keys, datasets=[{"path": path, "streaming": True}], val_set_size=2)
    trainer.batches.go_to(0, None)
    held = {int(example.input_ids[1]) for example in trainer.data.eval}
    seen = Counter(itertools.chain(*numbers(trainer.batches, range(12))))
    assert len(held) == 2 and seen == dict.fromkeys(set(range(50)) - held, 2)


def test_weights_share_out_each_block_and_repeat_a_short_entry(keys):
    short = (row(1000 + n) for n in range(3))
    entries = [{"data": endless(), "weight": 3}, {"data": short, "weight": 1}]
    order = np.reshape(numbers(batches_of(keys, entries), range(5)), (2, BLOCK))
    assert (order >= 1000).sum(1).tolist() == [5, 5]
    assert sorted(order[order < 1000]) == list(range(30))


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_an_iterable_dataset_goes_on_from_its_state_or_else_skips(keys, is_shuffled):
    read = []
    table = datasets.Dataset.from_list([row(n) for n in range(400)]).to_iterable_dataset(20)
    data = table.shuffle(seed=0, buffer_size=30) if is_shuffled else table
    data = data.map(lambda each: read.append(1) or each)
    keys["max_steps"] = 32
    first = batches_of(keys, data)
    numbers(first, range(31))
    place = first.place(31)
    expected = numbers(first, [31])
    read.clear()
    second = batches_of(keys, data)
    second.go_to(31, place)
    assert numbers(second, [31]) == expected
    assert (len(read) < 4 * BLOCK) != is_shuffled


def test_a_resume_tokenises_only_its_own_block_and_refuses_other_rows(keys):
    formatted = []
    entry = {"formatting_func": lambda each: formatted.append(each) or each["text"]}

    def texts(changed=None):
        rows = ({"text": f"{n}{'!' * (n == changed)}"} for n in itertools.count())
        return batches_of(keys, [entry | {"data": rows}])

    first = texts()
    numbers(first, range(12))
    formatted.clear()
    texts().go_to(12, first.place(12))
    assert len(formatted) == 2 * BLOCK  # the first block, and the fifth
    with pytest.raises(UserError, match="After 80 rows, the stream gives other tokens"):
        texts(changed=85).go_to(12, first.place(12))


def test_a_late_bad_row_is_dropped_counted_and_named_once(keys, messages):
    rows = ({"input_ids": "bad"} if n in (25, 45) else row(n) for n in itertools.count())
    batches = batches_of(keys, rows)
    metrics = [batches.update(step).metrics for step in range(6)]
    assert metrics[-1] == {"rows_read": 60, "rows_dropped": 2}
    assert messages.text.count("that could not be read. The first is the given data, row 26") == 1


def test_a_stream_whose_rows_are_all_dropped_ends(keys, monkeypatch):
    monkeypatch.setattr("easydel_like.data.streams.MOST_ROWS_DROPPED_ON_END", 60)
    rows = itertools.chain(map(row, range(BLOCK)), itertools.repeat({"input_ids": [1] * 99}))
    with pytest.raises(UserError, match=r"no example in its next 60 rows.*longer than"):
        numbers(batches_of(keys, rows), range(3))


def test_a_run_equals_the_stored_one_and_survives_its_streams_end(keys, tmp_path):
    keys |= {"shuffle": False, "max_steps": 8, "save_strategy": "end"}
    rows = [row(n) for n in range(32)]
    stored = easydel_like.train(keys, datasets=[{"data": rows}], output_dir=str(tmp_path / "twin"))
    with pytest.raises(UserError, match=r"cannot be read again.*saved in .*checkpoint-4"):
        easydel_like.train(keys, datasets=[{"data": iter(rows)}])
    again = [{"data": lambda: iter(rows)}]
    easydel_like.train(keys, datasets=again, auto_resume_from_checkpoints=True)
    for name in ("loss", "grad_norm", "tokens"):
        streamed = figures(read_metrics(tmp_path / "out"), name)
        np.testing.assert_allclose(streamed, figures(stored.history, name), rtol=1e-5)
    assert tensors_in(tmp_path / "out")


def test_a_signal_is_answered_while_the_stream_hangs(keys):
    is_training, released = threading.Event(), threading.Event()

    def hanging():
        yield from map(row, range(BLOCK))
        is_training.wait(60)
        os.kill(os.getpid(), signal.SIGTERM)
        released.wait(60)

    class Start(easydel_like.Callback):
        def on_step(self, run):
            threading.Timer(0.5, is_training.set).start()

    keys |= {"shuffle": False, "max_steps": 8, "save_strategy": "end"}
    with pytest.raises(easydel_like.TrainingInterrupted) as stopped:
        easydel_like.train(keys, datasets=[{"data": hanging()}], callbacks=[Start()])
    released.set()
    assert stopped.value.result.checkpoint.endswith("checkpoint-2")


def answers(n):
    return {"prompt": f"Say {n}:", "chosen": "a" * (1 + n % 5), "rejected": "b" * (1 + n % 3)}


METHODS = {
    "dpo": ({}, answers),
    "kto": (
        {},
        lambda n: {"prompt": f"Say {n}:", "completion": "ab"[n % 2] * n, "label": n % 3 > 0},
    ),
    "grpo": (
        {
            "reward_funcs": ["online.judges.low_ids"],
            "num_generations": 2,
            "num_iterations": 2,
            "max_completion_length": 4,
        },
        lambda n: {"prompt": f"Say {n}:"},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_each_method_trains_on_a_stream_as_on_stored_rows(keys, tmp_path, method):
    settings, make = METHODS[method]
    keys |= settings | {"rl": method, "shuffle": False, "max_steps": 3, "streaming_buffer_size": 5}
    keys |= {"sequence_len": 40, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 3}
    rows = [make(n) for n in range(24)]
    stored = easydel_like.train(keys, datasets=[{"data": rows}], output_dir=str(tmp_path / "twin"))
    trainer = Trainer(keys, datasets=[{"data": map(make, itertools.count())}])
    whole = trainer.train()
    resumed = easydel_like.train(
        keys,
        datasets=[{"data": map(make, itertools.count())}],
        resume_from_checkpoint=str(tmp_path / "out/checkpoint-1"),
    )
    for name in ("loss", "grad_norm"):
        assert figures(resumed.history, name) == figures(whole.history, name)
        np.testing.assert_allclose(
            figures(whole.history, name), figures(stored.history, name), rtol=1e-4, atol=1e-6
        )


def test_what_needs_all_rows_at_once_is_refused(keys):
    keys |= {"rl": "dpo", "precompute_ref_log_probs": True}
    with pytest.raises(UserError, match="Remove it, or store the data"):
        easydel_like.train(keys, datasets=[{"data": map(answers, itertools.count())}])

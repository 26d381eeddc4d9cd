"""Rows from a bucket, and rows that other processes tokenise."""

import gzip
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from data.data_helpers import run
from easydel_like import UserError
from easydel_like.data import spreading, tokenizing, workers
from support import write_rows
from training.fake_bucket import bucket

ROWS = [{"prompt": f"q{n}", "completion": "a" * (n % 40), "id": n} for n in range(60)]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture
def folder():
    with bucket() as (folder, _):
        (folder / "train/0.jsonl").write_bytes(jsonl(ROWS[:20]))
        (folder / "train/1.jsonl.gz").write_bytes(gzip.compress(jsonl(ROWS[20:40])))
        with (folder / "train/2.parquet").open("wb") as file:
            parquet.write_table(pa.Table.from_pylist(ROWS[40:]), file)
        (folder / "test.jsonl").write_bytes(jsonl(ROWS[1:3]))
        yield folder


@pytest.mark.parametrize(
    ("path", "entry", "rows"),
    [
        ("/train/0.jsonl", {}, ROWS[:20]),
        ("/*/*.jsonl*", {}, ROWS[:40]),
        ("/", {}, ROWS),
        ("", {"split": "test"}, ROWS[1:3]),
        ("", {"data_files": "train/*.parquet"}, ROWS[40:]),
    ],
)
def test_a_bucket_gives_the_rows_that_a_list_does(folder, path, entry, rows):
    assert run(f"{folder}{path}", entry=entry)[0].fingerprint == run(rows)[0].fingerprint


def test_an_absent_object_is_named(folder):
    with pytest.raises(UserError, match=r"no file az://fake/run/trian.jsonl"):
        run(f"{folder}/trian.jsonl")


def test_the_cache_follows_an_object_that_is_replaced(folder, tmp_path, messages):
    def prepared():
        return run(f"{folder}/test.jsonl", dataset_prepared_path=str(tmp_path))[0].fingerprint

    assert prepared() == prepared() and "come from" in messages.text
    (folder / "test.jsonl").write_bytes(jsonl(ROWS[3:5]))
    assert prepared() == run(ROWS[3:5])[0].fingerprint


@pytest.mark.parametrize(
    ("seconds", "keys"),
    [(100, {}), pytest.param(-1, {"rl": "kto"}, marks=pytest.mark.slow)],
    ids=["in this process", "in workers"],
)
def test_spread_rows_give_the_same_tokens_counts_and_warnings(
    tmp_path, monkeypatch, messages, seconds, keys
):
    rows = [row | {"label": True} for row in ROWS]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    alone = run(path, sequence_len=32, **keys)[0]
    said = list(dict.fromkeys(messages.messages))
    messages.clear()
    monkeypatch.setattr(tokenizing, "ROWS_BEFORE_SPREADING", 5)
    monkeypatch.setattr(spreading, "CHUNK_ROWS", 7)
    monkeypatch.setattr(spreading, "SECONDS_BEFORE_WORKERS", seconds)
    monkeypatch.setattr(spreading, "_cores", lambda: 2)
    started = []
    start = workers._started
    monkeypatch.setattr(workers, "_started", lambda: started.append(start()) or started[-1])
    spread = run(path, sequence_len=32, **keys)[0]
    assert (spread.fingerprint, spread.counts) == (alone.fingerprint, alone.counts)
    assert list(dict.fromkeys(messages.messages)) == said and "in 60 rows" in messages.text
    assert [process.poll() is not None for process in started] == [True, True] * (seconds < 0)


def test_a_late_row_is_read_as_the_first_one_was(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "ROWS_BEFORE_SPREADING", 2)
    path = write_rows(tmp_path / "rows.jsonl", [*ROWS[1:3], {"text": "other"}])
    with pytest.raises(UserError, match="line 3: there is no column 'prompt'"):
        run(path)

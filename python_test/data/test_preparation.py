import itertools
import os
import shutil
import string
import subprocess
import sys

import pytest

from data.data_helpers import (
    VOCAB_SIZE,
    dialogue,
    learnt,
    make_tokenizer,
    marked,
    run,
    template_with,
    write_rows,
)
from easydel_core.errors import UserError
from easydel_like.config import load_config
from easydel_like.data import prepare, store
from easydel_like.data.encoding import Encoder

LONG, SHORT = {"prompt": "p" * 40, "completion": "abc"}, {"prompt": "q", "completion": "a"}
NUMBERED = [{"text": str(number)} for number in range(20)]


def texts(examples, tokenizer):
    return [tokenizer.decode(example.input_ids, skip_special_tokens=True) for example in examples]


@pytest.mark.parametrize("strategy", ["drop", "truncate"])
def test_rows_left_with_nothing_to_learn_are_dropped_and_counted(strategy, messages):
    settings = {"sequence_len": 16, "excess_length_strategy": strategy}
    counts = run([LONG, SHORT], **settings)[0].counts
    assert (counts.read, counts.kept, sum(counts.dropped.values()), counts.truncated) == (
        2,
        1,
        1,
        0,
    )
    assert (counts.tokens, counts.supervised_tokens) == (4, 2)
    assert "1 of 2 rows dropped" in messages.text
    with pytest.raises(UserError, match=r"Nothing is left.*row 1.*Raise sequence_len"):
        run([LONG], **settings)


def test_long_rows_are_cut_only_as_asked_and_reported():
    row = {"text": "x" * 1498}
    assert run([row], max_seq_length=2048)[0].train.lengths.tolist() == [1500]
    data, _ = run([row], sequence_len=1024, excess_length_strategy="truncate")
    assert data.train.lengths.tolist() == [1024]
    assert "1 truncated" in data.counts.summary()
    with pytest.raises(UserError, match="mean the same but differ"):
        run([row], max_seq_length=2048, sequence_len=1024)
    with pytest.raises(UserError, match="row 1 has 1,500 tokens"):
        run([row], sequence_len=1024, excess_length_strategy="raise")
    assert learnt([LONG], sequence_len=6, excess_length_strategy="truncate_start") == [
        "pp⟦abc<eos>⟧"
    ]


def test_a_misspelt_key_of_an_entry_is_refused():
    with pytest.raises(UserError, match="Did you mean 'roles_to_train'"):
        run([SHORT], entry={"role_to_train": ["user"]})


def test_completion_splits_long_text():
    assert learnt(["abcdefgh"], entry={"type": "completion"}, sequence_len=4) == [
        "<bos>⟦abc⟧",
        "d⟦efg⟧",
        "h⟦<eos>⟧",
    ]


def test_unanswered_and_empty_chats_are_dropped():
    counts = run([dialogue("a"), dialogue(), dialogue("a", "b")])[0].counts
    assert counts.dropped == {"with nothing supervised": 1, "empty": 1}


def test_used_ids_are_those_in_the_data():
    data, tokenizer = run([dialogue("a", "b")])
    opening, closing, unused = tokenizer.convert_tokens_to_ids(["<open>", "<close>", "<stop>"])
    assert data.train.used([opening, closing, unused]) == {opening, closing}
    assert data.train.trained([opening, closing, unused]) == {closing}


def test_held_out_examples_are_apart_and_follow_the_seed():
    def sides(**settings):
        data, tokenizer = run(NUMBERED, **settings)
        return texts(data.train, tokenizer), texts(data.eval, tokenizer)

    train, held = sides(val_set_size=0.21)
    assert len(held) == 5
    assert sorted(train + held, key=int) == [row["text"] for row in NUMBERED]
    assert held == sides(val_set_size=5)[1] != sides(val_set_size=5, seed=1)[1]
    assert sides(val_set_size=2, shuffle=False)[1] == ["18", "19"]
    with pytest.raises(UserError, match="leaves none"):
        sides(val_set_size=20)


def test_entries_are_joined_and_evaluation_may_stand_alone():
    tokenizer, entries = make_tokenizer(), [{"data": [SHORT]}, {"data": ["b", "c"]}]
    data = prepare(load_config(base_model="unused", test_datasets=entries), tokenizer, VOCAB_SIZE)
    assert len(data.train) == 0
    assert texts(data.eval, tokenizer) == ["qa", "b", "c"]


def test_the_fingerprint_follows_tokens_and_masks_alone(tmp_path):
    first = run(write_rows(tmp_path / "one.jsonl", [SHORT]))[0].fingerprint
    assert first == run([SHORT])[0].fingerprint
    assert first != run([SHORT], train_on_inputs=True)[0].fingerprint
    assert first != run([SHORT | {"completion": "b"}])[0].fingerprint


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 7), ({"val_set_size": 3}, 7), ({"sample_packing": True, "sequence_len": 8}, 14)],
)
def test_a_run_of_the_first_data_version_stores_as_much_of_a_stream_as_it_needs(settings, expected):
    stream = (SHORT | {"prompt": letter} for letter in itertools.cycle(string.ascii_letters))
    assert len(run(stream, rows_needed=7, data_version=1, **settings)[0].train) == expected


def test_a_list_is_read_whole_whatever_is_needed():
    assert len(run(NUMBERED, rows_needed=2)[0].train) == 20


class TestCache:
    @pytest.fixture
    def cached(self, tmp_path):
        self.path, self.folder = (
            write_rows(tmp_path / "rows.jsonl", [dialogue("a", "b"), dialogue("c")]),
            tmp_path / "c",
        )
        return lambda *args, **settings: learnt(
            self.path, *args, dataset_prepared_path=self.folder, **settings
        )

    def test_a_second_run_tokenises_nothing_and_still_warns(self, cached, monkeypatch, messages):
        first = cached()
        messages.clear()
        monkeypatch.delattr(Encoder, "encode")
        assert cached() == first
        assert "1 of 2 rows dropped" in messages.text

    @pytest.mark.parametrize(
        "change",
        [
            {"train_on_inputs": True},
            {"sequence_len": 23, "excess_length_strategy": "truncate"},
            {"entry": {"train_on_eos": "none"}},
            {"chat_template": template_with("={{ turn.content }}")},
            {"tokens": ["user"]},
        ],
    )
    def test_a_changed_setting_is_seen(self, cached, change):
        cached()
        fresh, stored = (
            run(self.path, **change)[0],
            run(self.path, dataset_prepared_path=self.folder, **change)[0],
        )
        assert stored.fingerprint == fresh.fingerprint != run(self.path)[0].fingerprint

    def test_an_edit_that_keeps_size_and_time_is_seen(self, cached):
        cached()
        before = self.path.stat()
        self.path.write_text(self.path.read_text().replace('"b"', '"z"'))
        os.utime(self.path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert "⟦z<close>⟧" in cached()[0]

    @pytest.mark.parametrize("name", ["tokens", "mask", "lengths", "targets", "manifest.json"])
    def test_one_changed_byte_is_found_and_other_files_are_kept(self, cached, messages, name):
        first = cached()
        [path] = self.folder.glob(f"*/{name}")
        whole = path.read_bytes()
        damaged = bytearray(whole)
        damaged[whole.index(b'"read": ') + 8 if name == "manifest.json" else 1] ^= 1
        path.write_bytes(damaged)
        path.with_name("notes.txt").write_text("mine")
        assert cached() == first
        assert "is damaged" in messages.text
        assert path.read_bytes() == whole
        assert path.with_name("notes.txt").read_text() == "mine"

    def test_a_file_in_the_place_of_an_entry_is_kept(self, cached, messages):
        first = cached()
        [entry] = self.folder.iterdir()
        shutil.rmtree(entry)
        entry.write_text("mine")
        assert cached() == first
        assert "cannot be repaired" in messages.text
        assert entry.read_text() == "mine"

    def test_the_key_covers_code_in_subfolders(self, tmp_path, monkeypatch):
        monkeypatch.setattr(store, "CODE", [tmp_path])
        before = store.cache_key([], [])
        (tmp_path / "inner").mkdir()
        (tmp_path / "inner" / "module.py").write_text("x = 1")
        assert store.cache_key([], []) != before

    def test_a_failed_run_leaves_nothing(self, cached):
        write_rows(self.path, [SHORT] * 1500 + [{"prompt": "a"}])
        with pytest.raises(UserError, match="line 1501"):
            cached()
        assert not list(self.folder.iterdir())

    def test_a_function_is_never_cached(self, cached):
        results = [
            cached(entry={"formatting_func": lambda row, word=word: word})[0] for word in "xy"
        ]
        assert results == ["<bos>⟦x<eos>⟧", "<bos>⟦y<eos>⟧"]


def test_local_files_need_no_fork_no_heavy_import_and_print_no_advice(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    script = """
import os, sys
from easydel_like.config import load_config
from easydel_like.data import load_tokenizer, prepare
os.register_at_fork(before=lambda: print("forked"))
config = load_config(base_model=sys.argv[1], datasets=[sys.argv[2]], dataset_num_proc=2)
data = prepare(config, load_tokenizer(config), 320)
print(len(data.train), {"datasets", "jax", "torch"} & set(sys.modules))
"""
    command = [
        sys.executable,
        "-c",
        script,
        tmp_path,
        write_rows(tmp_path / "rows.jsonl", [dialogue("a", "b")]),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "1 set()\n"
    assert "PyTorch" not in done.stderr


def test_examples_outlive_their_temporary_files():
    data, tokenizer = run([SHORT])
    run([LONG])
    assert marked(data.train[-1], tokenizer) == "<bos>q⟦a<eos>⟧"

import numpy as np
import pytest

from easydel_core.errors import UserError
from easydel_like.config import load_config
from easydel_like.data import prepare
from easydel_like.data.reading import token_files

IDS = np.arange(100) * 7 % 90


def read(path, vocab_size=50_000, settings=None, **entry):
    config = load_config(
        base_model="unused", datasets=[{"path": path, **entry}], sequence_len=8, **(settings or {})
    )
    return prepare(config, None, vocab_size)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_each_file_is_cut_into_runs_and_its_tail_dropped(tmp_path, dtype, monkeypatch):
    IDS.astype(dtype).tofile(tmp_path / "a.npy")
    IDS[:20].astype(dtype).tofile(tmp_path / "b.npy")
    whole = read(tmp_path, memmap_dtype=dtype)
    assert [ids.tolist() for ids, *_ in whole.train] == np.append(IDS[:96], IDS[:16]).reshape(
        -1, 8
    ).tolist()
    assert whole.counts.supervised_tokens == 14 * 7
    monkeypatch.setattr(token_files, "CHUNK_TOKENS", 20)
    assert read(tmp_path, memmap_dtype=dtype).fingerprint == whole.fingerprint


def test_a_numpy_header_gives_the_type(tmp_path):
    np.save(tmp_path / "a.npy", IDS.astype(np.int32))
    assert read(tmp_path).train[0].input_ids.tolist() == IDS[:8].tolist()
    with pytest.raises(UserError, match="holds int32, not uint16"):
        read(tmp_path, memmap_dtype="uint16")


def test_label_masks_and_token_zero(tmp_path):
    np.array([1] * 8 + [9, 8, 7, 0, 5, 4, 3, 2], np.uint16).tofile(tmp_path / "ids.npy")
    np.array([1] + [0] * 7 + [1, 0, 1, 1, 1, 0, 0, 0], bool).tofile(tmp_path / "mask.npy")
    for ignored, expected in ((False, [7, 0, 5]), (True, [7, 5])):
        data = read(tmp_path, settings={"ignore_token_zero": ignored}, label_mask_paths="mask.npy")
        assert [ids[supervised].tolist() for ids, supervised, *_ in data.train] == [expected]
        assert (data.counts.supervised_tokens, data.counts.dropped) == (
            len(expected),
            {"with nothing supervised": 1},
        )
    np.ones(15, bool).tofile(tmp_path / "mask.npy")
    with pytest.raises(UserError, match="15 flags"):
        read(tmp_path, label_mask_paths="mask.npy")


@pytest.mark.parametrize(
    ("written", "claimed", "vocab_size"),
    [
        ("uint32", "uint16", 50_000),
        ("uint32", "uint16", 150_000),
        ("uint16", "uint32", 50_000),
        ("uint64", "uint32", 150_000),
        ("uint64", "uint16", 50_000),
        ("uint16", "uint8", 32_000),
    ],
)
def test_a_wrong_type_is_caught(tmp_path, written, claimed, vocab_size):
    np.random.default_rng(0).integers(vocab_size, size=400).astype(written).tofile(
        tmp_path / "a.bin"
    )
    assert len(read(tmp_path, vocab_size, memmap_dtype=written).train) == 50
    with pytest.raises(UserError, match="memmap_dtype"):
        read(tmp_path, vocab_size, memmap_dtype=claimed)


def test_tokens_are_read_in_place(tmp_path):
    IDS.astype(np.uint16).tofile(tmp_path / "a.npy")
    examples = read(tmp_path).train
    with (tmp_path / "a.npy").open("r+b") as file:
        file.write(np.uint16(77).tobytes())
    assert examples[0].input_ids[0] == 77

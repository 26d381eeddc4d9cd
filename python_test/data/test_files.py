import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data.data_helpers import learnt, run, write_rows
from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.data import read_rows
from easydel_like.data.reading import json_rows
from easydel_like.data.reading.row import MAX_ROW_CHARACTERS

PAIRS = [("Zoë, why?", "007"), ('say "hi"\ntwice', "NA")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = 'prompt¦completion\n"Zoë, why?"¦007\n"say ""hi""\ntwice"¦NA\n'
CSV = TABLE.replace("¦", ",")


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def column(name, path=None, /, **entry):
    return [row.fields[name] for row in read_rows(DatasetSpec(path=path and str(path), **entry))]


def pairs(path, **entry):
    return list(
        zip(column("prompt", path, **entry), column("completion", path, **entry), strict=True)
    )


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", LINES), ("a.csv", CSV)])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(tmp_path, name, text, encoding, newline):
    assert pairs(saved(tmp_path, name, text.replace("\n", newline).encode(encoding))) == PAIRS


SAVED = {
    "array.jsonl": json.dumps(ROWS, indent=1),
    "lines.json": "\n\n" + LINES.replace("\n", "\n \n").rstrip(),
    "spread.jsonl": "".join(json.dumps(row, indent=1) for row in ROWS),
    "joined.jsonl": LINES.replace("\n", "\n\ufeff"),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "unpacked.jsonl.gz": LINES,
    "tabs.tsv": TABLE.replace("¦", "\t"),
    "pipes.CSV": TABLE.replace("¦", "|"),
    "declared.csv": "sep=;\n" + TABLE.replace("¦", ";"),
    "spaced.csv": TABLE.replace("¦", ", "),
    "titled.csv": "Export, March;\n;\n"
    + TABLE.replace("prompt¦completion", " Prompt¦COMPLETION").replace("¦", ";")
    + ";\n",
    "known-title.csv": "Conversations\n" + CSV,
    "extra.csv": CSV.replace("completion\n", "completion,,\n").replace("007", "007,,"),
    "twice.csv": CSV.replace("007\n", "007\nprompt,completion\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert pairs(saved(tmp_path, name, SAVED[name])) == PAIRS


BROKEN = {
    "open-quote.jsonl": (LINES + '{"prompt": "a\n' + LINES, "line 3: .*quote is left open"),
    "open-brace.jsonl": ('{"prompt": "a"\n' + LINES, "line 1: .*on line 2"),
    "cut.json": (json.dumps(ROWS)[:-1], "ends before"),
    "scalar.jsonl": (LINES + "7\n", "line 3: found '7'"),
    "repeated.jsonl": ('{"text": "a", "text": "b"}', "line 1: the key 'text' occurs twice"),
    "deep.jsonl": ('{"a":' + "[" * 70 + "]" * 70 + "}", "line 1: .*64 levels"),
    "deeper.jsonl": ('{"a":' + "[" * 200_000, "line 1: .*64 levels"),
    "legacy.jsonl": (("\n" + LINES).encode("cp1252"), "line 2: this is not UTF-8.*cp1252"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "cannot be read"),
    "wide.csv": (CSV + "a,b,c\n", "line 5 does not fit"),
    "narrow.csv": (CSV + "Total\n", "line 5 does not fit"),
    "one-column.csv": ("text\nfirst, second\n", "line 2 does not fit"),
    "open-quote.csv": (CSV + '"a,b\nc,d\n', "line 5: the quotes"),
    "same-name.csv": ("text,Text\na,b\n", "line 1: 2 columns"),
    "known-cell.csv": (
        "question,kind\nwhy,text\nhow,code\n",
        "line 2: no known shape has the columns kind, question",
    ),
    "empty.csv": ("prompt,completion\n", "has no rows"),
    "sheet.xlsx": (b"PK\3\4", "Save it as CSV"),
    "rows.dat": (LINES, "Set ds_type"),
    "rows.parquet": (LINES, "no sound parquet"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_line(tmp_path, name):
    content, cause = BROKEN[name]
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        run(saved(tmp_path, name, content))


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\n"), ("a.txt", "")]
)
def test_an_enormous_row_is_refused(tmp_path, name, start):
    with pytest.raises(UserError, match="over the limit"):
        run(saved(tmp_path, name, start + "x" * (MAX_ROW_CHARACTERS + 1)))


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3)
)


@given(cells=st.lists(values, max_size=5), chunk=st.integers(1, 40), as_array=st.booleans())
def test_json_is_the_same_wherever_its_chunks_end(tmp_path_factory, cells, chunk, as_array):
    lines = ",\n".join(json.dumps({"cell": cell}) for cell in cells)
    path = saved(tmp_path_factory.getbasetemp(), "chunks.json", f"[{lines}]" if as_array else lines)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "CHUNK", chunk)
        found = [(row.fields["cell"], row.where) for row in read_rows(DatasetSpec(path=str(path)))]
    assert found == [(cell, f"{path}, line {number}") for number, cell in enumerate(cells, start=1)]


def test_named_encoding_format_and_delimiter(tmp_path):
    path = saved(tmp_path, "rows.dat", TABLE.replace("¦", "^").encode("cp1252"))
    assert pairs(path, ds_type="csv", encoding="cp1252", delimiter="^") == PAIRS


def test_a_table_with_unknown_columns_and_json_cells(tmp_path):
    assert column("q", saved(tmp_path, "a.csv", "Quiz\n\nQ;A\n1,5;2\n3,5;4\n")) == ["1,5", "3,5"]
    cell = '"[{""from"": ""gpt"", ""value"": ""b""}]"'
    assert learnt(saved(tmp_path, "b.csv", f"messages\n{cell}\n")) == [
        "<bos><open>assistant:⟦b<close>⟧\n"
    ]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("document", ["a\n b\n\nc"])],
)
def test_text_files(tmp_path, unit, expected):
    assert (
        column("text", saved(tmp_path, "a.txt", "\na\r\n b\r\n\r\nc\r\n"), sample_by=unit)
        == expected
    )


@pytest.mark.parametrize("writer", ["new_file", "new_stream"])
def test_arrow_files(tmp_path, writer):
    import pyarrow as pa

    table = pa.Table.from_pylist(ROWS)
    with getattr(pa.ipc, writer)(tmp_path / "a.arrow", table.schema) as sink:
        sink.write_table(table)
    assert pairs(tmp_path / "a.arrow") == PAIRS


def test_a_folder_keeps_its_splits_apart(tmp_path):
    for name in ("train-1", "train-0", "test"):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": name}])
    assert (
        column("text", tmp_path) == column("text", tmp_path / "tr*.jsonl") == ["train-0", "train-1"]
    )
    assert (
        column("text", tmp_path, split="test")
        == column("text", tmp_path, data_files="test.jsonl")
        == ["test"]
    )
    assert column(
        "text", "json", data_files={"train": tmp_path / "train-1.jsonl", "test": "unread"}
    ) == ["train-1"]
    assert len(run(tmp_path, test_datasets=[tmp_path])[0].eval) == 1
    with pytest.raises(UserError, match="one of test, train"):
        column("text", tmp_path, split="holdout")
    with pytest.raises(UserError, match=r"Did you mean 'test\.jsonl'"):
        column("text", tmp_path / "tset.jsonl")
    write_rows(tmp_path / "more.jsonl", ROWS)
    with pytest.raises(UserError, match="Choose with data_files"):
        column("text", tmp_path)


@pytest.mark.parametrize(
    ("split", "expected"),
    [("train[:30%]", [0, 1, 2]), ("train[-2:]", [8, 9]), ("train[4:6]", [4, 5])],
)
def test_slices(split, expected):
    assert column("n", data={"n": list(range(10))}, split=split) == expected


def test_datasets_objects_and_saved_folders(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list(ROWS)
    both = datasets.DatasetDict(train=rows, test=rows.select([1]))
    both.save_to_disk(tmp_path)
    for data in (
        rows,
        both,
        rows.with_format("numpy"),
        rows.to_iterable_dataset(),
        rows.to_pandas(),
    ):
        assert pairs(None, data=data) == PAIRS
    assert pairs(tmp_path) == PAIRS
    assert pairs(tmp_path, split="test") == PAIRS[1:]


def test_a_hub_id_is_loaded_with_its_options(monkeypatch):
    import datasets

    def load_dataset(path, name, revision, streaming, data_files):
        if path != "team/chats":
            raise FileNotFoundError("It does not exist.")
        return {"train_sft": datasets.Dataset.from_dict({"text": [name, revision, *data_files]})}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    options = {"name": "small", "revision": "v2", "data_files": "a.json", "split": "train_sft"}
    assert column("text", "team/chats", **options) == ["small", "v2", "a.json"]
    with pytest.raises(UserError, match=r"team/other cannot be loaded.*does not exist"):
        column("text", "team/other")

"""Files, on a disk or in a bucket: which of them an entry means, and the rows in each."""

import glob
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from easydel_core.errors import UserError, did_you_mean, some_of
from easydel_like.config import DatasetSpec
from easydel_like.config.text_file import TextReader, open_bytes, open_text
from easydel_like.data.reading.json_rows import json_rows
from easydel_like.data.reading.row import MAX_ROW_CHARACTERS, TOO_LARGE, Fields, Row, from_arrow
from easydel_like.data.reading.table_rows import table_rows
from easydel_like.io.buckets import BucketFile, DataFile, matching_files
from easydel_like.io.paths import is_remote

FORMATS = {
    "json": "json",
    "jsonl": "json",
    "ndjson": "json",
    "csv": "table",
    "tsv": "table",
    "tab": "table",
    "parquet": "parquet",
    "pq": "parquet",
    "arrow": "arrow",
    "feather": "arrow",
    "txt": "text",
    "text": "text",
    "npy": "memmap",
    "bin": "memmap",
}
SPREADSHEETS = ("xlsx", "xls", "ods", "numbers")
# Names that may stand as `path` beside `data_files`, as in `datasets.load_dataset`.
LOADERS = ("json", "csv", "parquet", "arrow", "text")
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "eval": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
}
NOT_DATA = re.compile(r"readme|licen[cs]e|dataset_infos?\.json", re.IGNORECASE)
ARROW_BATCH_ROWS = 256


class SplitFiles(NamedTuple):
    """The files of one split."""

    split: str  # empty if the files belong to none
    paths: Sequence[DataFile]


def extension(path: DataFile) -> str:
    """Returns a file's extension, in lower case and without that of its compression."""
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix[1:]


def format_of(path: DataFile, spec: DatasetSpec) -> str:
    """Returns the kind of reader for a file: one of the values of `FORMATS`."""
    if spec.type == "memmap":
        return "memmap"
    if extension(path) in SPREADSHEETS:
        raise UserError(f"{path} is a spreadsheet. Save it as CSV UTF-8.")
    loader = spec.path if spec.path in LOADERS and spec.data_files else None
    if found := FORMATS.get(spec.ds_type or loader or extension(path)):
        return found
    raise UserError(
        f"The format of {path} is not known by its name. "
        "Set ds_type: json, csv, parquet, arrow or text."
    )


def choose_split(
    available: Collection[str], wanted: str | None, preferred: Sequence[str], source: str
) -> str:
    """Returns the `wanted` split, or else the only one, or else the first `preferred` one."""
    if wanted is None and len(available) == 1:
        return next(iter(available))
    candidates = [wanted] if wanted else preferred
    for name in candidates:
        if name in available:
            return name
    raise UserError(
        f"{source} has no split {candidates[0]!r}. Set split to one of {some_of(available, 8)}."
    )


def files_of(spec: DatasetSpec, split: str | None, preferred: Sequence[str]) -> SplitFiles | None:
    """Returns the files that an entry means, or None if its path is a hub id."""
    given = spec.path or ""
    root = Path(given).expanduser()
    is_folder = root.is_dir()
    if is_remote(given):
        given = given.rstrip("/")
        is_folder = not glob.has_magic(given) and not BucketFile(given).is_file()
    if spec.data_files and (given in LOADERS or is_folder):
        patterns = spec.data_files
        name = ""
        if isinstance(patterns, dict):
            name = choose_split(patterns, split, preferred, "data_files")
            patterns = patterns[name]
        folder = given if is_folder else ""
        return SplitFiles(name, [path for each in patterns for path in _matching(each, folder)])
    if is_folder:
        splits = _folder_splits(given, spec, split)
        name = ""
        if name not in splits:
            name = choose_split(splits, split and SPLIT_WORDS.get(split, split), preferred, given)
        return SplitFiles(name, splits[name])
    has_extension = extension(root) in (*FORMATS, *SPREADSHEETS)
    if re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", given) and not has_extension and not root.exists():
        return None
    if spec.data_files:
        raise UserError(
            f"data_files needs a folder or a hub id as path, and {given} is neither. "
            "Keep one of them."
        )
    return SplitFiles("", _matching(given, ""))


def _matching(pattern: str, folder: str) -> Sequence[DataFile]:
    if not is_remote(pattern) and not is_remote(folder):
        return matching(pattern, Path(folder).expanduser())
    address = pattern if is_remote(pattern) else f"{folder}/{pattern}"
    if found := matching_files(address):
        return found
    raise _not_in_bucket(address)


def _not_in_bucket(address: str) -> UserError:
    return UserError(f"There is no file {address}. Check the address, and this host's access.")


def matching(pattern: str, root: Path) -> list[Path]:
    """Returns the local files that a pattern names, in `root` or else the working directory."""
    expanded = Path(pattern).expanduser()
    for base in (root, Path()):
        if (base / expanded).is_file():
            return [base / expanded]
        names = sorted(glob.glob(str(expanded), root_dir=base, recursive=True))
        if files := [base / name for name in names if (base / name).is_file()]:
            return files
    missing = root / expanded
    hint = did_you_mean(missing.name, [path.name for path in missing.parent.glob("*")])
    hint = hint or f" A relative path starts at {Path.cwd()}."
    raise UserError(f"There is no file {missing}.{hint}")


def _files_under(folder: str) -> dict[Path, DataFile]:
    """Returns the files in a folder and below it, by their paths from it."""
    if is_remote(folder):
        found = matching_files(f"{folder}/**")
        if not found:
            raise _not_in_bucket(folder)
        return {Path(file.address.removeprefix(f"{folder}/")): file for file in found}
    root = Path(folder).expanduser()
    return {path.relative_to(root): path for path in root.rglob("*") if path.is_file()}


def _folder_splits(root: str, spec: DatasetSpec, wanted: str | None) -> dict[str, list[DataFile]]:
    """Returns a folder's data files by split, under "" if they belong to none.

    Words such as `train` and `test` in their paths decide, which keeps test data out of training.
    """
    splits: dict[str, list[DataFile]] = {}
    split_of = {wanted.lower(): wanted} | SPLIT_WORDS if wanted else SPLIT_WORDS
    for relative, path in sorted(_files_under(root).items()):
        is_hidden = any(part.startswith((".", "__")) for part in relative.parts)
        if is_hidden or NOT_DATA.match(path.name):
            continue
        if spec.ds_type or extension(path) in FORMATS:
            words = re.findall(r"[a-z]+", str(relative.with_suffix("")).lower())
            split = next((split_of[word] for word in words if word in split_of), "")
            splits.setdefault(split, []).append(path)
    if not splits:
        raise UserError(
            f"{root} holds no data files. Expected names that end in {', '.join(FORMATS)}."
        )
    if "" in splits and len(splits) > 1:
        unnamed = some_of(path.name for path in splits[""])
        raise UserError(
            f"{root} holds files named after a split, and others: {unnamed}. "
            "Choose with data_files."
        )
    return splits


def file_rows(path: DataFile, spec: DatasetSpec, columns: Collection[str]) -> Iterator[Row]:
    """Yields a file's rows. `columns` are names that a table's header may hold."""
    kind = format_of(path, spec)
    if kind == "memmap":
        raise UserError(
            f"{path} holds token ids, not rows. "
            "Give token files an entry of their own under datasets."
        )
    if kind in ("parquet", "arrow"):
        yield from _arrow_rows(path, kind)
        return
    remedy = ", or set the entry's encoding (Windows often writes cp1252)"
    with open_text(path, spec.encoding, remedy) as reader:
        if kind == "json":
            yield from json_rows(reader)
        elif kind == "table":
            yield from table_rows(reader, spec.delimiter, columns)
        else:
            yield from _text_rows(reader, spec)


def _text_rows(reader: TextReader, spec: DatasetSpec) -> Iterator[Row]:
    """Yields a row for each line or paragraph, or one for the document."""
    lines: list[str] = []
    first_line = 0
    characters = 0

    def finished_row() -> Row:
        fields = Fields({spec.field or "text": "".join(lines).rstrip("\n")})
        return Row(fields, f"{reader.path}, line {first_line}")

    for number, line in enumerate(reader.lines(MAX_ROW_CHARACTERS), start=1):
        is_blank = not line.strip().strip("\x1a")
        ends_row = spec.sample_by == "line" or (spec.sample_by == "paragraph" and is_blank)
        if lines and ends_row:
            yield finished_row()
            lines.clear()
        if not lines:
            if is_blank:
                continue
            first_line = number
            characters = 0
        lines.append(line)
        characters += len(line)
        if characters > MAX_ROW_CHARACTERS:
            raise UserError(f"{reader.path}, line {first_line}: the {spec.sample_by} {TOO_LARGE}")
    if lines:
        yield finished_row()


def _arrow_rows(path: DataFile, kind: str) -> Iterator[Row]:
    import pyarrow as pa
    from pyarrow import parquet

    with open_bytes(path) as stream:
        try:
            if kind == "parquet":
                batches = parquet.ParquetFile(stream).iter_batches(ARROW_BATCH_ROWS)
            elif stream.peek(6).startswith(b"ARROW1"):  # type: ignore[attr-defined]
                table = pa.ipc.open_file(stream)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = pa.ipc.open_stream(stream)
            slices = (
                batch.slice(start, ARROW_BATCH_ROWS)
                for batch in batches
                for start in range(0, len(batch), ARROW_BATCH_ROWS)
            )
            records = (record for part in slices for record in part.to_pylist())
            for number, record in enumerate(records, start=1):
                yield from_arrow(record, f"{path}, row {number}")
        except pa.ArrowException as error:
            raise UserError(
                f"{path} is no sound {kind} file ({error}). Copy it again, or set ds_type."
            ) from None

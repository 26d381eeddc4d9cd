"""An entry's rows, wherever they are: files, the hub, or Python objects."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from os.path import expanduser
from pathlib import Path
from types import ModuleType
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.console import log
from easydel_like.data.reading import files
from easydel_like.data.reading.columns import expected_columns
from easydel_like.data.reading.row import TOO_DEEP, Fields, Row, from_arrow, is_too_deep
from easydel_like.data.terminal import printable_errors
from easydel_like.io.buckets import BucketFile, DataFile
from easydel_like.io.paths import is_remote

TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("test", "validation")
HUB_KEYS = ("name", "revision")
# The keys of an entry that only some formats read, and those formats.
FILE_KEYS = {"encoding": {"json", "table", "text"}, "delimiter": {"table"}, "sample_by": {"text"}}
# A split's name, and perhaps a slice of it, such as `train[:10%]`.
SPLIT = re.compile(r"(?P<name>[\w.-]+)(?:\[(?P<start>-?\d+%?)?:(?P<stop>-?\d+%?)?\])?")
SAVED_DATASET_FILES = ("state.json", "dataset_dict.json")


@dataclass(frozen=True)
class Source:
    """An opened entry. Calling `rows` reads it from the start."""

    name: str
    rows: Callable[[], Iterator[Row]]
    files: Sequence[DataFile] = ()
    fingerprint: str | None = None  # of a `datasets` object's content
    is_stream: bool = False  # it may have no end
    is_read_once: bool = False  # as a generator is: `rows` then goes on from where it was
    dataset: Any = None  # the `IterableDataset` whose rows these are, which can save its place
    holds_tokens: bool = False


def read_rows(spec: DatasetSpec, *, evaluation: bool = False) -> Iterator[Row]:
    """Opens an entry, and returns its rows.

    If the entry names no split, `evaluation` chooses the test or validation split.
    """
    with printable_errors():
        source = open_source(spec, EVALUATION_SPLITS if evaluation else TRAINING_SPLITS)
    return _rows_of(source)


def _rows_of(source: Source) -> Iterator[Row]:
    with printable_errors():
        yield from source.rows()


def note_unused(keys: Sequence[str], source: str) -> None:
    """Says that these keys of an entry have no effect on its source."""
    if keys:
        log.info("No effect on %s: %s.", source, ", ".join(keys))


def open_source(spec: DatasetSpec, preferred: Sequence[str] = TRAINING_SPLITS) -> Source:
    """Finds an entry's rows. If it names no split, the first of the `preferred` ones is read."""
    if not spec.split:
        return _whole_source(spec, None, preferred)
    split = SPLIT.fullmatch(spec.split.replace(" ", ""))
    if not split:
        raise UserError(
            f"split is {spec.split!r}: expected a name, or one slice such as 'train[:10%]'."
        )
    source = _whole_source(spec, split["name"], preferred)
    if split["start"] is None and split["stop"] is None:
        return source
    if source.holds_tokens:
        raise UserError(
            f"split is {spec.split!r}, but token files cannot be sliced. "
            "Use max_steps or val_set_size."
        )
    return replace(
        source, rows=lambda: _sliced(source, split["start"], split["stop"]), dataset=None
    )


def _whole_source(spec: DatasetSpec, split: str | None, preferred: Sequence[str]) -> Source:
    name = spec.path or "the given data"
    asks_for_split = split not in (None, "train")
    unused_keys = [*HUB_KEYS, "data_files", "ds_type", *FILE_KEYS]
    if spec.path is None:
        data = spec.data
    elif not spec.data_files and _is_saved_dataset(name):
        data = _with_datasets(name, lambda datasets: datasets.load_from_disk(expanduser(name)))
    elif found := files.files_of(spec, split, preferred):
        return _file_source(spec, found.paths, split_is_unused=asks_for_split and not found.split)
    else:
        options = spec.model_dump(include={*HUB_KEYS, "data_files", "streaming"})
        data = _with_datasets(name, lambda datasets: datasets.load_dataset(name, **options))
        unused_keys = ["ds_type", *FILE_KEYS]
    note_unused(spec.changed(*unused_keys), name)
    if isinstance(data, Mapping) and data and all(map(_is_dataset, data.values())):
        data = data[files.choose_split(list(map(str, data)), split, preferred, name)]
    elif asks_for_split:
        note_unused(["split"], name)
    return _object_source(data, name)


def _is_saved_dataset(folder: str) -> bool:
    paths = (f"{expanduser(folder).rstrip('/')}/{name}" for name in SAVED_DATASET_FILES)
    return any((BucketFile if is_remote(path) else Path)(path).is_file() for path in paths)


def _file_source(spec: DatasetSpec, paths: Sequence[DataFile], split_is_unused: bool) -> Source:
    name = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    formats = {files.format_of(path, spec) for path in paths}
    other_formats_keys = [key for key, kinds in FILE_KEYS.items() if not kinds & formats]
    unused_keys = spec.changed(*HUB_KEYS, *other_formats_keys)
    if split_is_unused:
        unused_keys.append("split")
    note_unused(unused_keys, name)
    columns = expected_columns(spec)

    def rows() -> Iterator[Row]:
        for path in paths:
            yield from files.file_rows(path, spec, columns)

    return Source(name, rows, files=paths, holds_tokens=formats == {"memmap"})


def _with_datasets(name: str, load: Callable[[ModuleType], object]) -> Any:
    """Imports `datasets`, which is slow, and returns what `load` gets from it."""
    import datasets

    try:
        return load(datasets)
    except Exception as error:  # the hub, the network and each builder have errors of their own
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"{name} cannot be loaded as a local path or a hub data set: {reason} Check path, name "
            "and data_files; a gated data set needs `hf auth login`."
        ) from None


def _is_dataset(data: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def _object_source(data: Any, name: str) -> Source:
    if _is_dataset(data):
        # A tensor format would need its framework; a transform is part of the data.
        has_transform = getattr(data, "_format_type", None) == "custom"
        records = data if has_transform else data.with_format(None)
        to_row: Callable[[Any, str], Row] = from_arrow
        fingerprint = getattr(data, "_fingerprint", None)
    else:
        records = _records(data)
        to_row = as_row
        fingerprint = None

    def rows() -> Iterator[Row]:
        for number, record in enumerate(records, start=1):
            yield to_row(record, f"{name}, row {number}")

    return Source(
        name,
        rows,
        fingerprint=fingerprint,
        is_stream=not isinstance(records, Sized),
        is_read_once=isinstance(records, Iterator),
        dataset=records if _is_dataset(records) and hasattr(records, "state_dict") else None,
    )


@dataclass(frozen=True)
class _Regenerated:
    """The records of a function that makes a generator. It is called for each pass."""

    make: Callable[[], Iterator[object]]

    def __iter__(self) -> Iterator[object]:
        return self.make()


def _records(data: Any) -> Iterable[object]:
    """Returns the records of any container of rows, or of a function that gives one."""
    if hasattr(data, "to_pylist"):  # an Arrow table
        return [from_arrow(record, "").fields for record in data.to_pylist()]
    if hasattr(data, "notna"):  # a pandas frame
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping):
        holds_lists = all(isinstance(column, list) for column in data.values())
        if not holds_lists or len(set(map(len, data.values()))) != 1:
            raise UserError(
                "data is a dict, but not of columns of one length. Pass a list of rows."
            )
        return [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return data
    if (
        isinstance(data, Sized)
        and hasattr(data, "__getitem__")
        and not isinstance(data, str | bytes)
    ):
        return [data[index] for index in range(len(data))]
    if callable(data):
        made = data()
        return _Regenerated(data) if isinstance(made, Iterator) else _records(made)
    raise UserError(
        f"data is {data!r:.60}. Pass a `datasets` object or an iterable of dicts, or give a path."
    )


def as_row(record: object, where: str) -> Row:
    """Returns the row of a text, or of a mapping whose arrays become lists."""
    if isinstance(record, str):
        return Row(Fields(text=record), where)
    if not isinstance(record, Mapping):
        raise UserError(f"{where} is {record!r:.60}. Expected text, or a dict of columns.")
    fields = Fields()
    for name, value in record.items():
        fields[name] = value.tolist() if hasattr(value, "tolist") else value
    if is_too_deep(fields):
        raise UserError(f"{where} {TOO_DEEP}")
    return Row(fields, where)


def _sliced(source: Source, start: str | None, stop: str | None) -> Iterator[Row]:
    """Returns the rows between two bounds, such as "100", "-100" or "10%"."""
    total = 0
    if any(bound and (bound.endswith("%") or bound.startswith("-")) for bound in (start, stop)):
        if source.is_stream:
            raise UserError(
                f"{source.name} is a stream of unknown length. "
                "Slice it by rows, as in 'train[:1000]'."
            )
        total = sum(1 for _ in source.rows())

    def position(bound: str | None) -> int | None:
        if bound is None:
            return None
        rows = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
        return max(total + rows, 0) if bound.startswith("-") else rows

    return itertools.islice(source.rows(), position(start), position(stop))

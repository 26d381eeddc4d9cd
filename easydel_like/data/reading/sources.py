"""An entry's rows, wherever they are: files, the hub, or Python objects."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.console import log
from easydel_like.data.reading import files
from easydel_like.data.reading.columns import expected_columns
from easydel_like.data.reading.row import TOO_DEEP, Fields, Row, from_arrow, is_too_deep
from easydel_like.data.terminal import printable_errors

TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("test", "validation")
HUB_KEYS = ("name", "revision", "streaming")
FILE_KEYS = {"encoding": {"json", "table", "text"}, "delimiter": {"table"}, "sample_by": {"text"}}


@dataclass(frozen=True)
class Source:
    name: str
    rows: Callable[[], Iterator[Row]]
    files: list[Path] = field(default_factory=list)
    fingerprint: str | None = None  # of a `datasets` object's content
    is_stream: bool = False  # it may have no end, and may be readable only once
    holds_tokens: bool = False


def read_rows(spec: DatasetSpec, *, evaluation: bool = False) -> Iterator[Row]:
    """With no `split`, `evaluation` chooses the test or validation split instead of the training one."""
    with printable_errors():
        source = open_source(spec, EVALUATION_SPLITS if evaluation else TRAINING_SPLITS)
    return _rows_of(source)


def _rows_of(source: Source) -> Iterator[Row]:
    with printable_errors():
        yield from source.rows()


def note_unused(keys: Sequence[str], source: str) -> None:
    if keys:
        log.info("No effect on %s: %s.", source, ", ".join(keys))


def open_source(spec: DatasetSpec, preferred: Sequence[str] = TRAINING_SPLITS) -> Source:
    parts = re.fullmatch(r"([\w.-]+)(?:\[(-?\d+%?)?:(-?\d+%?)?\])?", (spec.split or "").replace(" ", ""))
    if spec.split and not parts:
        raise UserError(f"split is {spec.split!r}: expected a name, or one slice such as 'train[:10%]'.")
    split, start, stop = parts.groups() if parts else (None, None, None)
    source = _whole_source(spec, split, preferred)
    if start is None and stop is None:
        return source
    if source.holds_tokens:
        raise UserError(f"split is {spec.split!r}, but token files cannot be sliced. Use max_steps or val_set_size.")
    return replace(source, rows=lambda: _sliced(source, start, stop))


def _whole_source(spec: DatasetSpec, split: str | None, preferred: Sequence[str]) -> Source:
    name = spec.path or "the given data"
    root = Path(name).expanduser()
    unused = [*HUB_KEYS, "data_files", "ds_type", *FILE_KEYS]
    if spec.path is None:
        data = spec.data
    elif not spec.data_files and any((root / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
        data = _with_datasets(name, lambda datasets: datasets.load_from_disk(str(root)))
    elif (found := files.local_files(spec, split, preferred)) is not None:
        [(split_name, paths)] = found.items()
        return _file_source(spec, paths, split_is_idle=not split_name and split not in (None, "train"))
    else:
        options = spec.model_dump(include={*HUB_KEYS, "data_files"})
        data = _with_datasets(name, lambda datasets: datasets.load_dataset(name, **options))
        unused = ["ds_type", *FILE_KEYS]
    note_unused(spec.changed(*unused), name)
    if isinstance(data, Mapping) and data and all(map(_is_dataset, data.values())):
        data = data[files.choose_split(list(map(str, data)), split, preferred, name)]
    elif split not in (None, "train"):
        note_unused(["split"], name)
    return _object_source(data, name)


def _file_source(spec: DatasetSpec, paths: list[Path], split_is_idle: bool) -> Source:
    name = str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
    formats = {files.format_of(path, spec) for path in paths}
    idle = [*HUB_KEYS, *(key for key, kinds in FILE_KEYS.items() if not kinds & formats)]
    note_unused(spec.changed(*idle) + ["split"] * split_is_idle, name)
    columns = expected_columns(spec)
    return Source(
        name,
        lambda: (row for path in paths for row in files.file_rows(path, spec, columns)),
        files=paths,
        holds_tokens=formats == {"memmap"},
    )


def _with_datasets(name: str, load: Callable[[Any], Any]) -> Any:
    import datasets

    try:
        return load(datasets)
    except Exception as error:  # the hub, the network and the library's builders each have errors of their own
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"{name} cannot be loaded as a local path or a hub data set: {reason} Check path, name and data_files; "
            "a gated data set needs `hf auth login`."
        ) from None


def _is_dataset(data: Any) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__)


def _object_source(data: Any, name: str) -> Source:
    if _is_dataset(data):
        # A tensor format would need its framework; a transform is part of the data.
        plain = data if getattr(data, "_format_type", None) == "custom" else data.with_format(None)
        return Source(
            name,
            lambda: (from_arrow(record, f"{name}, row {number}") for number, record in enumerate(plain, start=1)),
            fingerprint=getattr(data, "_fingerprint", None),
            is_stream=not isinstance(data, Sized),
        )
    records = _records(data)
    return Source(
        name,
        lambda: (as_row(record, f"{name}, row {number}") for number, record in enumerate(records, start=1)),
        is_stream=not isinstance(records, Sized),
    )


def _records(data: Any) -> Iterable[Any]:
    if hasattr(data, "to_pylist"):  # an Arrow table
        return [from_arrow(record, "").fields for record in data.to_pylist()]
    if hasattr(data, "notna"):  # a pandas frame
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if isinstance(data, Mapping):
        if not all(isinstance(column, list) for column in data.values()) or len(set(map(len, data.values()))) != 1:
            raise UserError("data is a dict, but not of columns of one length. Pass a list of rows.")
        return [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]
    if isinstance(data, Iterable) and not isinstance(data, str | bytes):
        return data
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, str | bytes):
        return [data[index] for index in range(len(data))]
    if callable(data):
        return _records(data())
    raise UserError(f"data is {data!r:.60}. Pass a `datasets` object or an iterable of dicts, or give a path.")


def as_row(record: Any, where: str) -> Row:
    if isinstance(record, str):
        return Row(Fields(text=record), where)
    if not isinstance(record, Mapping):
        raise UserError(f"{where} is {record!r:.60}. Expected text, or a dict of columns.")
    fields = Fields({name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()})
    if is_too_deep(fields):
        raise UserError(f"{where} {TOO_DEEP}")
    return Row(fields, where)


def _sliced(source: Source, *bounds: str | None) -> Iterator[Row]:
    total = 0
    if any(bound and (bound.endswith("%") or bound.startswith("-")) for bound in bounds):
        if source.is_stream:
            raise UserError(f"{source.name} is a stream of unknown length. Slice it by rows, as in 'train[:1000]'.")
        total = sum(1 for _ in source.rows())

    def position(bound: str) -> int:
        rows = round(int(bound[:-1]) * total / 100) if bound.endswith("%") else int(bound)
        return max(total + rows, 0) if bound.startswith("-") else rows

    start, stop = (None if bound is None else position(bound) for bound in bounds)
    return itertools.islice(source.rows(), start, stop)

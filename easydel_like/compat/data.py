"""The data sets that scripts hand to a trainer."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from easydel_like.compat.arguments import Keys
from easydel_like.config import DatasetSpec
from easydel_like.data import CHAT_COLUMNS, prepare, read_rows
from easydel_like.reporting.callback import Record
from easydel_like.training.trainer import Trainer

Row = Mapping[str, Any]
# A path, rows (as a `datasets` object is), or columns.
Dataset = str | os.PathLike[str] | Iterable[Row] | Mapping[str, list[Any]]
FormattingFunction = Callable[[Row], str | list[str] | Row]


class Peeked(NamedTuple):
    """A data set, and a look at its start."""

    entry: Keys  # of `datasets`, with only its `path` or `data`
    first_row: Row  # empty if there are no rows


class Evaluation(NamedTuple):
    """The metrics of some data, and the number of its examples."""

    record: Record
    examples: int


def peek(dataset: Dataset) -> Peeked:
    """Reads a data set's first row. An iterator does not lose it."""
    if isinstance(dataset, str | os.PathLike):
        path = os.fspath(dataset)
        return Peeked({"path": path}, _first_row({"path": path}))
    if isinstance(dataset, Iterator):
        start = list(itertools.islice(dataset, 1))
        whole = itertools.chain(start, dataset)
        return Peeked({"data": whole}, _first_row({"data": start}))
    return Peeked({"data": dataset}, _first_row({"data": dataset}))


def _first_row(entry: Keys) -> Row:
    first = next(read_rows(DatasetSpec(**entry)), None)
    return first.fields if first else {}


def overlap_keys(train: Dataset | None, test: Dataset | None) -> Keys:
    """A script trains on all of its data, as in its own tool. One set for both is still refused."""
    is_same = train is test or (isinstance(train, str | os.PathLike) and train == test)
    return {} if test is None or is_same else {"train_on_test_rows": True}


def holds_chat(row: Row) -> bool:
    return any(row.get(column) is not None for column in CHAT_COLUMNS)


def holds_pair(row: Row) -> bool:
    return "prompt" in row and "completion" in row


def evaluate_on(trainer: Trainer, entry: Keys) -> Evaluation:
    """Measures the current weights on data that the run was not set up with."""
    config = trainer.config.replace(
        datasets=[], val_set_size=0, test_datasets=[DatasetSpec(**entry)]
    )
    job = trainer.job
    data = prepare(
        config,
        trainer.tokenizer,
        job.arch.vocab_size,
        reader=job.reader,
        is_multimodal=job.model.config.is_multimodal,
    )
    return Evaluation(trainer._evaluate_on(data), len(data.eval or ()))

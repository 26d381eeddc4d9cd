"""The data sets that scripts hand to a trainer."""

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

from easydel_like.compat.arguments import Keys
from easydel_like.config import DatasetSpec
from easydel_like.data import CHAT_COLUMNS, prepare, read_rows
from easydel_like.evaluation.evaluator import Evaluator
from easydel_like.reporting.callback import Record
from easydel_like.training.trainer import Trainer


def peek(dataset: Any) -> tuple[Keys, Mapping[str, Any]]:
    """The start of a `datasets` entry for it, and its first row. An iterator keeps that row."""
    whole = dataset
    if isinstance(dataset, Iterator):
        dataset = list(itertools.islice(dataset, 1))
        whole = itertools.chain(dataset, whole)
    is_path = isinstance(dataset, str | os.PathLike)
    entry: Keys = {"path": os.fspath(dataset)} if is_path else {"data": dataset}
    first = next(read_rows(DatasetSpec(**entry)), None)
    return entry if is_path else {"data": whole}, first.fields if first else {}


def holds_chat(row: Mapping[str, Any]) -> bool:
    return any(row.get(column) is not None for column in CHAT_COLUMNS)


def holds_pair(row: Mapping[str, Any]) -> bool:
    return "prompt" in row and "completion" in row


def evaluate_on(trainer: Trainer, entry: Keys) -> tuple[Record, int]:
    """The current weights' figures on data that the run was not set up with, and the number of its examples."""
    config = trainer.config.replace(datasets=[], val_set_size=0, test_datasets=[DatasetSpec(**entry)])
    examples = prepare(config, trainer.tokenizer, trainer.job.arch.vocab_size).eval
    return Evaluator(trainer.job, examples, [])(trainer.params), len(examples or ())

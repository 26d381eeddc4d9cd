"""A run's data sets, tokenised and split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log
from easydel_like.data.counts import Counts
from easydel_like.data.examples import Examples
from easydel_like.data.groups import RowReader
from easydel_like.data.holding_out import hold_out, without_test_rows
from easydel_like.data.preparer import Preparer
from easydel_like.data.reading.sources import (
    EVALUATION_SPLITS,
    TRAINING_SPLITS,
)
from easydel_like.data.selection import filtered, mixed, shares_of
from easydel_like.data.streams import Stream
from easydel_like.data.terminal import printable_errors
from easydel_like.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class PreparedData:
    """A run's examples, and what was learnt while making them."""

    train: Examples
    eval: Examples | None
    counts: Counts  # of `datasets`
    eval_counts: Counts | None  # of `test_datasets`
    end_of_turn_ids: list[int]  # the trained terminators at which generation stops
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # of the entries
    # Of prompts for the model to answer.
    column_names: list[str] = field(default_factory=list)
    eval_column_names: list[str] = field(default_factory=list)
    has_chats: bool = False
    stream: Stream | None = None  # if there is one, `train` and `counts` are of its first block

    @property
    def fingerprint(self) -> str:
        """A digest of the training examples, wherever they were read from."""
        return self.train.fingerprint


@printable_errors()
def prepare(
    config: RunConfig,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    *,
    rows_needed: int | None = None,
    reader: RowReader | None = None,
    is_multimodal: bool = False,
    is_on_all_hosts: bool = False,
) -> PreparedData:
    """Reads, tokenises and splits a run's data sets.

    Args:
      config: The run, with `datasets` or `test_datasets`.
      tokenizer: From `load_tokenizer`. Rows of token ids need none.
      vocab_size: The rows of the model's embedding.
      rows_needed: The rows of all updates together. Without them, a stream is read to its end.
      reader: How the run's method reads and fits a row. Without it, each row is one sequence.
      is_multimodal: Whether the model could see images. Rows that have them are then refused.
      is_on_all_hosts: Whether the hosts of a pod call this together, and so can share the work.
    """
    if not config.datasets and not config.test_datasets:
        raise UserError("There is no data. Add datasets: [{path: FILE}].")
    config = config.replace(chat_template_date=config.chat_template_date or date.today())
    preparer = Preparer(
        config,
        tokenizer,
        vocab_size,
        reader,
        is_multimodal=is_multimodal,
        is_on_all_hosts=is_on_all_hosts,
    )
    test = own = preparer.prepare(config.datasets, TRAINING_SPLITS, rows_needed)
    train = own.examples
    counts = own.counts
    evaluation = None
    eval_counts = None
    if config.test_datasets:
        test = preparer.prepare(config.test_datasets, EVALUATION_SPLITS, rows_needed=None)
        evaluation = filtered(test.examples, config, test.counts)
        eval_counts = _with_totals(test.counts, evaluation)
    train = filtered(train, config, counts, evaluation)
    if evaluation is not None and config.data_version > 1 and not config.train_on_test_rows:
        train = without_test_rows(train, evaluation, counts)
    if config.val_set_size:
        train, evaluation = hold_out(train, config)
        counts.held_out = len(evaluation)
    if own.stream:
        own.stream.begin(train, evaluation, counts)
    elif shares_of(config.datasets):  # after holding out, so that no repeat is on both sides
        mix = mixed(train, np.array(own.entry_of_part)[train.part_numbers], config)
        counts.repeated = len(mix) - len(train)
        train = mix
    return PreparedData(
        train=train,
        eval=evaluation,
        counts=_with_totals(counts, train),
        eval_counts=eval_counts,
        end_of_turn_ids=sorted(
            train.trained(x for each in own.reports for x in each.terminator_ids)
        ),
        column_names=own.column_names,
        eval_column_names=test.column_names,
        has_chats=any(report.has_chats for report in own.reports),
        chat_template_kwargs=_template_variables(config.datasets or config.test_datasets),
        stream=own.stream,
    )


def _template_variables(specs: Sequence[DatasetSpec]) -> dict[str, Any]:
    """Returns the entries' `chat_template_kwargs`, without those on which they disagree."""
    given = [item for spec in specs for item in spec.chat_template_kwargs.items()]
    merged = dict(given)
    disputed = {name for name, value in given if value != merged[name]}
    if disputed:
        log.info(
            "The data sets differ in chat_template_kwargs (%s), so prompts leave that unset.",
            ", ".join(sorted(disputed)),
        )
    return {name: value for name, value in merged.items() if name not in disputed}


def _with_totals(counts: Counts, examples: Examples) -> Counts:
    return replace(
        counts,
        kept=len(examples),
        tokens=int(examples.lengths.sum(dtype=np.int64)),
        supervised_tokens=examples.supervised_tokens,
    )

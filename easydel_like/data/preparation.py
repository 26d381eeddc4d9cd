"""A run's data sets, tokenised and split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log
from easydel_like.data import store
from easydel_like.data.chat.dates import writes_date
from easydel_like.data.counts import Counts
from easydel_like.data.entry import MEDIA_NOTE, ROW_KEYS, Entry
from easydel_like.data.examples import Examples
from easydel_like.data.groups import RowReader
from easydel_like.data.holding_out import hold_out, without_test_rows
from easydel_like.data.reading.sources import (
    EVALUATION_SPLITS,
    TRAINING_SPLITS,
    Source,
    note_unused,
    open_source,
)
from easydel_like.data.reading.token_files import read_token_files
from easydel_like.data.selection import filtered, mixed, rows_needed_of, shares_of
from easydel_like.data.store import Report, Stored
from easydel_like.data.terminal import printable, printable_errors
from easydel_like.data.tokenizer import Tokenizer, tokenizer_digest
from easydel_like.data.tokenizing import LayoutCheck, Tokenizing

# The keys of a run that change its tokens, and so belong in the cache's key.
TOKENISING_KEYS = {
    "sequence_len",
    "excess_length_strategy",
    "train_on_inputs",
    "ignore_token_zero",
    "eot_tokens",
    "max_prompt_len",
    "data_version",
    "max_completion_length",
    "rl",
}
TOKEN_FILE_KEYS = ("memmap_dtype", "label_mask_paths")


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
) -> PreparedData:
    """Reads, tokenises and splits a run's data sets.

    Args:
      config: The run, with `datasets` or `test_datasets`.
      tokenizer: From `load_tokenizer`. Rows of token ids need none.
      vocab_size: The rows of the model's embedding.
      rows_needed: The rows of all updates together. A stream is read only until it fills them.
      reader: How the run's method reads and fits a row. Without it, each row is one sequence.
      is_multimodal: Whether the model could see images. Rows that have them are then refused.
    """
    if not config.datasets and not config.test_datasets:
        raise UserError("There is no data. Add datasets: [{path: FILE}].")
    config = config.replace(chat_template_date=config.chat_template_date or date.today())
    preparer = _Preparer(config, tokenizer, vocab_size, reader, is_multimodal=is_multimodal)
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
    if shares_of(config.datasets):  # after holding out, so that no repeat is on both sides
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


class _Split(NamedTuple):
    """What the entries of `datasets`, or those of `test_datasets`, come to."""

    examples: Examples
    counts: Counts
    reports: list[Report]
    entry_of_part: list[int]

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.reports for name in each.column_names))


class _Preparer:
    """Gets each entry's tokens from its token files, from the cache, or by tokenising it."""

    def __init__(
        self,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        reader: RowReader | None,
        *,
        is_multimodal: bool,
    ) -> None:
        self._is_multimodal = is_multimodal
        self._config = config
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._reader = reader
        self._check_layout = LayoutCheck()
        cache = config.dataset_prepared_path
        if cache and "://" in cache:
            raise UserError(
                f"dataset_prepared_path is {cache}, but the cache is memory-mapped. "
                "Give a local folder."
            )
        self._cache = Path(cache).expanduser() if cache else None

    def prepare(
        self, specs: Sequence[DatasetSpec], splits: Sequence[str], rows_needed: int | None
    ) -> _Split:
        # All are opened first, so that a wrong path shows before the long work on the others.
        sources = [open_source(spec, splits) for spec in specs]
        parts = []
        reports = []
        entry_of_part = []
        needed = rows_needed_of(specs, rows_needed)
        for number, (spec, source) in enumerate(zip(specs, sources, strict=True)):
            own_parts, report = self._entry(spec, source, needed[number])
            entry_of_part += [number] * len(own_parts)
            self._announce(source.name, report)
            parts += own_parts
            reports.append(report)
        counts = Counts.total(report.counts for report in reports)
        return _Split(Examples(parts), counts, reports, entry_of_part)

    def _entry(self, spec: DatasetSpec, source: Source, rows_needed: int | None) -> Stored:
        if source.holds_tokens:
            return self._token_files(spec, source)
        if spec.type == "memmap":
            raise UserError(
                f"type is memmap, but {source.name} is no local file. "
                "Give the path of the token files."
            )
        key = self._cache_key(spec, source)
        if self._cache and key and (folder := self._cache / key).exists():
            if stored := store.load(folder):
                log.info("The tokens of %s come from %s.", source.name, folder)
                return stored
            log.warning("The cache %s is damaged, so %s is tokenised again.", folder, source.name)
        entry = Entry(spec, self._config, self._tokenizer)
        tokenizing = Tokenizing(entry, self._reader, self._vocab_size, self._check_layout)
        return store.build(
            lambda write: tokenizing.run(source, write, rows_needed),
            self._vocab_size,
            self._cache,
            key,
        )

    def _token_files(self, spec: DatasetSpec, source: Source) -> Stored:
        if self._reader or spec.type == "last_answer":
            raise UserError(
                f"{source.name} holds a flat run of tokens, so it has no rows to read as prompts, "
                "answers or groups. Give rows, as JSONL or Parquet."
            )
        parts, counts = read_token_files(source.files, spec, self._config, self._vocab_size)
        eos_id = self._tokenizer.eos_token_id if self._tokenizer is not None else None
        report = Report(
            counts=counts,
            notes={},
            terminator_ids=[] if eos_id is None else [eos_id],
            unused_keys=[
                key
                for key in spec.changed("formatting_func", *ROW_KEYS)
                if key not in TOKEN_FILE_KEYS
            ],
        )
        return Stored(parts, report)

    @cached_property
    def _tokenizer_digest(self) -> str | None:
        return None if self._tokenizer is None else tokenizer_digest(self._tokenizer)

    def _cache_key(self, spec: DatasetSpec, source: Source) -> str | None:
        """Returns the name of the entry's folder in the cache, or None if it is not cached."""
        if self._cache is None:
            return None
        kind = type(self._reader)
        is_users = self._reader and not kind.__module__.startswith("easydel_like.")
        has_function = spec.formatting_func or spec.transform or is_users
        if has_function or not (source.files or source.fingerprint):
            log.info(
                "The tokens of %s are not kept: a function, a list or a stream can change unseen.",
                source.name,
            )
            return None
        settings = [
            spec.model_dump(exclude={"weight"}),
            self._config.model_dump(include=TOKENISING_KEYS),
            kind.__qualname__,
            self._vocab_size,
            self._tokenizer_digest,
            writes_date(self._tokenizer) and self._config.chat_template_date,
            source.fingerprint,
        ]
        return store.cache_key(settings, source.files)

    def _announce(self, name: str, report: Report) -> None:
        """Logs an entry's warnings, or raises if nothing is left of it."""
        counts = report.counts
        notes = dict(report.notes)
        if not counts.read:
            raise UserError(f"{name} has no rows. Check the file, and split.")
        if (media := notes.pop(MEDIA_NOTE, None)) and self._is_multimodal:
            raise UserError(
                f"{media}, but a multimodal model is trained on text alone here. Leave such rows "
                "out, or remove the column if their text makes sense without it."
            )
        total = f"{counts.read + counts.added:,} {'examples' if counts.added else 'rows'}"
        losses = [
            f"{rows:,} of {total} dropped: {reason}. {notes.pop(reason, '')}".rstrip()
            for reason, rows in counts.dropped.items()
        ]
        if not counts.kept:
            raise UserError(f"Nothing is left of {name}. {' '.join([*losses, *notes.values()])}")
        note_unused(report.unused_keys, name)
        if counts.truncated:
            first = notes.pop("truncated")
            losses.append(f"{counts.truncated:,} of {total} truncated to sequence_len. {first}")
        for loss in losses:
            log.warning("%s", printable(f"{name}: {loss}"))
        for note in notes.values():
            log.warning("%s", printable(note))

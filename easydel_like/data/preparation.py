"""A run's data sets, tokenised and split."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log, progress
from easydel_like.data import store
from easydel_like.data.columns import CHAT_KEYS
from easydel_like.data.counts import Counts
from easydel_like.data.draft import Draft, Notes
from easydel_like.data.encoding import Encoder
from easydel_like.data.examples import Examples
from easydel_like.data.findings import Findings
from easydel_like.data.fitting import Fitter
from easydel_like.data.shapes import Drafter
from easydel_like.data.sources import EVALUATION_SPLITS, TRAINING_SPLITS, Source, note_unused, open_source
from easydel_like.data.store import Report, Stored, Write
from easydel_like.data.terminal import printable, printable_errors
from easydel_like.data.token_files import read_token_files
from easydel_like.data.tokenizer import Tokenizer, tokenizer_digest

BATCH_ROWS, BATCH_CHARACTERS = 1000, 2_000_000
TOKENISING_KEYS = {"sequence_len", "excess_length_strategy", "train_on_inputs", "ignore_token_zero", "eot_tokens"}
ROW_KEYS = (*CHAT_KEYS, "field", "formatting_func", "response_template", "split_long_text", "train_on_inputs")
# A stream that has this many rows dropped on end may never give another example.
MOST_FRUITLESS_ROWS = 100_000


@dataclass(frozen=True)
class PreparedData:
    train: Examples
    eval: Examples | None
    counts: Counts  # of `datasets`
    eval_counts: Counts | None  # of `test_datasets`
    end_of_turn_ids: list[int]  # the trained terminators at which generation stops
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)  # of the entries

    @property
    def fingerprint(self) -> str:
        """Of the training tokens and masks, wherever they were read from."""
        return self.train.fingerprint


@printable_errors()
def prepare(
    config: RunConfig, tokenizer: Tokenizer | None, vocab_size: int, *, rows_needed: int | None = None
) -> PreparedData:
    """`vocab_size` counts the embedding's rows. A stream is read until it fills `rows_needed` rows of updates."""
    if not config.datasets and not config.test_datasets:
        raise UserError("There is no data. Add datasets: [{path: FILE}].")
    preparer = _Preparer(config, tokenizer, vocab_size)
    train, counts, terminators = preparer.entries(config.datasets, TRAINING_SPLITS, rows_needed)
    evaluation, eval_counts = None, None
    if config.test_datasets:
        evaluation, eval_counts, _ = preparer.entries(config.test_datasets, EVALUATION_SPLITS, None)
        eval_counts = _of(evaluation, eval_counts)
    elif config.val_set_size:
        train, evaluation = _hold_out(train, config)
        counts.held_out = len(evaluation)
    return PreparedData(
        train=train,
        eval=evaluation,
        counts=_of(train, counts),
        eval_counts=eval_counts,
        end_of_turn_ids=sorted(train.trained(terminators)),
        chat_template_kwargs=_template_variables(config.datasets or config.test_datasets),
    )


def _template_variables(specs: Sequence[DatasetSpec]) -> dict[str, Any]:
    """The entries' `chat_template_kwargs`, without those to which they give different values."""
    given = [item for spec in specs for item in spec.chat_template_kwargs.items()]
    merged = dict(given)
    disputed = {name for name, value in given if value != merged[name]}
    if disputed:
        log.info(
            "The data sets differ in chat_template_kwargs (%s), so prompts leave that unset.",
            ", ".join(sorted(disputed)),
        )
    return {name: value for name, value in merged.items() if name not in disputed}


def _of(examples: Examples, counts: Counts) -> Counts:
    tokens = int(examples.lengths.sum(dtype=np.int64))
    return replace(counts, kept=len(examples), tokens=tokens, supervised_tokens=examples.supervised_tokens)


def _held_out_count(total: int, size: float) -> int:
    return int(size) if size >= 1 else math.ceil(round(total * size, 6))


def _hold_out(examples: Examples, config: RunConfig) -> tuple[Examples, Examples]:
    """The end of the shuffled data is held out. Both sides keep file order."""
    total = len(examples)
    held = max(_held_out_count(total, config.val_set_size), 1)
    if held >= total:
        raise UserError(f"val_set_size takes {held:,} of {total:,} examples, and leaves none to train on. Lower it.")
    order = np.random.RandomState(config.seed).permutation(total) if config.shuffle else np.arange(total)
    return examples.select(np.sort(order[:-held])), examples.select(np.sort(order[-held:]))


class _Preparer:
    def __init__(self, config: RunConfig, tokenizer: Tokenizer | None, vocab_size: int) -> None:
        self._config, self._tokenizer, self._vocab_size = config, tokenizer, vocab_size
        cache = config.dataset_prepared_path
        if cache and "://" in cache:
            raise UserError(f"dataset_prepared_path is {cache}, but the cache is memory-mapped. Give a local folder.")
        self._cache = Path(cache).expanduser() if cache else None

    def entries(
        self, specs: Sequence[DatasetSpec], splits: Sequence[str], rows_needed: int | None
    ) -> tuple[Examples, Counts, set[int]]:
        # All are opened first, so that a wrong path shows before the long work on the others.
        sources = [open_source(spec, splits) for spec in specs]
        parts, reports = [], []
        for spec, source in zip(specs, sources, strict=True):
            own_parts, report = self._entry(spec, source, rows_needed)
            self._announce(source.name, report)
            parts += own_parts
            reports.append(report)
        terminators = {token for report in reports for token in report.terminator_ids}
        terminators -= {token for report in reports for token in report.inner_ids}
        return Examples(parts), Counts.total(report.counts for report in reports), terminators

    def _entry(self, spec: DatasetSpec, source: Source, rows_needed: int | None) -> Stored:
        if source.holds_tokens:
            parts, counts = read_token_files(source.files, spec, self._config, self._vocab_size)
            eos = getattr(self._tokenizer, "eos_token_id", None)
            return parts, Report(counts, {}, [] if eos is None else [eos], spec.changed(*ROW_KEYS, "append_eos"))
        if spec.type == "memmap":
            raise UserError(f"type is memmap, but {source.name} is no local file. Give the path of the token files.")
        key = self._key(spec, source)
        if self._cache and key and (folder := self._cache / key).exists():
            if stored := store.load(folder):
                log.info("The tokens of %s come from %s.", source.name, folder)
                return stored
            log.warning("The cache %s is damaged, so %s is tokenised again.", folder, source.name)
        return store.build(partial(self._tokenise, spec, source, rows_needed), self._vocab_size, self._cache, key)

    @cached_property
    def _tokenizer_digest(self) -> str | None:
        return None if self._tokenizer is None else tokenizer_digest(self._tokenizer)

    def _key(self, spec: DatasetSpec, source: Source) -> str | None:
        if self._cache is None:
            return None
        if spec.formatting_func or not (source.files or source.fingerprint):
            log.info("The tokens of %s are not kept: a function, a list or a stream can change unseen.", source.name)
            return None
        settings = [spec.model_dump(), self._config.model_dump(include=TOKENISING_KEYS), self._vocab_size]
        return store.cache_key([*settings, self._tokenizer_digest, source.fingerprint], source.files)

    def _tokenise(self, spec: DatasetSpec, source: Source, rows_needed: int | None, write: Write) -> Report:
        counts = Counts()
        notes: Notes = {}
        encoder = Encoder(spec, self._config, self._tokenizer)
        findings = Findings()
        drafter = Drafter(spec, self._config, encoder, notes, findings)
        fitter = Fitter(self._config, self._vocab_size, counts, notes)
        if source.is_stream and rows_needed is None:
            log.info("%s is a stream, and is read to its end. If it has none, set max_steps.", source.name)
        drafts = (draft for row in source.rows() for draft in drafter.drafts(row))
        limit = rows_needed if source.is_stream else None
        is_full, last_fruitful = False, 0
        with progress("Tokenising", unit=" rows") as bar:
            for batch in _batched(drafts, min(BATCH_ROWS, limit or BATCH_ROWS)):
                examples = []
                for draft, example in zip(batch, encoder.encode(batch), strict=True):
                    kept = fitter.fit(example, draft)
                    examples += kept
                    if draft.is_extra:
                        counts.added += 1
                    else:
                        counts.read += 1
                    counts.kept += len(kept)
                    counts.tokens += sum(len(piece.input_ids) for piece in kept)
                    if is_full := limit is not None and self._fills(counts, limit):
                        break
                write(examples)
                bar.update(len(batch))
                last_fruitful = counts.read if examples else last_fruitful
                if is_full:
                    break
                if limit and counts.read - last_fruitful >= MOST_FRUITLESS_ROWS:
                    notes["stream"] = f"{source.name} is read no further, since its latest rows were all dropped."
                    break
        return Report(
            counts=counts,
            notes=notes | findings.warnings(source.name),
            terminator_ids=sorted(encoder.terminator_ids()),
            unused_keys=drafter.unused_keys(),
            inner_ids=sorted(encoder.inner_ids()),
        )

    def _fills(self, counts: Counts, rows: int) -> bool:
        config = self._config
        training = counts.kept - _held_out_count(counts.kept, config.val_set_size)
        if not config.sample_packing:
            return training >= rows
        return counts.tokens * training >= rows * config.sequence_len * max(counts.kept, 1)

    def _announce(self, name: str, report: Report) -> None:
        counts, notes = report.counts, dict(report.notes)
        if not counts.read:
            raise UserError(f"{name} has no rows. Check the file, and split.")
        total = f"{counts.read + counts.added:,} {'examples' if counts.added else 'rows'}"
        drops = [
            f"{rows:,} of {total} dropped: {reason}. {notes.pop(reason, '')}".rstrip()
            for reason, rows in counts.dropped.items()
        ]
        if not counts.kept:
            raise UserError(f"Nothing is left of {name}. {' '.join([*drops, *notes.values()])}")
        if self._cache:
            notes.pop("date", None)
        note_unused(report.unused_keys, name)
        if counts.truncated:
            first = notes.pop("truncated")
            drops.append(f"{counts.truncated:,} of {total} truncated to sequence_len. {first}")
        for message in [*(f"{name}: {drop}" for drop in drops), *notes.values()]:
            log.warning("%s", printable(message))


def _batched(drafts: Iterable[Draft], most_rows: int) -> Iterator[list[Draft]]:
    batch, size = [], 0
    for draft in drafts:
        batch.append(draft)
        size += len(draft.tokens[0]) if draft.tokens else sum(len(piece.text) for piece in draft.pieces)
        if len(batch) >= most_rows or size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

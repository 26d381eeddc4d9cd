"""Gets each entry's tokens: from its token files, from the cache, or by tokenising its rows."""

import copy
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log
from easydel_like.data import store
from easydel_like.data.chat.dates import writes_date
from easydel_like.data.counts import Counts
from easydel_like.data.entry import MEDIA_NOTE, ROW_KEYS, Entry
from easydel_like.data.examples import Examples
from easydel_like.data.groups import RowReader
from easydel_like.data.images.imager import imager_of
from easydel_like.data.reading.sources import (
    Source,
    note_unused,
    open_source,
)
from easydel_like.data.reading.token_files import read_token_files
from easydel_like.data.selection import rows_needed_of
from easydel_like.data.spreading import Schedule, on_one_host, spread
from easydel_like.data.store import Report, Stored
from easydel_like.data.streams import Stream
from easydel_like.data.terminal import printable
from easydel_like.data.tokenizer import Tokenizer, tokenizer_digest
from easydel_like.data.tokenizing import LayoutCheck, Tokenizing
from easydel_like.data.workers import Recipe
from easydel_like.runtime.reuse import reused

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


class Split(NamedTuple):
    """What the entries of `datasets`, or those of `test_datasets`, come to."""

    examples: Examples
    counts: Counts
    reports: list[Report]
    entry_of_part: list[int]
    stream: Stream | None  # if they go on after these examples

    @property
    def column_names(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.reports for name in each.column_names))


class Preparer:
    """Prepares lists of entries. `prepare` in preparation.py describes the arguments."""

    def __init__(
        self,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        reader: RowReader | None,
        *,
        is_multimodal: bool,
        is_on_all_hosts: bool,
    ) -> None:
        self._is_on_all_hosts = is_on_all_hosts
        self._is_multimodal = is_multimodal
        self._config = config
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._reader = reader
        self._check_layout = LayoutCheck()
        self._cache = store.cache_folder(config)

    def prepare(
        self, specs: Sequence[DatasetSpec], splits: Sequence[str], rows_needed: int | None
    ) -> Split:
        # All are opened first, so that a wrong path shows before the long work on the others.
        sources = [open_source(spec, splits) for spec in specs]
        stream = None
        entries: Iterable[Stored]
        if rows_needed and self._is_streamed(specs, sources):
            stream = self._stream(specs, sources)
            entries, has_more = stream.first_rows()
            stream = stream if has_more else None
        else:
            entries = map(self._entry_once, specs, sources, rows_needed_of(specs, rows_needed))
        parts = []
        reports = []
        entry_of_part = []
        for number, (own_parts, report) in enumerate(entries):
            entry_of_part += [number] * len(own_parts)
            self._announce(sources[number].name, report)
            parts += own_parts
            reports.append(report)
        counts = Counts.total(report.counts for report in reports)
        return Split(Examples(parts), counts, reports, entry_of_part, stream)

    def _is_streamed(self, specs: Sequence[DatasetSpec], sources: Sequence[Source]) -> bool:
        is_asked = any(spec.streaming for spec in specs) or any(x.is_stream for x in sources)
        # Token files have no rows to stream, so a stream beside them is stored as far as needed.
        has_tokens = any(source.holds_tokens for source in sources)
        return is_asked and self._config.data_version > 1 and not has_tokens

    def _stream(self, specs: Sequence[DatasetSpec], sources: Sequence[Source]) -> Stream:
        tokenizer = copy.deepcopy(self._tokenizer)
        passes = [self._tokenizing(spec, tokenizer) for spec in specs]
        return Stream(self._config, sources, passes, self._vocab_size, self._warnings)

    def _tokenizing(self, spec: DatasetSpec, tokenizer: Tokenizer | None) -> Tokenizing:
        entry = Entry(spec, self._config, tokenizer)
        return Tokenizing(entry, self._reader, self._vocab_size, self._check_layout)

    def _entry_once(self, spec: DatasetSpec, source: Source, rows_needed: int | None) -> Stored:
        """Tokenises an entry, unless an earlier run in this scope has."""
        config = self._config
        key = (
            "tokens",
            repr(self._settings(spec, source)),
            (id(self._tokenizer), id(spec.data), id(spec.formatting_func)),
            source.is_stream and rows_needed,
            spec.transform and config.model_dump_json(),  # a transform may read any key
        )
        return reused(key, lambda: self._entry(spec, source, rows_needed))

    def _entry(self, spec: DatasetSpec, source: Source, rows_needed: int | None) -> Stored:
        if spec.streaming and not source.is_stream:
            note_unused(["streaming (it needs max_steps, and rows to train on)"], source.name)
        if source.holds_tokens:
            return self._token_files(spec, source)
        if spec.type == "memmap":
            raise UserError(
                f"type is memmap, but {source.name} is no local file. "
                "Give the path of the token files."
            )
        is_fixed = self._is_fixed(spec, source)
        is_needed = self._cache or self._is_on_all_hosts
        key = self._key(spec, source) if is_fixed and is_needed else None
        stored = self._cached(source, key)
        schedule: Schedule = on_one_host
        if self._is_on_all_hosts:
            from easydel_like.data import pod  # it imports JAX, which is slow

            if pod.is_worth_sharing(key, is_cached=stored is not None):
                schedule = pod.on_all_hosts
        if stored and schedule is on_one_host:
            return stored
        recipe = Recipe(spec, self._config, self._tokenizer, self._reader, self._vocab_size)
        elsewhere = partial(spread, recipe, schedule) if is_fixed else None
        tokenizing = self._tokenizing(spec, self._tokenizer)
        stored = store.build(
            lambda write: tokenizing.run(source, write, rows_needed, elsewhere),
            self._vocab_size,
            self._cache,
            key if self._cache else None,
        )
        # Other hosts have read some of the images, and this one must have them too.
        return stored if schedule is on_one_host else stored.with_checked_images()

    def _cached(self, source: Source, key: str | None) -> Stored | None:
        if self._cache is None:
            return None
        if key is None:
            log.info(
                "The tokens of %s are not kept: a function, a list or a stream can change unseen.",
                source.name,
            )
            return None
        folder = self._cache / key
        stored = store.load_if_current(folder)
        if stored:
            log.info("The tokens of %s come from %s.", source.name, folder)
        elif folder.exists():
            problem = "is damaged, or an image has changed"
            log.warning("The cache %s %s, so %s is tokenised again.", folder, problem, source.name)
        return stored

    def _token_files(self, spec: DatasetSpec, source: Source) -> Stored:
        if self._reader or spec.type == "last_answer":
            raise UserError(
                f"{source.name} holds a flat run of tokens, so it has no rows to read as prompts, "
                "answers or groups. Give rows, as JSONL or Parquet."
            )
        paths = [path for path in source.files if isinstance(path, Path)]
        if len(paths) < len(source.files):
            raise UserError(
                f"{source.name} holds token ids, which are memory-mapped. Mount the bucket with "
                "gcsfuse, or copy the files, and give their local path."
            )
        parts, counts = read_token_files(paths, spec, self._config, self._vocab_size)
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

    def _is_fixed(self, spec: DatasetSpec, source: Source) -> bool:
        """Whether the entry's tokens follow from its settings and its stored rows alone."""
        is_users = self._reader and not type(self._reader).__module__.startswith("easydel_like.")
        has_function = spec.formatting_func or spec.transform or is_users
        return not has_function and bool(source.files or source.fingerprint)

    def _key(self, spec: DatasetSpec, source: Source) -> str:
        """Returns a digest of all that the entry's tokens follow from."""
        settings = [*self._settings(spec, source), self._tokenizer_digest]
        return store.cache_key(settings, source.files)

    def _settings(self, spec: DatasetSpec, source: Source) -> list[object]:
        return [
            spec.model_dump(exclude={"weight"}),
            self._config.model_dump(include=TOKENISING_KEYS),
            type(self._reader).__qualname__,
            self._vocab_size,
            (self._config.has_tools, bool(self._config.environment_factory)),
            imager_of(self._tokenizer),
            writes_date(self._tokenizer) and self._config.chat_template_date,
            source.fingerprint,
        ]

    def _announce(self, name: str, report: Report) -> None:
        """Logs an entry's warnings, or raises if nothing is left of it."""
        if not report.counts.read:
            raise UserError(f"{name} has no rows. Check the file, and split.")
        warnings = self._warnings(name, report)
        if not report.counts.kept:
            reasons = " ".join(text.removeprefix(f"{name}: ") for text in warnings.values())
            raise UserError(f"Nothing is left of {name}. {reasons}")
        note_unused(report.unused_keys, name)
        for text in warnings.values():
            log.warning("%s", text)

    def _warnings(self, name: str, report: Report) -> dict[str, str]:
        """Returns what to say of an entry's rows, by kind."""
        counts = report.counts
        notes = dict(report.notes)
        if (media := notes.pop(MEDIA_NOTE, None)) and self._is_multimodal:
            raise UserError(
                f"{media}, which cannot be trained on: only images can, in chats, and with the "
                "models that docs/guides/images.md lists. Leave such rows out, or remove the "
                "column if their text makes sense without it."
            )
        total = f"{counts.read + counts.added:,} {'examples' if counts.added else 'rows'}"
        losses = {
            reason: f"{rows:,} of {total} dropped: {reason}. {notes.pop(reason, '')}".rstrip()
            for reason, rows in counts.dropped.items()
        }
        truncation = notes.pop("truncated", "")
        if counts.truncated:
            cut = f"{counts.truncated:,} of {total} truncated to sequence_len."
            losses["truncated"] = f"{cut} {truncation}"
        named = {kind: f"{name}: {loss}" for kind, loss in losses.items()}
        return {kind: printable(text) for kind, text in (named | notes).items()}

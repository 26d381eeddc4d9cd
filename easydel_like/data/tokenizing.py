"""The one pass over rows: they are drafted, encoded and fitted, a chunk at a time."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.console import log, progress
from easydel_like.data import counts as reasons
from easydel_like.data.counts import Counts
from easydel_like.data.draft import DraftGroup
from easydel_like.data.drafting import RowDrafter
from easydel_like.data.encoding import Encoder
from easydel_like.data.entry import Entry
from easydel_like.data.example import Example, ExampleGroup, GroupLayout
from easydel_like.data.findings import Findings
from easydel_like.data.fitting import Fitter, has_one_answer_twice
from easydel_like.data.groups import RowReader
from easydel_like.data.holding_out import held_out_count
from easydel_like.data.images.marks import refuse_marks, with_pictures
from easydel_like.data.matching import common_prefix_length
from easydel_like.data.reading.columns import CHAT_KEYS
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import Source
from easydel_like.data.store import Report, Write

CHUNK_ROWS = 1000
CHUNK_CHARACTERS = 2_000_000
ROWS_BEFORE_SPREADING = 10_000
# A stream that has this many rows dropped on end may never give another example.
MOST_ROWS_DROPPED_ON_END = 100_000


class LayoutCheck:
    """Refuses a group that is laid out otherwise than a run's first.

    Attributes:
      layout: That of the first group, once there is one.
    """

    def __init__(self) -> None:
        self.layout: GroupLayout | None = None
        self._first = ""

    def __call__(self, group: ExampleGroup, where: str) -> None:
        if self.layout is None:
            self.layout = group.layout
            self._first = where
        elif group.layout != self.layout:
            raise UserError(
                f"{where}: its group has {group.layout}, but that of {self._first} has "
                f"{self.layout}. Give all groups the same size and the same names of numbers."
            )


class Outcome(NamedTuple):
    """What some rows came to, in another process or on another host."""

    groups: list[ExampleGroup]
    counts: Counts
    findings: Findings
    keys_used: set[str]
    terminator_ids: set[int]


# Is given an entry's first row, which settles how the others are read, and the rows still to do.
Spread = Callable[[Row, Iterator[Row]], Iterator[Outcome]]


class Tokenizing:
    """Turns the rows of one entry into groups of examples.

    Attributes:
      counts: What has become of the rows so far.
      drops_bad_rows: Whether a row that cannot be read is dropped and counted, and is no error.
    """

    def __init__(
        self,
        entry: Entry,
        reader: RowReader | None,
        vocab_size: int,
        check_layout: LayoutCheck | None = None,
    ) -> None:
        self.counts = Counts()
        self.drops_bad_rows = False
        self._others_terminators: set[int] = set()
        self._entry = entry
        self._reader = reader
        self._vocab_size = vocab_size
        self._check_layout = check_layout or LayoutCheck()
        self._draft = RowDrafter(entry, reader)
        self._encoder = Encoder(entry.spec, entry.vocabulary)

    def groups_of(self, row: Row) -> list[ExampleGroup]:
        """Returns what is kept of one row."""
        return [group for kept in self._kept(self._draft(row)) for group in kept]

    def outcome_of(self, rows: Iterable[Row]) -> Outcome:
        """Returns what these rows come to, whatever came before them."""
        self.counts = Counts()
        groups: list[ExampleGroup] = []
        self._add(rows, groups.extend, lambda _: None)
        entry = self._entry
        findings = entry.findings.taken()
        return Outcome(groups, self.counts, findings, set(entry.keys_used), self._terminator_ids())

    def run(
        self, source: Source, write: Write, rows_needed: int | None, spread: Spread | None = None
    ) -> Report:
        """Hands a source's groups to `write`, and returns what became of its rows.

        Args:
          source: The rows.
          write: Is given the groups in order, some at a time.
          rows_needed: The rows of updates after which a stream is read no further.
          spread: Tokenises the rest of a large source elsewhere.
        """
        name = source.name
        rows_needed = rows_needed if source.is_stream else None
        if source.is_stream and rows_needed is None:
            log.info("%s is a stream, and is read to its end. If it has none, set max_steps.", name)
        rows = source.rows()
        with progress("Tokenising", unit=" rows") as bar:
            if rows_needed:
                self._add_until_filled(source, write, rows_needed)
            elif spread and (first := next(rows, None)):
                here = [copy.deepcopy(first)], itertools.islice(rows, ROWS_BEFORE_SPREADING - 1)
                self._add(itertools.chain(*here), write, bar.update)
                for outcome in spread(first, rows):
                    self._take_in(outcome, name, write)
                    bar.update(outcome.counts.read)
            else:
                self._add(rows, write, bar.update)
        return self._report(name)

    def run_block(self, name: str, rows: Iterable[Row], write: Write) -> Report:
        """Is `run` for the next rows of a stream. It shows no bar, and reports on them alone."""
        self.counts = Counts()
        self._add(rows, write, lambda _: None)
        return self._report(name)

    def _add(self, rows: Iterable[Row], write: Write, advance: Callable[[int], object]) -> None:
        for chunk in _chunks(itertools.chain.from_iterable(map(self._drafted, rows)), CHUNK_ROWS):
            write([group for kept in self._kept(chunk) for group in kept])
            advance(len(chunk))

    def _drafted(self, row: Row) -> list[DraftGroup]:
        try:
            return self._draft(row)
        except UserError as error:
            if not self.drops_bad_rows:
                raise
            self.counts.read += 1
            self.counts.drop(reasons.UNREADABLE)
            self._entry.findings.note(reasons.UNREADABLE, f"The first is {error}")
            return []

    def _take_in(self, outcome: Outcome, name: str, write: Write) -> None:
        for group in outcome.groups:
            self._check_layout(group, f"a late row of {name}")
        write(outcome.groups)
        self.counts = Counts.total([self.counts, outcome.counts])
        self._entry.findings.add(outcome.findings)
        self._entry.keys_used |= outcome.keys_used
        self._others_terminators |= outcome.terminator_ids

    def _add_until_filled(self, source: Source, write: Write, rows_needed: int) -> None:
        """Stores the start of a stream, as a run of `data_version` 1 must to go on."""
        drafts = itertools.chain.from_iterable(map(self._draft, source.rows()))
        read_at_last_kept = 0
        for chunk in _chunks(drafts, min(CHUNK_ROWS, rows_needed)):
            groups: list[ExampleGroup] = []
            for kept in self._kept(chunk):
                groups += kept
                if self._fills(rows_needed):
                    break
            write(groups)
            if groups:
                read_at_last_kept = self.counts.read
            has_dried_up = self.counts.read - read_at_last_kept >= MOST_ROWS_DROPPED_ON_END
            if self._fills(rows_needed) or has_dried_up:
                return

    def _report(self, name: str) -> Report:
        return Report(
            counts=self.counts,
            notes=self._entry.findings.taken().warnings(name),
            terminator_ids=sorted(self._terminator_ids() | self._others_terminators),
            unused_keys=self._entry.unused_keys(),
        )

    def _terminator_ids(self) -> set[int]:
        """Returns the ids that may end an answer. A text that the model continues ends with EOS."""
        entry = self._entry
        if entry.config.reads_prompts and entry.keys_used.isdisjoint(CHAT_KEYS):
            return {entry.vocabulary.tokenizer.eos_token_id} - {None}
        return entry.vocabulary.terminator_ids()

    def _kept(self, chunk: list[DraftGroup]) -> Iterator[Sequence[ExampleGroup]]:
        """Yields what is kept of each drafted group, and counts it."""
        encoded = self._encoder.encode([draft for group in chunk for draft in group.drafts])
        counts = self.counts
        for drafted in chunk:
            drafts = drafted.drafts
            if drafts[0].is_extra:
                counts.added += 1
            else:
                counts.read += 1
            may_split = any(draft.splittable for draft in drafts)
            fitter = Fitter(self._entry, counts, drafts[0].where, may_split)
            kept = self._fitted(drafted, list(itertools.islice(encoded, len(drafts))), fitter)
            counts.added += max(fitter.groups_seen - 1, 0)
            for group in kept:
                self._check_layout(group, fitter.where)
                counts.kept += 1
                counts.tokens += group.length + len(group.overflow)
            yield kept

    def _fitted(
        self, drafted: DraftGroup, encoded: list[Example | None], fitter: Fitter
    ) -> Sequence[ExampleGroup]:
        examples = []
        for example, draft in zip(encoded, drafted.drafts, strict=True):
            if example is None:
                return fitter.drop(reasons.NO_RESPONSE if draft.contents else reasons.EMPTY)
            if drafted.start_ids is not None:
                example = _starting_with(drafted.start_ids, example)
            elif not len(example.input_ids):
                return fitter.drop(reasons.EMPTY)
            check_ids(example.input_ids, self._vocab_size, fitter.where)
            if draft.images:
                example = with_pictures(example, draft.images, fitter.where)
            elif self._entry.config.data_version > 1:
                refuse_marks(example.input_ids, self._entry.imager, fitter.where)
            examples.append(example)
        if drafted.start_ids is None:
            examples = [self._with_usual_mask(example) for example in examples]
            if not all(example.supervised.any() for example in examples):
                return fitter.drop(reasons.UNSUPERVISED)
        else:
            prompt, *answers = examples
            examples = [_after(prompt, answer) for answer in answers or [prompt]]
        group = ExampleGroup(examples, drafted.extras, drafted.origin, row=drafted.row)
        if drafted.start_ids is not None and has_one_answer_twice(group):
            return fitter.drop(reasons.SAME_ANSWERS)
        truncated = self.counts.truncated
        kept = self._reader.fit(group, fitter) if self._reader else fitter.cut(group)
        images = min(len(example.images) for example in examples)
        if any(len(example.images) < images for each in kept for example in each.examples):
            self.counts.truncated = truncated
            return fitter.drop(reasons.CUT_IMAGE, remedy="Raise sequence_len, or set image_size.")
        if not images:
            return kept
        # A method's `fit` may have supervised the whole prompt.
        return [
            x._replace(examples=list(map(Example.with_unscored_images, x.examples))) for x in kept
        ]

    def _with_usual_mask(self, example: Example) -> Example:
        if self._entry.config.ignore_token_zero:
            example.supervised[example.input_ids == 0] = False
        example.supervised[0] = False
        return example

    def _fills(self, rows_needed: int) -> bool:
        """Whether a stream has given the rows that the run needs, beside those held out."""
        config = self._entry.config
        kept = self.counts.kept
        if config.reads_prompts:  # rows count completions, of which a prompt gives several
            return kept >= rows_needed
        for_training = kept - held_out_count(kept, config.val_set_size)
        if not config.sample_packing:
            return for_training >= rows_needed
        layout = self._check_layout.layout or GroupLayout()
        # Answers may share their prompt, and then take less room.
        tokens_needed = (
            rows_needed * config.sequence_len * (layout.size if layout.has_prompt else 1)
        )
        return self.counts.tokens * for_training >= tokens_needed * max(kept, 1)


def check_ids(ids: np.ndarray, vocab_size: int, where: str) -> None:
    """Refuses an id that the model has no embedding for."""
    if len(ids) and (ids.min() < 0 or ids.max() >= vocab_size):
        wrong = ids[(ids < 0) | (ids >= vocab_size)][0]
        raise UserError(
            f"{where}: token id {wrong} is outside the model's vocabulary of {vocab_size}. Use the "
            "model's own tokenizer."
        )


def _starting_with(start_ids: list[int], example: Example) -> Example:
    """Puts ids such as BOS before an example, unless it starts with them."""
    if example.input_ids[: len(start_ids)].tolist() == start_ids:
        return example
    ids = np.concatenate([start_ids, example.input_ids])
    return Example(ids, np.pad(example.supervised, (len(start_ids), 0)))


def _after(prompt: Example, whole: Example) -> Example:
    """Marks where an answer starts. A token that merges across the prompt's end is the answer's."""
    length = common_prefix_length(prompt.input_ids.tolist(), whole.input_ids.tolist())
    whole.supervised[: max(length, 1)] = False
    return whole._replace(prompt_length=length)


def _chunks(groups: Iterable[DraftGroup], most_rows: int) -> Iterator[list[DraftGroup]]:
    chunk = []
    characters = 0
    for group in groups:
        chunk.append(group)
        characters += sum(draft.size for draft in group.drafts)
        if len(chunk) >= most_rows or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk

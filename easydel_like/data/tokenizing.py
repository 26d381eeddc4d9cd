"""The pass over one data set: rows are drafted, encoded, fitted and written, a chunk at a time."""

import array
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import log, progress
from easydel_like.data.counts import Counts
from easydel_like.data.draft import DraftGroup, Notes
from easydel_like.data.encoding import Encoder
from easydel_like.data.examples import Example, GroupTable, origin_of
from easydel_like.data.findings import Findings
from easydel_like.data.fitting import Fitter
from easydel_like.data.groups import Grouper, GroupLayout
from easydel_like.data.holding_out import held_out_count
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import Source
from easydel_like.data.shapes import Drafter
from easydel_like.data.store import Report, Write
from easydel_like.data.tokenizer import Tokenizer
from easydel_like.data.vocabulary import Vocabulary
from easydel_like.data.weights import joined_weights

CHUNK_ROWS = 1000
CHUNK_CHARACTERS = 2_000_000
# A stream that has this many rows dropped on end may never give another example.
MOST_ROWS_DROPPED_ON_END = 100_000


class TokenizingPass:
    """Tokenises one data set. It runs once.

    A stream is read only until it fills `rows_needed` rows of updates, if that is given.
    """

    def __init__(
        self,
        spec: DatasetSpec,
        source: Source,
        config: RunConfig,
        tokenizer: Tokenizer | None,
        *,
        vocab_size: int,
        rows_needed: int | None,
        grouper: Grouper | None = None,
    ) -> None:
        self._source = source
        self._config = config
        self._rows_needed = rows_needed if source.is_stream else None
        self._grouper = grouper
        self._counts = Counts()
        self._notes: Notes = {}
        self._findings = Findings()
        self._vocabulary = Vocabulary(spec, config, tokenizer)
        self._encoder = Encoder(spec, self._vocabulary)
        self._drafter = Drafter(spec, config, self._vocabulary, self._notes, self._findings)
        self._fitter = Fitter(config, vocab_size, self._counts, self._notes)
        self._sequence_lengths = array.array("i")
        self._numbers = array.array("f")

    def run(self, write: Write) -> Report:
        """Hands the kept examples to `write`, and returns what became of the rows."""
        name = self._source.name
        if self._source.is_stream and self._rows_needed is None:
            log.info("%s is a stream, and is read to its end. If it has none, set max_steps.", name)
        chunk_rows = min(CHUNK_ROWS, self._rows_needed or CHUNK_ROWS)
        read_at_last_kept = 0
        with progress("Tokenising", unit=" rows") as bar:
            for chunk in _chunks(self._draft_groups(), chunk_rows):
                examples, origins = self._examples_of(chunk)
                write(examples, origins)
                bar.update(len(chunk))
                if self._has_enough():
                    break
                if examples:
                    read_at_last_kept = self._counts.read
                dropped_on_end = self._counts.read - read_at_last_kept
                if self._rows_needed and dropped_on_end >= MOST_ROWS_DROPPED_ON_END:
                    note = f"{name} is read no further, since its latest rows were all dropped."
                    self._notes["stream"] = note
                    break
        return Report(
            counts=self._counts,
            notes=self._notes | self._findings.warnings(name),
            terminator_ids=sorted(self._vocabulary.terminator_ids()),
            unused_keys=self._unused_keys(),
        )

    def group_table(self) -> GroupTable | None:
        """Returns the written examples' groups, or None if they are plain sequences."""
        layout = self._layout
        if layout is None or layout == GroupLayout(size=1, number_names=()):
            return None
        kept = self._counts.kept
        return GroupTable(
            sequence_lengths=np.array(self._sequence_lengths, np.int32).reshape(kept, layout.size),
            numbers=np.array(self._numbers, np.float32).reshape(kept, len(layout.number_names)),
            number_names=layout.number_names,
        )

    @property
    def _layout(self) -> GroupLayout | None:
        return self._grouper.layout if self._grouper else None

    def _unused_keys(self) -> list[str]:
        return self._drafter.unused_keys()

    def _draft_groups(self) -> Iterator[DraftGroup]:
        for row in self._source.rows():
            groups = list(self._groups_of(row))
            origin = origin_of(x for group in groups for d in group.drafts for x in d.contents)
            yield from (group._replace(origin=origin) for group in groups)

    def _groups_of(self, row: Row) -> Iterator[DraftGroup]:
        if self._grouper:
            yield from self._grouper.draft_groups(row, self._drafter)
        else:
            yield from (DraftGroup([draft]) for draft in self._drafter.drafts(row))

    def _examples_of(self, chunk: list[DraftGroup]) -> tuple[list[Example], list[int]]:
        """Returns each kept group of a chunk as one example, with its origin, and counts them."""
        encoded = self._encoder.encode([draft for group in chunk for draft in group.drafts])
        examples = []
        origins = []
        for group in chunk:
            if group.drafts[0].is_extra:
                self._counts.added += 1
            else:
                self._counts.read += 1
            for example in self._kept(group, encoded):
                examples.append(example)
                origins.append(group.origin)
                self._counts.kept += 1
                self._counts.tokens += len(example.input_ids)
            if self._has_enough():
                break
        return examples, origins

    def _kept(self, group: DraftGroup, encoded: Iterator[Example | None]) -> Iterator[Example]:
        """Yields what is kept of a group, whose tokens are the next ones in `encoded`."""
        own = list(itertools.islice(encoded, len(group.drafts)))
        for sequences in self._fitter.fit(own, group.drafts):
            if len(sequences) > 1 and joined_weights(sequences) is not None:
                raise UserError(
                    f"{group.drafts[0].where} has a weight, and a group of several sequences takes "
                    "none. Return it among the Group's numbers, and apply it in the objective."
                )
            if self._grouper:
                self._record_group(sequences, group.numbers)
            yield Example.joined(sequences)

    def _record_group(self, sequences: Sequence[Example], numbers: Mapping[str, float]) -> None:
        self._sequence_lengths.extend(len(sequence.input_ids) for sequence in sequences)
        self._numbers.extend(numbers[name] for name in sorted(numbers))

    def _has_enough(self) -> bool:
        """Whether a stream has given the rows that the run needs, beside those held out."""
        if self._rows_needed is None:
            return False
        kept = self._counts.kept
        for_training = kept - held_out_count(kept, self._config.val_set_size)
        if not self._config.sample_packing:
            return for_training >= self._rows_needed
        # A group's sequences may share their prompt, and then take less room.
        size = self._layout.size if self._layout and not self._grouper else 1
        tokens_needed = self._rows_needed * self._config.sequence_len * size
        return self._counts.tokens * for_training >= tokens_needed * max(kept, 1)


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

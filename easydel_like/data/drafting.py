"""A row as the drafts of its groups, whichever method reads it."""

from collections.abc import Iterator
from functools import cached_property

from easydel_core.errors import UserError
from easydel_like.data.answer_drafts import AnswerDrafter
from easydel_like.data.answer_rows import read_last_answer
from easydel_like.data.draft import Draft, DraftGroup
from easydel_like.data.entry import Entry
from easydel_like.data.example import origin_of
from easydel_like.data.groups import Columns, Group, RowReader, group_of
from easydel_like.data.reading.row import Row
from easydel_like.data.reading.sources import as_row
from easydel_like.data.shapes import Drafter
from easydel_like.data.transforms import transform_of


class RowDrafter:
    """Drafts the rows of one entry. Without a `reader`, each row is one sequence."""

    def __init__(self, entry: Entry, reader: RowReader | None) -> None:
        self._entry = entry
        self._reader = reader
        self._answers = AnswerDrafter(entry, adds_bos=bool(reader and reader.adds_bos))
        self._transform = transform_of(entry) if entry.config.reads_prompts else None

    def __call__(self, row: Row) -> list[DraftGroup]:
        groups = list(self._groups(self._transform(row) if self._transform else row))
        origin = origin_of(x for group in groups for draft in group.drafts for x in draft.contents)
        return [group._replace(origin=origin) for group in groups]

    @cached_property
    def _sequences(self) -> Drafter:
        return Drafter(self._entry)

    def _groups(self, row: Row) -> Iterator[DraftGroup]:
        entry = self._entry
        if self._reader is None and entry.spec.type != "last_answer":
            yield from (DraftGroup([draft]) for draft in self._sequences.drafts(row))
            return
        columns = Columns(row, entry)
        group = group_of(self._reader, columns) if self._reader else read_last_answer(columns)
        if group.prompt is None:
            yield from self._of_sequences(group, columns)
            return
        yield self._answers.drafts(group, columns.row)
        if group.sequences:  # otherwise the rewards get every column
            entry.report_columns(columns.unused(), row.where)

    def _of_sequences(self, group: Group, columns: Columns) -> Iterator[DraftGroup]:
        """Yields the row's group. A lone sequence that gives several drafts gives a group each."""
        where = columns.row.where
        unused = columns.unused()
        names_read = columns.keys() - unused.keys()
        left_behind = {
            name: value
            for name, value in unused.items()
            if not any(dict(sequence).get(name) is value for sequence in group.sequences)
        }
        self._entry.report_columns(left_behind, where)
        sequences = [as_row(sequence, where) for sequence in group.sequences]
        for sequence in sequences:
            sequence.fields.mark_used(names_read)
        if len(sequences) == 1:
            for draft in self._sequences.drafts(sequences[0]):
                yield DraftGroup([draft], group.numbers)
        else:
            drafts = [self._only_draft(row, place) for place, row in enumerate(sequences)]
            yield DraftGroup(drafts, group.numbers)

    def _only_draft(self, sequence: Row, place: int) -> Draft:
        """Returns the draft of the sequence at `place` in a group of several."""
        try:
            drafts = list(self._sequences.drafts(sequence, place))
        except UserError as error:
            raise UserError(f"{error} This is sequence {place + 1} of the row's group.") from error
        if len(drafts) > 1:
            raise sequence.error(
                f"sequence {place + 1} of its group gives {len(drafts)} examples, and has room for "
                "one. If the template hides earlier answers' reasoning, give those turns as prompt "
                "and the last answer as completion. A formatting_func must return one text."
            )
        return drafts[0]

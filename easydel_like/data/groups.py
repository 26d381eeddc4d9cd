"""Groups: the sequences that an objective needs side by side, and its numbers for them."""

import numbers as number_types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.data.draft import Draft, DraftGroup
from easydel_like.data.reading.row import Fields, Row
from easydel_like.data.reading.sources import as_row
from easydel_like.data.shapes import Drafter

LARGEST_NUMBER = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Group:
    """The sequences that an objective makes of one row, and its numbers for them.

    A group is kept or dropped, held out, shuffled and packed as a whole, and batch sizes count
    groups. Its sequences lie next to each other in one row of a batch, in order, and do not attend
    to each other. Together they must fit `sequence_len`. All groups of a run have the same count of
    sequences and the same names of numbers.

    Attributes:
      sequences: Rows in any shape that supervised fine-tuning reads: `messages`, `prompt` and
        `completion`, `text`, `input_ids` and so on. Each is tokenised and masked as it is there.
      numbers: Finite numbers that the loss needs, such as a weight or a reward, by name. They
        reach it as float32.

    Example:
      A preference pair, with the margin by which the first answer should win:

      >>> def examples(row):
      ...     chosen = {"prompt": row["prompt"], "completion": row["chosen"]}
      ...     rejected = {"prompt": row["prompt"], "completion": row["rejected"]}
      ...     return Group([chosen, rejected], {"margin": row["margin"]})
      >>> group = examples({"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5", "margin": 0.5})
      >>> len(group.sequences), group.numbers
      (2, {'margin': 0.5})
    """

    sequences: Sequence[Mapping[str, Any]]
    numbers: Mapping[str, float] = field(default_factory=dict)


GroupOf = Callable[[Mapping[str, Any]], Group]


class GroupLayout(NamedTuple):
    """What all groups of a run have in common."""

    size: int
    number_names: tuple[str, ...]  # sorted

    def __str__(self) -> str:
        sequences = "1 sequence" if self.size == 1 else f"{self.size} sequences"
        if not self.number_names:
            return f"{sequences} and no numbers"
        return f"{sequences} and the numbers {', '.join(self.number_names)}"


class Grouper:
    """Calls an objective's `examples` on the rows of all data sets, and checks what it returns."""

    def __init__(self, group_of: GroupOf) -> None:
        self._group_of = group_of
        self._first_where = ""
        self.layout: GroupLayout | None = None  # that of the first group

    def draft_groups(self, row: Row, drafter: Drafter) -> Iterator[DraftGroup]:
        """Yields the row's group. A lone sequence that gives several drafts gives a group each."""
        watched = _WatchedFields(row.fields)
        group = self._checked_group(watched, row)
        numbers = {name: _checked_number(group, name, row) for name in sorted(group.numbers)}
        columns_read = frozenset(watched.columns_read)
        drafter.report_columns(_columns_left_behind(row, group, columns_read), row.where)

        sequences = [as_row(sequence, row.where) for sequence in group.sequences]
        for sequence in sequences:
            sequence.fields.mark_used(columns_read)
        if len(sequences) == 1:
            for draft in drafter.drafts(sequences[0]):
                yield DraftGroup([draft], numbers)
        else:
            drafts = [_only_draft(drafter, row, place) for place, row in enumerate(sequences)]
            yield DraftGroup(drafts, numbers)

    def _checked_group(self, fields: Fields, row: Row) -> Group:
        try:
            group = self._group_of(fields)
        except Exception as error:
            raise row.error(
                f"the objective's examples raised {error!r}. It is given one row, as a dict with "
                f"the columns {', '.join(map(str, row.fields))}."
            ) from error
        if not _is_well_formed(group):
            raise row.error(
                f"the objective's examples returned {group!r:.80}. Return a Group with a list of "
                "rows and a dict of named numbers, such as Group([row], {'weight': 1.0})."
            )
        layout = GroupLayout(len(group.sequences), tuple(sorted(group.numbers)))
        if self.layout is None:
            self.layout = layout
            self._first_where = row.where
        elif layout != self.layout:
            raise row.error(
                f"its group has {layout}, but that of {self._first_where} has {self.layout}. "
                "Give all groups the same size and the same names of numbers."
            )
        return group


class _WatchedFields(Fields):
    """A copy of a row's columns that records which of them are looked up by name."""

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.columns_read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.columns_read.add(name)
        return super().__getitem__(name)

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        self.columns_read.add(name)
        return super().pop(name, *default)


def _is_well_formed(group: object) -> bool:
    return (
        isinstance(group, Group)
        and isinstance(group.sequences, Sequence)
        and len(group.sequences) > 0
        and all(isinstance(sequence, Mapping) for sequence in group.sequences)
        and isinstance(group.numbers, Mapping)
        and all(isinstance(name, str) for name in group.numbers)
    )


def _checked_number(group: Group, name: str, row: Row) -> float:
    value: Any = group.numbers[name]
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    is_number = isinstance(value, number_types.Real)
    if not is_number:
        raise row.error(
            f"the number {name!r} is {value!r:.60}. Fill it in, or convert it with float() in the "
            "objective's examples."
        )
    if not abs(value) <= LARGEST_NUMBER:
        raise row.error(
            f"the number {name!r} is {value!r:.60}, which is not finite in float32. Mend or remove "
            "the row."
        )
    return float(value)


def _columns_left_behind(row: Row, group: Group, columns_read: frozenset[str]) -> dict[str, Any]:
    """Returns the columns that were neither read nor handed on to a sequence."""
    return {
        name: value
        for name, value in row.fields.items()
        if name not in columns_read
        and not any(sequence.get(name) is value for sequence in group.sequences)
    }


def _only_draft(drafter: Drafter, sequence: Row, place: int) -> Draft:
    """Returns the draft of the sequence at `place` in a group of several."""
    try:
        drafts = list(drafter.drafts(sequence, place))
    except UserError as error:
        raise UserError(f"{error} This is sequence {place + 1} of the row's group.") from error
    if len(drafts) > 1:
        raise sequence.error(
            f"sequence {place + 1} of its group gives {len(drafts)} examples, and has room for "
            "one. If the template hides earlier answers' reasoning, give those turns as prompt and "
            "the last answer as completion. A formatting_func must return one text."
        )
    return drafts[0]

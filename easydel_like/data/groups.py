"""The seam between the data and an objective: what it makes of a row, and how that is checked."""

import numbers as number_types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from easydel_core.errors import UserError
from easydel_like.data.entry import Entry
from easydel_like.data.example import ExampleGroup
from easydel_like.data.reading.row import Fields, Row

if TYPE_CHECKING:
    from easydel_like.data.fitting import Fitter

LARGEST_NUMBER = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Group:
    """The sequences that an objective makes of one row, and its numbers for them.

    A group is kept or dropped, held out, shuffled and packed as a whole, and batch sizes count
    groups. Its sequences lie next to each other in one row of a batch, in order, and do not attend
    to each other. All groups of a run have the same count of sequences and the same names of
    numbers.

    Attributes:
      sequences: Rows in any shape that supervised fine-tuning reads: `messages`, `prompt` and
        `completion`, `text`, `input_ids` and so on. Each is tokenised and masked as it is there,
        and together they must fit `sequence_len`. With `prompt`, they are its answers instead.
      numbers: Finite numbers that the loss needs, such as a weight or a reward, by name. They
        reach it as float32.
      prompt: A text or a list of messages, and then each sequence is one too. The answers are
        scored as a pair's are, and the prompt is computed once. Each must fit `sequence_len` with
        the prompt.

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

    sequences: Sequence[Any]
    numbers: Mapping[str, float] = field(default_factory=dict)
    prompt: str | list[Any] | None = None


class Columns(Fields):
    """A copy of a row, as an objective's `examples` gets it. A column that it looks up is used.

    Attributes:
      entry: The entry that the row is of, whose keys say how it is to be read.
    """

    def __init__(self, row: Row, entry: Entry) -> None:
        super().__init__(row.fields)
        self.entry = entry
        self._row = row

    @property
    def row(self) -> Row:
        """The same columns for the library's readers, which say themselves what they use."""
        return self._row

    def unused(self) -> dict[str, Any]:
        return self._row.fields.unused()

    def get(self, name: str, default: Any = None) -> Any:
        self._row.use(name)
        return super().get(name, default)

    def __getitem__(self, name: str) -> Any:
        self._row.use(name)
        return super().__getitem__(name)

    def pop(self, name: str, *default: Any) -> Any:  # type: ignore[override]
        self._row.use(name)
        return super().pop(name, *default)


class RowReader(Protocol):
    """How a method reads and fits its rows. `TrainingObjective` describes each member."""

    @property
    def adds_bos(self) -> bool: ...

    def examples(self, row: Any) -> Group: ...

    def fit(self, group: ExampleGroup, fitter: "Fitter") -> Sequence[ExampleGroup]: ...


def group_of(reader: RowReader, columns: Columns) -> Group:
    """Returns the group that a reader makes of a row, with its numbers as floats."""
    row = columns.row
    try:
        group = reader.examples(columns)
    except UserError:
        raise
    except Exception as error:
        raise row.error(
            f"the objective's examples raised {error!r}. It is given one row, as a dict with "
            f"the columns {', '.join(map(str, columns))}."
        ) from error
    if not _is_well_formed(group):
        raise row.error(
            f"the objective's examples returned {group!r:.80}. Return a Group with a list of "
            "rows and a dict of named numbers, such as Group([row], {'weight': 1.0})."
        )
    numbers = {name: _checked_number(group, name, row) for name in sorted(group.numbers)}
    return Group(group.sequences, numbers, group.prompt)


def _is_well_formed(group: object) -> bool:
    if not isinstance(group, Group) or not isinstance(group.sequences, list | tuple):
        return False
    if group.prompt is None:
        kinds: Any = Mapping
        has_content = len(group.sequences) > 0
    else:
        kinds = str | list
        has_content = isinstance(group.prompt, kinds)
    return (
        has_content
        and all(isinstance(sequence, kinds) for sequence in group.sequences)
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

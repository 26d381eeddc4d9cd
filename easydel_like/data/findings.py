"""What to tell the user about an entry's rows: each finding once, counted, with its first row."""

import copy
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

MOST_FINDINGS_SHOWN = 12


@dataclass
class _Finding:
    """How many rows earn a finding, and the places of the first and the latest."""

    first: str
    last: str
    rows: int = 1

    def __str__(self) -> str:
        if self.rows == 1:
            return f"in 1 row ({self.first})"
        return f"in {self.rows:,} rows (the first is {self.first})"


class Findings:
    """Counts the rows that lose something on the way to tokens, or hold something doubtful."""

    def __init__(self) -> None:
        self._left_out: dict[str, _Finding] = {}
        self._doubts: dict[str, _Finding] = {}
        self._notes: dict[str, str] = {}

    def note(self, kind: str, text: str) -> None:
        """Records a warning, unless there is one of its kind."""
        self._notes.setdefault(kind, text)

    def left_out(self, what: str, where: str) -> None:
        """Records that something in a row, such as "the column 'id'", does not reach the tokens."""
        _count(self._left_out, what, where)

    def doubt(self, what: str, where: str) -> None:
        """Records a likely mistake that is trained all the same. `what` is a clause."""
        _count(self._doubts, what, where)

    def taken(self) -> "Findings":
        """Returns what has been found so far, and starts afresh."""
        found = copy.copy(self)
        vars(self).update(vars(Findings()))
        return found

    def add(self, later: "Findings") -> None:
        """Takes in the findings of later rows."""
        self._notes = self._notes | later._notes | self._notes
        for own, others in ((self._left_out, later._left_out), (self._doubts, later._doubts)):
            for what, finding in others.items():
                own.setdefault(what, _Finding(finding.first, finding.last, 0)).rows += finding.rows

    def warnings(self, source: str) -> dict[str, str]:
        """Returns the notes, one warning for each doubt, and one for all that is left out."""
        warnings = {what: f"{source}: {what}, {rows}." for what, rows in self._doubts.items()}
        lines = [f"{what}, {rows}" for what, rows in self._left_out.items()]
        if len(lines) > MOST_FINDINGS_SHOWN:
            # Columns are the least surprising, so they give way to what the template leaves out.
            lines.sort(key=lambda line: line.startswith("the column"))
            rest = lines[MOST_FINDINGS_SHOWN:]
            lines[MOST_FINDINGS_SHOWN:] = [f"and {len(rest):,} more, such as {rest[0]}"]
        if lines:
            heading = (
                f"{source}: these do not reach the tokens. If one should, name it in the data "
                "set's entry, move it into the text, or choose another chat_template."
            )
            warnings["left out"] = "\n  - ".join([heading, *lines])
        return self._notes | warnings


def holds_something(value: object) -> bool:
    """Whether a value is neither null nor empty. False and 0 do say something."""
    if isinstance(value, str | list | dict):
        return len(value) > 0
    return value is not None


def other_fields(given: dict[str, Any], known: Container[str], holder: str) -> list[str]:
    """Describes each field of `given` that holds something and is not among the `known`."""
    keys = [key for key, value in given.items() if key not in known and holds_something(value)]
    return [f"the field {key!r:.60} of {holder}" for key in keys]


def _count(findings: dict[str, _Finding], what: str, where: str) -> None:
    if what not in findings:
        findings[what] = _Finding(first=where, last=where)
    elif findings[what].last != where:
        findings[what].last = where
        findings[what].rows += 1

"""A row of data, and where it came from."""

import json
import numbers
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from easydel_core.errors import UserError, did_you_mean, some_of
from easydel_like.data.terminal import printable

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
LARGEST_WEIGHT = 1e12  # so that an update's sum of them stays finite in float32
TOO_LARGE = (
    f"is over the limit of {MAX_ROW_CHARACTERS:,} characters. "
    "Split it, or close what it leaves open."
)
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."


@lru_cache(maxsize=1024)
def folded(name: object) -> str:
    """Returns a name without its case, and with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


class Fields(dict[str, Any]):
    """Columns under their own names, and also under any other case or spacing of them."""

    _spellings: dict[str, str] | None = None
    _used: frozenset[str] = frozenset()

    def use(self, name: str) -> Any:
        """Returns a column, or None, and remembers that it was read for training."""
        key = self._key(name)
        if key is None:
            return None
        self._used |= {key}
        return self[key]

    def mark_used(self, names: Iterable[str]) -> None:
        """Remembers that something else has read these columns for training."""
        self._used |= frozenset(names)

    def unused(self) -> dict[str, Any]:
        """Returns the columns that were not read for training."""
        return {name: value for name, value in self.items() if name not in self._used}

    def get(self, name: str, default: Any = None) -> Any:
        key = self._key(name)
        return default if key is None else self[key]

    def __contains__(self, name: object) -> bool:
        return self._key(name) is not None

    def __missing__(self, name: str) -> Any:
        key = self._key(name)
        if key is None:
            raise KeyError(name)
        return self[key]

    def _key(self, name: Any) -> str | None:
        """Returns the row's own spelling of a column's name, or None if it has no such column."""
        if super().__contains__(name):
            return name
        if self._spellings is None:
            self._spellings = {folded(key): key for key in self}
        key = self._spellings.get(folded(name))
        # A user's function may have removed the column since.
        return key if key is not None and super().__contains__(key) else None


class Row(NamedTuple):
    """A row's columns, read so that an error names the row."""

    fields: Fields
    where: str  # such as "chats.jsonl, line 3"

    def error(self, problem: str) -> UserError:
        """Returns an error about this row, for the caller to raise."""
        return UserError(printable(f"{self.where}: {problem}"))

    def use(self, name: str) -> Any:
        """Returns an optional column. A column that is neither used nor required is reported."""
        return self.fields.use(name)

    def first_of(self, names: Iterable[str]) -> str | None:
        """Returns the first of the names whose column is there and not null."""
        return next((name for name in names if self.fields.get(name) is not None), None)

    def required(self, name: str) -> Any:
        """Returns a column that must be there and not null."""
        if name not in self.fields:
            columns = list(map(str, self.fields))
            present = some_of(columns, 8) or "none"
            remedy = " Add it, or name the right column in the data set's entry."
            hint = did_you_mean(name, columns) or remedy
            raise self.error(f"there is no column {name!r}, only {present}.{hint}")
        if self.fields[name] is None:
            raise self.error(f"{name} is null. Fill it in, or remove the row.")
        return self.use(name)

    def text(self, name: str, optional: bool = False) -> str:
        """Returns a column as text. An optional one that is missing or null is empty."""
        if optional and self.fields.get(name) is None:
            return ""
        return self.as_text(name, self.required(name))

    def as_text(self, name: str, value: object) -> str:
        """Returns a value as text. A whole number has one spelling; 1.50 and true lost theirs."""
        if isinstance(value, str):
            return value
        if type(value) is int:
            return str(value)
        raise self.error(f"{name} is {value!r:.60}, where text is expected. Put it in quotes.")

    def as_weight(self, name: str, value: object) -> float:
        """Returns a weight on the loss. A table's cell holds it as text."""
        try:
            weight = float(value) if isinstance(value, str | numbers.Real) else -1.0
        except (ValueError, OverflowError):
            weight = -1.0
        if not 0 <= weight <= LARGEST_WEIGHT:
            raise self.error(
                f"{name} is {value!r:.40}. Expected a number from 0 to {LARGEST_WEIGHT:.0e}."
            )
        return weight

    def parsed(self, name: str, value: Any) -> Any:
        """Returns a list or an object, which tables and some data sets hold as JSON text."""
        if not isinstance(value, str):
            return value
        try:
            result = json.loads(value) if value.strip() else None
        except RecursionError:
            raise self.error(f"{name} {TOO_DEEP}") from None
        except ValueError as error:
            problem = f"{name} is text, but not JSON ({error}): {value!r:.60}. Write it as JSON."
            raise self.error(problem) from None
        if is_too_deep(result):
            raise self.error(f"{name} {TOO_DEEP}")
        return result


def is_too_deep(value: object) -> bool:
    """Whether lists and dicts are nested in a value beyond `MAX_DEPTH`, or without end."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(item): item for item in level if isinstance(item, dict | list)}.values()
        if not nested:
            return False
        level = []
        for item in nested:
            level.extend(item.values() if isinstance(item, dict) else item)
    return True


def without_nulls(value: Any) -> Any:
    """Removes the null keys that Arrow gives each object in a column for those of the others."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [without_nulls(item) for item in value]
    return value


def from_arrow(record: dict[str, Any], where: str) -> Row:
    """Returns the row of a record that was stored by Arrow."""
    return Row(Fields({name: without_nulls(value) for name, value in record.items()}), where)

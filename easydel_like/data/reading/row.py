"""A row of data, and where it came from."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from easydel_core.errors import UserError, did_you_mean, some_of
from easydel_like.data.terminal import printable

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64
TOO_LARGE = f"is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it, or close what it leaves open."
TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it."


@lru_cache(maxsize=1024)
def folded(name: Any) -> str:
    """A column's name without the differences that typing it again makes."""
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


class Fields(dict[str, Any]):
    """Columns under their own names, and also under any other case or spacing of them."""

    _spellings: dict[str, str] | None = None
    _used: frozenset[str | None] = frozenset()

    def use(self, name: str) -> Any:
        """Returns a column, or None, and remembers that it was read for training."""
        self._used |= {name if super().__contains__(name) else self._spelled(name)}
        return self.get(name)

    def mark_used(self, names: Iterable[str]) -> None:
        """Remembers that something else has read these columns for training."""
        self._used |= frozenset(names)

    def unused(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if name not in self._used}

    def _spelled(self, name: Any) -> str | None:
        if self._spellings is None:
            self._spellings = {folded(key): key for key in self}
        return self._spellings.get(folded(name))

    def __missing__(self, name: str) -> Any:
        if (spelled := self._spelled(name)) is None or spelled == name:
            raise KeyError(name)
        return self[spelled]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(self._spelled(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


class Row(NamedTuple):
    fields: Fields
    where: str

    def error(self, problem: str) -> UserError:
        return UserError(printable(f"{self.where}: {problem}"))

    def use(self, name: str) -> Any:
        """Returns an optional column. Any column that is not read so, or required, is reported."""
        return self.fields.use(name)

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if self.fields.get(name) is not None), None)

    def required(self, name: str) -> Any:
        if name not in self.fields:
            columns = list(map(str, self.fields))
            hint = did_you_mean(name, columns) or " Add it, or name the right column in the data set's entry."
            raise self.error(f"there is no column {name!r}, only {some_of(columns, 8) or 'none'}.{hint}")
        if self.fields[name] is None:
            raise self.error(f"{name} is null. Fill it in, or remove the row.")
        return self.use(name)

    def text(self, name: str, optional: bool = False) -> str:
        if optional and self.fields.get(name) is None:
            return ""
        return self.as_text(name, self.required(name))

    def as_text(self, name: str, value: Any) -> str:
        """A whole number has one spelling; 1.50 and true have lost theirs."""
        if isinstance(value, str):
            return value
        if type(value) is int:
            return str(value)
        raise self.error(f"{name} is {value!r:.60}, where text is expected. Put it in quotes.")

    def parsed(self, name: str, value: Any) -> Any:
        """Tables, and some data sets, hold lists and objects as JSON text."""
        if not isinstance(value, str):
            return value
        try:
            result = json.loads(value) if value.strip() else None
        except RecursionError:
            raise self.error(f"{name} {TOO_DEEP}") from None
        except ValueError as error:
            raise self.error(f"{name} is text, but not JSON ({error}): {value!r:.60}. Write it as JSON.") from None
        if is_too_deep(result):
            raise self.error(f"{name} {TOO_DEEP}")
        return result


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = {id(item): item for item in level if isinstance(item, dict | list)}.values()
        if not nested:
            return False
        level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    return True


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [without_nulls(item) for item in value]
    return value


def from_arrow(record: dict[str, Any], where: str) -> Row:
    return Row(Fields({name: without_nulls(value) for name, value in record.items()}), where)

"""JSON rows, streamed: one to a line, spread over lines, or in an array."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from easydel_core.errors import UserError
from easydel_like.config.text_file import TextReader
from easydel_like.data.reading.row import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    Fields,
    Row,
    is_too_deep,
)

CHUNK = 1 << 20
# An error this near the end of what has been read may only be a word or an escape that was cut.
LONGEST_LITERAL = 16
# Joining files leaves their byte-order marks and end-of-file marks between rows.
BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise UserError(f"the key {repeated!r} occurs twice. Keep one.")
    return result


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


class _Cursor:
    """A position in a file, of which only the part around the current row is held."""

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader
        self._text = ""
        self._at = 0
        self._line = 1

    @property
    def where(self) -> str:
        return f"{self._reader.path}, line {self._line}"

    def peek(self) -> str:
        """Moves to the next character that matters, and returns it, or "" at the end."""
        while True:
            if skipped := BETWEEN_ROWS.match(self._text, self._at):
                self.advance(skipped.end() - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def advance(self, characters: int) -> None:
        self._line += self._text.count("\n", self._at, self._at + characters)
        self._at += characters

    def row(self) -> Row:
        """Reads the object that starts here."""
        if self._text[self._at] != "{":
            found = self._text[self._at : self._at + 40].partition("\n")[0]
            raise UserError(
                f'{self.where}: found {found!r}, where a row such as {{"text": "..."}} '
                "should start."
            )
        value, end = self._decode()
        if end - self._at > MAX_ROW_CHARACTERS:
            raise UserError(f"{self.where}: the row {TOO_LARGE}")
        brackets = self._text.count("[", self._at, end) + self._text.count("{", self._at, end)
        if brackets > MAX_DEPTH and is_too_deep(value):
            raise UserError(f"{self.where}: the row {TOO_DEEP}")
        row = Row(Fields(value), self.where)
        self.advance(end - self._at)
        return row

    def _decode(self) -> tuple[Any, int]:
        while True:
            try:
                return DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._text) - LONGEST_LITERAL
                is_cut = is_near_end or error.msg.startswith("Unterminated")
                if is_cut and len(self._text) - self._at > MAX_ROW_CHARACTERS:
                    raise UserError(f"{self.where}: the row {TOO_LARGE}") from None
                if not is_cut or not self._read_more():
                    raise UserError(f"{self.where}: {self._explain(error)}") from None
            except RecursionError:
                raise UserError(f"{self.where}: the row {TOO_DEEP}") from None
            except ValueError as error:
                raise UserError(f"{self.where}: {error}") from None

    def _explain(self, error: json.JSONDecodeError) -> str:
        line = self._line + self._text.count("\n", self._at, error.pos)
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        if problem == "Invalid control character":
            problem = "a quote is left open, or a line break or tab is not escaped"
        place = "" if line == self._line else f", on line {line}"
        near = self._text[max(self._at, error.pos - 25) : error.pos + 15]
        return f"the row is not valid JSON ({problem}{place}) near {near!r}. Mend or remove it."

    def _read_more(self) -> bool:
        """Doubles what is held, so that a large row is parsed only a few times."""
        more = self._reader.read(max(CHUNK, len(self._text) - self._at))
        if more:
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)


def json_rows(reader: TextReader) -> Iterator[Row]:
    """Yields the objects of a JSON or JSONL file, leaving out empty ones."""
    cursor = _Cursor(reader)
    in_array = False
    while character := cursor.peek():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            cursor.advance(1)
        elif (row := cursor.row()).fields:
            yield row
    if in_array:
        raise UserError(
            f"{cursor.where}: the file ends before its array is closed. Was it copied whole?"
        )

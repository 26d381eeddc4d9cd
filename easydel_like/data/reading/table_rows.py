"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from easydel_core.errors import UserError
from easydel_like.config.text_file import TextReader
from easydel_like.console import log
from easydel_like.data.reading.row import MAX_ROW_CHARACTERS, TOO_LARGE, Fields, Row, folded
from easydel_like.runtime.filesystems import allow_csv_cells

COMMA_FIRST = ",\t;|"
TAB_FIRST = "\t,;|"
# The header is sought within this many lines, and this many characters of each.
HEAD_LINES = 50
HEAD_WIDTH = 100_000


class Header(NamedTuple):
    """A line that may be a table's header, split at a delimiter."""

    line_index: int
    delimiter: str
    cells: list[str]

    @property
    def width(self) -> int:
        """The count of its cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)


def table_rows(
    reader: TextReader, delimiter: str | None, columns: Collection[str]
) -> Iterator[Row]:
    """Yields a table's rows. The names in `columns` tell its header from a title above it."""
    allow_csv_cells(MAX_ROW_CHARACTERS)
    lines = (line for line in reader.lines(MAX_ROW_CHARACTERS) if line != "\x1a")
    head = list(itertools.islice(lines, HEAD_LINES))
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\n', head[0], re.IGNORECASE)):
        delimiter = delimiter or declared[1]
        head[0] = "\n"
    # A table of one column shows no delimiter, and gets the first of these.
    delimiters = delimiter or (TAB_FIRST if ".tsv" in reader.path.name.lower() else COMMA_FIRST)
    known_names = {folded(name) for name in columns}
    header = _find_header([line[:HEAD_WIDTH] for line in head], delimiters, known_names)
    if header is None:
        return
    header_place = f"{reader.path}, line {header.line_index + 1}"
    names = _column_names(header, header_place)
    if any(line.strip(f' \n"{header.delimiter}') for line in head[: header.line_index]):
        log.info("%s is the header; the lines above it are left out.", header_place)

    body = itertools.chain(head[header.line_index + 1 :], lines)
    for where, cells in _records(body, header, len(names), str(reader.path)):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{where} does not fit the header: its cells number {len(cells)}, not "
                f"{len(names)}. Put text that holds {header.delimiter!r} or a line break in double "
                "quotes, and remove lines that are not data."
            )
        if len(names) > 1 and [cell.strip("\ufeff ") for cell in cells[: len(names)]] == names:
            log.info("%s repeats the header, and is left out.", where)
            continue
        named_cells = ((name, cell) for name, cell in zip(names, cells, strict=False) if name)
        yield Row(Fields(named_cells), where)


def _column_names(header: Header, where: str) -> list[str]:
    """Returns the header's names, without blank ones at its end."""
    names = [cell.strip() for cell in header.cells]
    for name, count in Counter(folded(name) for name in names if name).items():
        if count > 1:
            raise UserError(f"{where}: {count} columns are called {name!r}. Rename all but one.")
    while not names[-1]:
        names.pop()
    return names


def _records(
    body: Iterable[str], header: Header, column_count: int, path: str
) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each record below the header."""
    # Only a header typed as "a, b" shows that a space after a delimiter is no part of the text.
    later_cells = header.cells[1:column_count]
    is_spaced = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
    records = csv.reader(body, delimiter=header.delimiter, strict=True, skipinitialspace=is_spaced)
    first_line = header.line_index + 2
    while True:
        where = f"{path}, line {first_line + records.line_num}"
        try:
            yield where, next(records)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(f"{where}: a cell {TOO_LARGE}") from None
            raise UserError(
                f"{where}: the quotes do not pair up ({error}). A cell that starts with a quote "
                "ends with one, and quotes inside it are doubled."
            ) from None


def _find_header(
    head: list[str], delimiters: Iterable[str], known_names: set[str]
) -> Header | None:
    """Returns the likeliest header among a file's first lines, or None if they hold no word.

    That is a line with known names, or else the first that is as wide as the lines below it.
    """
    candidates = [
        Header(index, delimiter, _cells(line, delimiter))
        for index, line in enumerate(head)
        for delimiter in delimiters
        if re.search(r"\w", line)
    ]
    if not candidates:
        return None

    def known_count(header: Header) -> int:
        return len(known_names & {folded(cell) for cell in header.cells})

    def rank(header: Header) -> tuple[int, bool]:
        # A title such as "Conversations" is a known name too, so several cells outrank one.
        known = known_count(header)
        return min(known, 2), known > 0 and header.width > 1

    def fits_lines_below(header: Header) -> bool:
        lines = head[header.line_index + 1 :]
        below = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
        widths = Counter(len(cells) for cells in below if any(cells))
        usual = max(widths, key=widths.__getitem__, default=len(header.cells))
        return header.width > 1 and usual == len(header.cells)

    named = max(candidates, key=rank)
    if known_count(named) > 1:
        return named
    first_fit = next(filter(fits_lines_below, candidates), None)
    if known_count(named) == 1:
        if first_fit is None or named.line_index <= first_fit.line_index:
            return named
        # One known name in the midst of full lines is more likely a cell of data.
        follows_blank_line = not re.search(r"\w", head[named.line_index - 1])
        return named if follows_blank_line else first_fit
    top_line = [header for header in candidates if header.line_index == candidates[0].line_index]
    return first_fit or max(top_line, key=lambda header: header.width)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter), [])
    # The reader keeps the quotes of a name that follows a space.
    return [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]

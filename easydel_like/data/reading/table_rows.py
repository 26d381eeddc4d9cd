"""CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from easydel_core.errors import UserError
from easydel_like.config.text_file import TextReader
from easydel_like.console import log
from easydel_like.data.reading.row import MAX_ROW_CHARACTERS, TOO_LARGE, Fields, Row, folded

COMMA_FIRST, TAB_FIRST = ",\t;|", "\t,;|"
HEAD_LINES, HEAD_WIDTH = 50, 100_000  # within which the header must be


class Header(NamedTuple):
    index: int  # type: ignore[assignment]
    delimiter: str
    cells: list[str]


def table_rows(reader: TextReader, delimiter: str | None, columns: Collection[str]) -> Iterator[Row]:
    """`columns` are names that the header may hold; they tell it from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = (line for line in reader.lines(MAX_ROW_CHARACTERS) if line != "\x1a")
    head = list(itertools.islice(lines, HEAD_LINES))
    if head and (declared := re.fullmatch(r'"?sep=(.)"?\n', head[0], re.IGNORECASE)):
        delimiter, head[0] = delimiter or declared[1], "\n"
    # A table of one column shows no delimiter, and gets the first of these.
    delimiters = delimiter or (TAB_FIRST if ".tsv" in reader.path.name.lower() else COMMA_FIRST)
    header = _find_header([line[:HEAD_WIDTH] for line in head], delimiters, {folded(name) for name in columns})
    if header is None:
        return
    names = [cell.strip() for cell in header.cells]
    place = f"{reader.path}, line {header.index + 1}"
    for name, count in Counter(folded(name) for name in names if name).items():
        if count > 1:
            raise UserError(f"{place}: {count} columns are called {name!r}. Rename all but one.")
    if any(line.strip(f' \n"{header.delimiter}') for line in head[: header.index]):
        log.info("%s is the header; the lines above it are left out.", place)
    while not names[-1]:
        names.pop()

    # Only a header typed as "a, b" shows that a space after a delimiter is no part of the text.
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1 : len(names)])
    body = itertools.chain(head[header.index + 1 :], lines)
    records = csv.reader(body, delimiter=header.delimiter, strict=True, skipinitialspace=spaced)
    for where, cells in _located(records, str(reader.path), header.index + 2):
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            raise UserError(
                f"{where} does not fit the header: its cells number {len(cells)}, not {len(names)}. Put text that "
                f"holds {header.delimiter!r} or a line break in double quotes, and remove lines that are not data."
            )
        if len(names) > 1 and [cell.strip("\ufeff ") for cell in cells[: len(names)]] == names:
            log.info("%s repeats the header, and is left out.", where)
            continue
        yield Row(Fields((name, cell) for name, cell in zip(names, cells, strict=False) if name), where)


def _located(records: Any, path: str, first_line: int) -> Iterator[tuple[str, list[str]]]:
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
                f"{where}: the quotes do not pair up ({error}). A cell that starts with a quote ends with one, and "
                "quotes inside it are doubled."
            ) from None


def _find_header(head: list[str], delimiters: Iterable[str], columns: set[str]) -> Header | None:
    candidates = [
        Header(index, delimiter, _cells(line, delimiter))
        for index, line in enumerate(head)
        for delimiter in delimiters
        if re.search(r"\w", line)
    ]
    if not candidates:
        return None

    def width(header: Header) -> int:
        return sum(bool(cell.strip()) for cell in header.cells)

    def known(header: Header) -> int:
        return len(columns & {folded(cell) for cell in header.cells})

    def fits(header: Header) -> bool:
        below = csv.reader(head[header.index + 1 :], delimiter=header.delimiter, skipinitialspace=True)
        widths = Counter(len(cells) for cells in below if any(cells))
        usual = max(widths, key=widths.__getitem__, default=len(header.cells))
        return width(header) > 1 and usual == len(header.cells)

    # A title may be a known word too, such as "Conversations", so a line with several cells outranks it.
    named = max(candidates, key=lambda header: (min(known(header), 2), known(header) and width(header) > 1))
    first_fit = next(filter(fits, candidates), None)
    if first_fit is None or known(named) > 1:
        return (
            named if known(named) else max((top for top in candidates if top.index == candidates[0].index), key=width)
        )
    # One known word in the midst of full lines is more likely a cell of data than a column's name.
    opens_block = named.index <= first_fit.index or not re.search(r"\w", head[named.index - 1])
    return named if known(named) and opens_block else first_fit


def _cells(line: str, delimiter: str) -> list[str]:
    # The reader would keep the quotes of a name that follows a space.
    return [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]

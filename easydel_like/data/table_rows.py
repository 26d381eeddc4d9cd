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
from easydel_like.data.row import MAX_ROW_CHARACTERS, TOO_LARGE, Fields, Row, folded

DELIMITERS = ",\t;|"
HEAD_LINES = 50  # within which the header must be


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
    header = _find_header(head, delimiter or DELIMITERS, {folded(name) for name in columns})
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
                f"{where} has {len(cells)} cells, and the header has {len(names)}. Give it one for each column, and "
                f"put text that holds {header.delimiter!r} or a line break in double quotes."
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

    # A title may be one known word, such as "Conversations", so a line with several cells comes first.
    first_fit = next(filter(fits, candidates), None)
    named = max(candidates, key=lambda header: (min(known(header), 2), known(header) and width(header) > 1))
    if known(named) > 1 or (known(named) and (first_fit is None or named.index <= first_fit.index or fits(named))):
        return named
    return first_fit or max((header for header in candidates if header.index == candidates[0].index), key=width)


def _cells(line: str, delimiter: str) -> list[str]:
    # The reader would keep the quotes of a name that follows a space.
    return [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]

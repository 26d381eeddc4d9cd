"""The pieces of Markdown that the pages share."""

import json
from collections.abc import Iterable, Sequence


def document(title: str, blocks: Iterable[str]) -> str:
    """Returns a whole page, which says that it is generated."""
    notice = "<!-- Generated from the code by `make docs`. -->"
    return "\n\n".join([f"# {title}", notice, *blocks]) + "\n"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_row(headings), "|" + "---|" * len(headings), *map(_row, rows)]
    return "\n".join(lines)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(one_line(cell).replace("|", "&#124;") for cell in cells) + " |"


def fenced(language: str, text: str) -> str:
    return f"```{language}\n{text}\n```"


def yaml_value(value: object) -> str:
    """Returns a value as a user would type it in a YAML file, set as code."""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def one_line(text: str) -> str:
    return " ".join(text.split())

"""Prints docs/configuration.md from the schema: `make docs`."""

import json
import typing
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from easydel_like.config.dataset import DatasetSpec
from easydel_like.config.schema import SECTIONS, TaskSpec

INTRODUCTION = """\
# Configuration

<!-- Generated from the schema by `make docs`. -->

These keys make up a YAML file, a dict for `easydel_like.train`, or flags such as `--learning-rate 1e-4`. Relative paths
start at the working directory. A key with an empty value is unset, and an unknown one is refused with the nearest
valid name. [axolotl.md](axolotl.md) says what happens to axolotl's other keys.
"""


def _choices(annotation: Any) -> list[Any]:
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return list(arguments)
    return [choice for argument in arguments for choice in _choices(argument)]


def _code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _row(name: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else "" if field.default in (None, [], {}) else _code(field.default)
    choices = ", ".join(map(_code, _choices(field.annotation)))
    meaning = " ".join((field.description or "").split()) + (f" Named values: {choices}." if choices else "")
    return f"| `{name}` | {default} | {meaning.replace('|', '&#124;')} |"


def _table(title: str | None, model: type[BaseModel]) -> str:
    rows = (_row(name, field) for name, field in model.model_fields.items())
    return "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])


def reference() -> str:
    tables = [_table(section.__doc__, section) for section in SECTIONS]
    entries = [_table("An entry of `datasets`", DatasetSpec), _table("An entry of `eval_tasks`", TaskSpec)]
    return "\n".join([INTRODUCTION, *tables, *entries])


if __name__ == "__main__":
    print(reference(), end="")

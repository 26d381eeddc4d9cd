"""Writes the manual's page of every key, from the schema. `make keys` runs it."""

import collections.abc
import datetime
import json
import types
import typing
from pathlib import Path

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from easydel_like.config import DatasetSpec, TaskSpec
from easydel_like.config.schema import KEYS_FIXED_ON_RESUME, SECTIONS

PAGE = Path(__file__).parent.parent / "docs/reference/configuration.md"
FIXED = "†"
INTRODUCTION = f"""\
These keys make up a YAML file, a dict for `easydel_like.train`, or flags such as
`--learning-rate 1e-4`. Relative paths start at the working directory. A key with an empty value is
unset, and an unknown one is refused by name. [axolotl.md](../start/axolotl.md) says what
happens to axolotl's other keys.

A key marked {FIXED} must keep its value when a run is resumed.
[checkpoints.md](../guides/checkpoints.md) says what else a resume checks."""
TYPE_NAMES: dict[object, str] = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    datetime.date: "date",
    typing.Any: "any",
    DatasetSpec: "[entry](#an-entry-of-datasets)",
    TaskSpec: "[entry](#an-entry-of-eval_tasks)",
}


def page() -> str:
    blocks = ["# Configuration", "<!-- Generated from the code by `make keys`. -->", INTRODUCTION]
    for section in SECTIONS:
        blocks += [f"## {section.__doc__}", _table(section, KEYS_FIXED_ON_RESUME)]
    blocks += ["## An entry of `datasets`", _table(DatasetSpec)]
    blocks += ["## An entry of `eval_tasks`", _table(TaskSpec)]
    return "\n\n".join(blocks) + "\n"


def _table(model: type[BaseModel], fixed: frozenset[str] = frozenset()) -> str:
    lines = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
    for name, field in model.model_fields.items():
        key = f"`{name}` {FIXED}" if name in fixed else f"`{name}`"
        meaning = " ".join((field.description or "").split()).replace("|", "&#124;")
        lines.append(f"| {key} | {type_name(field.annotation)} | {_default(field)} | {meaning} |")
    return "\n".join(lines)


def _as_yaml(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, [], {}):
        return ""
    return _as_yaml(field.default)


def type_name(annotation: object) -> str:
    """Returns a type in words. It leaves None out, since any key may be unset."""
    *others, last = _alternatives(annotation)
    return f"{', '.join(others)} or {last}" if others else last


def _alternatives(annotation: object) -> list[str]:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is typing.Annotated:
        return _alternatives(arguments[0])
    if origin is typing.Literal:
        return [_as_yaml(value) for value in arguments]
    if origin in (typing.Union, types.UnionType):
        members = [_alternatives(member) for member in arguments if member is not types.NoneType]
        # Python keeps no fixed order in a union. Types come first, and then named values.
        members.sort(key=lambda names: (names[0].startswith("`"), len(names[0]), names))
        return [name for names in members for name in names]
    if origin is list:
        return [f"list of {type_name(arguments[0])}"]
    if origin is tuple:
        return [f"list of {len(arguments)} {type_name(arguments[0])}"]
    if origin is dict:
        return ["mapping"]
    if origin is collections.abc.Callable:
        return ["function"]
    return [TYPE_NAMES[annotation]]


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

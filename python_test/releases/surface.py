"""Describes the public surface: names, signatures, keys and flags. Run it to print a release's."""

import dataclasses
import importlib
import inspect
import json

import pydantic
import typer

from easydel_like import RunConfig
from easydel_like.cli import commands

MODULES = ("easydel_like", "easydel_like.trl", "easydel_core")
LITERALS = (bool, int, float, str, type(None))


def signature_of(function):
    """Returns the parameters: positional, by keyword, required, and with plain defaults."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return {
        "positional": [p.name for p in named if p.kind != p.KEYWORD_ONLY],
        "keywords": sorted(p.name for p in named if p.kind != p.POSITIONAL_ONLY),
        "passes_on": any(p.kind == p.VAR_KEYWORD for p in parameters),
        "required": sorted(p.name for p in named if p.default is p.empty),
        "defaults": {p.name: p.default for p in named if type(p.default) in LITERALS},
    }


def members_of(cls):
    """Returns the public methods, properties and fields that our own classes define."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("easydel")]
    names = {name for base in own for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    if issubclass(cls, pydantic.BaseModel):
        names -= set(dir(pydantic.BaseModel))
    return sorted(name for name in names if not name.startswith("_"))


def surface():
    """Returns each public name with its signature, or with None if it is not callable."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            label = f"{module.__name__}.{name}"
            found[label] = signature_of(value)
            for member in members_of(value) if inspect.isclass(value) else ():
                inner = getattr(value, member, None)
                found[f"{label}.{member}"] = (
                    signature_of(inner) if inspect.isroutine(inner) else None
                )
    found |= {f"key {key}": None for key in RunConfig.model_fields}
    for name, command in typer.main.get_command(commands.app).commands.items():
        flags = [flag for option in command.params for flag in option.opts + option.secondary_opts]
        found |= {f"command {name} {flag}": None for flag in flags if flag.startswith("-")}
    return found


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(surface().items())
    ]
    print("{\n" + ",\n".join(lines) + "\n}")

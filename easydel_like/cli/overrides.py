"""`--learning-rate 1e-4` and the like, as keys of the run configuration."""

from typing import Any

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.config.yaml_file import parse_yaml


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """Returns the keys that flags set. A value is read as YAML, and a flag with none is true."""
    keys: dict[str, Any] = {}
    rest = list(arguments)
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        if not flag.startswith("--"):
            raise UserError(f"Unexpected argument {flag!r}. Give a key as --learning-rate 1e-4.")
        if not equals:
            has_value = rest and not rest[0].startswith("--")
            value = rest.pop(0) if has_value else "true"
        key = flag.removeprefix("--").replace("-", "_")
        if _takes_text(key) and value != "null":  # a folder may be called 007
            keys[key] = value
        else:
            keys[key] = parse_yaml(value, flag)
    return keys


def _takes_text(key: str) -> bool:
    field = RunConfig.model_fields.get(key)
    return field is not None and field.annotation in (str, str | None)

"""`--learning-rate 1e-4` and the like, as keys of the run configuration."""

from typing import Any

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.config.yaml_file import parse_yaml

TEXT = (str, str | None)


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """Values are read as YAML. A flag with no value is true."""
    keys: dict[str, Any] = {}
    rest = list(arguments)
    while rest:
        flag, equals, value = rest.pop(0).partition("=")
        if not flag.startswith("--"):
            raise UserError(f"Unexpected argument {flag!r}. Give a key as --learning-rate 1e-4.")
        if not equals:
            value = rest.pop(0) if rest and not rest[0].startswith("--") else "true"
        key = flag.removeprefix("--").replace("-", "_")
        is_text = key in RunConfig.model_fields and RunConfig.model_fields[key].annotation in TEXT and value != "null"
        keys[key] = value if is_text else parse_yaml(value, flag)
    return keys

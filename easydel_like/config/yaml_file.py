"""Safe YAML reading."""

import os
from pathlib import Path
from typing import Any

import yaml


def parse_yaml(text: str, source: str) -> Any:
    return yaml.safe_load(text)


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    return parse_yaml(Path(path).read_text(), os.fspath(path))

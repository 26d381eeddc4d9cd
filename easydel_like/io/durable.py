"""Writes small files so that neither a kill nor a preemption leaves half of one."""

import json
import os
from typing import Any

from etils import epath

from easydel_like.io.paths import is_remote


def as_json(content: object, *, sort_keys: bool = False) -> bytes:
    """Returns the bytes of an indented JSON file. Keys keep their order, which may have meaning."""
    text = json.dumps(content, indent=2, sort_keys=sort_keys, ensure_ascii=False, default=str)
    return (text + "\n").encode()


def json_object(path: epath.Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or an empty one if the file is absent or holds none."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def write_durably(path: epath.Path, content: bytes) -> None:
    """Writes a file, with any folders above it, through to the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    sync(path)


def write_atomically(path: epath.Path, content: bytes) -> None:
    """Writes a file so that a reader finds all of the old content or all of the new."""
    if is_remote(path):  # an object appears whole or not at all
        path.write_bytes(content)
        return
    unfinished = path.parent / f".{path.name}.unfinished"
    write_durably(unfinished, content)
    unfinished.replace(path)


def sync(path: epath.Path) -> None:
    """Flushes a file to the disk: a preempted machine loses what is only in its page cache."""
    if not is_remote(path):
        with open(path, "r+b") as file:
            os.fsync(file.fileno())

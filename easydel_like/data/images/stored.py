"""Pictures as JSON. The token cache keeps the files that rows held, and the paths of the others."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from easydel_like.data.images.imager import Imager, Picture


def as_json(pictures: Sequence[Picture]) -> list[dict[str, Any]]:
    """Returns what `from_json` needs beside their imager."""

    def fields(picture: Picture) -> dict[str, Any]:
        stored = picture._asdict()
        del stored["imager"]
        file = stored.pop("file")
        if isinstance(file, str):
            return stored | {"path": file}
        return stored | {"content": base64.b64encode(file).decode()}

    return list(map(fields, pictures))


def from_json(stored: Sequence[dict[str, Any]], imager: Imager) -> tuple[Picture, ...]:
    def picture(path: str = "", content: str = "", **fields: Any) -> Picture:
        return Picture(path or base64.b64decode(content), imager=imager, **fields)

    return tuple(picture(**each) for each in stored)


class StoredImages:
    """A file with a line for each group: the pictures of each of its examples, or nothing."""

    def __init__(self, path: Path, imager: dict[str, Any]) -> None:
        self._imager = Imager.from_json(imager)
        self._bytes = np.memmap(path, np.uint8, "r")
        with path.open("rb") as lines:
            self._ends = np.cumsum(np.fromiter(map(len, lines), np.int64))

    def __getitem__(self, index: int) -> list[tuple[Picture, ...]]:
        line = self._bytes[self._ends[index - 1] if index else 0 : self._ends[index]].tobytes()
        return [from_json(each, self._imager) for each in json.loads(line.strip() or "[]")]

    def check_files(self) -> None:
        """Raises a `UserError` if a file has gone or changed."""
        groups = map(self.__getitem__, range(len(self._ends)))
        for picture in (picture for group in groups for own in group for picture in own):
            picture.content()

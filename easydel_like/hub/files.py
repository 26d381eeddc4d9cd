"""The files of a model or an adapter, in a folder, a bucket or on the hub."""

import json
import os
import re
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from etils import epath

from easydel_core.errors import UserError
from easydel_like.hub import downloads
from easydel_like.io.paths import as_path, entries, is_remote
from easydel_like.io.room import require_room
from easydel_like.models.config import PretrainedConfig, config_from_dict
from easydel_like.runtime.filesystems import folder_until_exit

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
CONFIGS = ("config.json", "adapter_config.json")
TOKENIZER_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".tiktoken", ".py")
NAMED_TEMPLATES = "additional_chat_templates"


def tokenizer_copy(address: str) -> str:
    """Copies a bucket's tokenizer to a local folder, since transformers reads no buckets.

    The folder that it returns lasts as long as the process.
    """
    folder = folder_until_exit()
    source = as_path(address)
    paths = [path for path in entries(source) if path.suffix in TOKENIZER_SUFFIXES]
    _require_room_for_copies(paths, address)
    for path in paths:
        path.copy(epath.Path(folder, path.name))
    for path in entries(source / NAMED_TEMPLATES):
        Path(folder, NAMED_TEMPLATES).mkdir(exist_ok=True)
        path.copy(epath.Path(folder, NAMED_TEMPLATES, path.name))
    return folder


def _require_room_for_copies(paths: Sequence[epath.Path], address: str) -> None:
    size = sum(path.stat().length for path in paths if path.exists())
    require_room(Path(tempfile.gettempdir()), size, f"Copying {address}", variable="TMPDIR")


class ModelFiles:
    """A model's or an adapter's files. A remote one is fetched when it is first asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.path.expanduser(name)
        self.revision = revision
        self.is_hub = not is_remote(self.name) and not os.path.exists(self.name)
        self._found: dict[str, Path | None] = {}
        if os.path.isfile(self.name):
            raise UserError(f"{self.name} is a file. Give the folder that holds it.")
        if self.is_hub and not HUB_ID.fullmatch(self.name):
            raise UserError(f"There is no folder {self.name}, and it is no hub id. Check the path.")

    @property
    def location(self) -> str:
        """A name that holds from any working directory."""
        return os.path.abspath(self.name) if os.path.isdir(self.name) else self.name

    def pinned(self) -> "ModelFiles":
        """Returns a hub's files at the commit that their revision names now, or else these."""
        path = self.find("config.json") if self.is_hub else None
        # The hub's cache keeps each commit's files in a folder of its name.
        return ModelFiles(self.name, path.parent.name) if path else self

    def find(self, filename: str) -> Path | None:
        """Returns the file's path on this host, or None if the model has no such file."""
        if filename.endswith(".safetensors"):
            self._require_room([filename])
        return self._fetch(filename)

    def require(self, filename: str) -> Path:
        """Returns the file's path on this host. Refuses a model that has no such file."""
        path = self.find(filename)
        if path is None:
            raise self._missing(filename)
        return path

    def require_all(self, filenames: Sequence[str]) -> list[Path]:
        """Returns the files' paths. None is fetched unless there is room for all."""
        self._require_room(filenames)
        paths = []
        for filename in filenames:
            path = self._fetch(filename)
            if path is None:
                raise self._missing(filename)
            paths.append(path)
        return paths

    @property
    def is_offline(self) -> bool:
        """Whether these are a hub's files of which only the cached ones can be seen."""
        return self.is_hub and downloads.is_offline()

    def json(self, filename: str, *, optional: bool = False) -> dict[str, Any]:
        """Returns the JSON object in a file. An `optional` file that is absent holds none."""
        path = self.find(filename) if optional else self.require(filename)
        try:
            content = {} if path is None else json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}. Restore the file.") from None
        if not isinstance(content, dict):
            raise UserError(f"{path} must hold a JSON object. Restore the file.")
        return content

    def model_config(self) -> PretrainedConfig:
        """Returns the model's `config.json`."""
        if self.find("config.json") is None and self.find("adapter_config.json"):
            raise UserError(
                f"{self.name} is an adapter. Give it as lora_model_dir, and its base as base_model."
            )
        return config_from_dict(self.json("config.json"))

    def _missing(self, filename: str) -> UserError:
        if self.is_offline:
            return UserError(f"{filename} of {self.name} is not cached. Unset HF_HUB_OFFLINE.")
        return UserError(
            f"{self.name} has no {filename}. Check the path, and that the download is complete."
        )

    def _require_room(self, filenames: Sequence[str]) -> None:
        wanted = [filename for filename in filenames if filename not in self._found]
        if self.is_hub:
            downloads.require_room_in_cache(self.name, wanted, self.revision)
        elif is_remote(self.name):
            _require_room_for_copies([as_path(self.name) / name for name in wanted], self.name)

    def _fetch(self, filename: str) -> Path | None:
        if filename not in self._found:
            fetch = self._download if self.is_hub else self._local
            self._found[filename] = fetch(filename)
        return self._found[filename]

    @cached_property
    def _copies(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()

    def _local(self, filename: str) -> Path | None:
        path = as_path(self.name) / filename
        if not path.exists():
            return None
        if not is_remote(path):
            return Path(path)
        copy = Path(self._copies.name, filename.replace("/", "-"))
        path.copy(copy)
        return copy

    def _download(self, filename: str) -> Path | None:
        path = downloads.download(self.name, filename, self.revision)
        if path is None and self.is_offline:
            configs = (downloads.download(self.name, name, self.revision) for name in CONFIGS)
            if not any(configs):
                raise UserError(
                    f"{self.name} is no folder here, and cannot be had from the hub: it is not "
                    "cached, and HF_HUB_OFFLINE is set. Check the name, or unset that."
                )
        return path

"""The files of a model or an adapter, in a folder, a bucket or on the hub."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from easydel_core.errors import UserError
from easydel_like.hub import downloads
from easydel_like.hub.ranges import BucketRanges, HubFile, RemoteFile
from easydel_like.io.buckets import BucketFile, file_system, matching_files
from easydel_like.io.paths import as_path, is_remote
from easydel_like.io.room import free_bytes, require_room
from easydel_like.models.config import PretrainedConfig, config_from_dict
from easydel_like.runtime.filesystems import folder_until_exit

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
CONFIGS = ("config.json", "adapter_config.json")
TOKENIZER_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".tiktoken", ".py")
NAMED_TEMPLATES = "additional_chat_templates"
PARALLEL_LOOKUPS = 8

WeightFile = Path | RemoteFile


def tokenizer_copy(address: str) -> str:
    """Copies a bucket's tokenizer to a local folder, since transformers reads no buckets.

    The folder that it returns lasts as long as the process.
    """
    folder = folder_until_exit()
    address = address.rstrip("/")
    for file in matching_files(f"{address}/*"):
        if file.name.endswith(TOKENIZER_SUFFIXES):
            _copy(file, Path(folder, file.name))
    for file in matching_files(f"{address}/{NAMED_TEMPLATES}/*"):
        _copy(file, Path(folder, NAMED_TEMPLATES, file.name))
    return folder


def _copy(file: BucketFile, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    with file_system(file.address) as client:
        require_room(target.parent, client.size(file.address), f"Copying {file}", variable="TMPDIR")
        with file.open() as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy)


class ModelFiles:
    """A model's or an adapter's files. A small one is fetched when it is first asked for.

    Weights are read where they are. With `downloads_weights`, a host that runs alone puts the hub's
    in its cache instead, if they take at most half of the room there.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        *,
        downloads_weights: bool = True,
    ) -> None:
        self._downloads_weights = downloads_weights
        self.name = os.path.expanduser(name)
        self.revision = revision
        self.is_hub = not is_remote(self.name) and not os.path.exists(self.name)
        self._found: dict[str, Path | None] = {}
        self._weight_files: dict[str, WeightFile | None] = {}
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
        if filename not in self._found:
            fetch = self._download if self.is_hub else self._local
            self._found[filename] = fetch(filename)
        return self._found[filename]

    def require(self, filename: str) -> Path:
        """Returns the file's path on this host. Refuses a model that has no such file."""
        path = self.find(filename)
        if path is None:
            raise self.missing(filename)
        return path

    def weight_files(self, filenames: Sequence[str]) -> list[WeightFile | None]:
        """Returns where to read each file of weights, or None for one that is absent."""
        new = [name for name in filenames if name not in self._weight_files]
        remote = self._left_remote(new)
        with ThreadPoolExecutor(PARALLEL_LOOKUPS) as threads:
            exist = list(threads.map(lambda file: file.exists(), remote.values()))
        for (name, file), exists in zip(remote.items(), exist, strict=True):
            self._weight_files[name] = file if exists else None
        self._weight_files |= {name: self.find(name) for name in new if name not in remote}
        return [self._weight_files[name] for name in filenames]

    def _left_remote(self, filenames: Sequence[str]) -> dict[str, RemoteFile]:
        if is_remote(self.name):
            return {name: BucketRanges(self.name.rstrip("/"), name) for name in filenames}
        if not self.is_hub or self.is_offline:
            return {}
        lacking = [x for x in filenames if not downloads.cache_knows(self.name, x, self.revision)]
        if self._downloads_weights and jax.process_count() == 1:  # on a pod, each would fetch all
            size = downloads.bytes_to_fetch(self.name, lacking, self.revision)
            if 2 * size <= free_bytes(downloads.cache_folder()):  # an export is as large
                return {}
        return {name: HubFile(self.name, name, self.revision) for name in lacking}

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

    def missing(self, filename: str) -> UserError:
        """Returns the refusal of a model that has no such file."""
        if self.is_offline:
            return UserError(f"{filename} of {self.name} is not cached. Unset HF_HUB_OFFLINE.")
        return UserError(
            f"{self.name} has no {filename}. Check the path, and that the download is complete."
        )

    @cached_property
    def _copies(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()

    def _local(self, filename: str) -> Path | None:
        if not is_remote(self.name):
            path = Path(as_path(self.name) / filename)
            return path if path.exists() else None
        file = BucketFile(f"{self.name.rstrip('/')}/{filename}")
        if not file.is_file():
            return None
        copy = Path(self._copies.name, filename.replace("/", "-"))
        _copy(file, copy)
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

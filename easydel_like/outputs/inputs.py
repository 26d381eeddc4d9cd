"""The files that a run reads, and so must never replace or remove."""

import dataclasses
import glob
import os
from collections.abc import Iterable, Iterator
from typing import Self

from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.io.paths import as_path, is_remote, is_same_folder

MODEL_KEYS = ("base_model", "lora_model_dir", "tokenizer_config", "ref_model", "teacher_model")


@dataclasses.dataclass(frozen=True)
class Inputs:
    """For each path that a run reads, the key that names it."""

    keys: dict[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: RunConfig) -> Self:
        return cls({form: key for key, path in _named_paths(config) for form in _forms(path)})

    def key_within(self, target: epath.Path) -> str | None:
        """Returns the key of an input that is `target`, or lies inside it."""
        for form in _forms(os.fspath(target)):
            for path, key in self.keys.items():
                if path == form or path.startswith(form + "/"):
                    return key
        return None

    def refuse_changing(self, targets: Iterable[epath.Path]) -> None:
        found = [f"{path} ({key})" for path in targets if (key := self.key_within(path))]
        if found:
            raise UserError(
                f"This would replace or remove its own input: {', '.join(found)}. "
                "Move the input, or choose another output_dir."
            )


def refuse_base_folder(config: RunConfig, folder: epath.Path) -> None:
    for key in MODEL_KEYS:
        source = os.path.expanduser(getattr(config, key) or "")
        if (is_remote(source) or os.path.isdir(source)) and is_same_folder(source, folder):
            raise UserError(
                f"Writing to {folder} would overwrite the files of {key}. "
                "Choose another output_dir."
            )


def _forms(path: str) -> set[str]:
    """Returns where a path is and, if it is a link, where it leads."""
    if is_remote(path):
        return {path.rstrip("/")}
    parent, name = os.path.split(as_path(path))
    place = os.path.join(os.path.realpath(parent), name)
    return {place, os.path.realpath(place)}


def _named_paths(config: RunConfig) -> Iterator[tuple[str, str]]:
    """Yields each key with a path that it names. Hub ids, and Jinja or YAML text, name none."""
    for key, pattern in _patterns(config):
        if not pattern or "\n" in pattern:
            continue
        path = os.path.expanduser(pattern)
        if is_remote(path) or os.path.exists(path):
            yield key, path
        elif key not in ("chat_template_jinja", "recipe"):
            yield from ((key, match) for match in glob.glob(path, recursive=True))
        if key in MODEL_KEYS and os.path.isdir(path):  # its files may be links to another folder
            yield from ((key, entry.path) for entry in os.scandir(path) if entry.is_symlink())


def _patterns(config: RunConfig) -> Iterator[tuple[str, str | None]]:
    for key in (*MODEL_KEYS, "chat_template_jinja", "recipe", "resume_from_checkpoint"):
        yield key, getattr(config, key)
    for task in config.eval_tasks:
        yield "eval_tasks", task.path
    for key in ("datasets", "test_datasets"):
        for entry in getattr(config, key):
            yield key, entry.path
            yield "chat_template_jinja", entry.chat_template_jinja
            files = entry.data_files or []
            splits = files.values() if isinstance(files, dict) else [files]
            data_files = [name for split in splits for name in split]
            for name in [*entry.label_mask_paths, *data_files]:
                yield key, name
                yield key, os.path.join(entry.path or "", name)

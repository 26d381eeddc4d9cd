"""A tokenizer's files for an export, in a form that opens wherever the base's files do.

transformers 5 saves class names and fields that transformers 4 refuses, and leaves out the
SentencePiece model that llama.cpp converts from. So an export starts from the base's own files, and
changes only what the run changed.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from easydel_like.config.special_tokens import NAMED_TOKENS
from easydel_like.hub.files import ModelFiles
from easydel_like.io.durable import as_json

if TYPE_CHECKING:  # transformers is slow to import
    from transformers import PreTrainedTokenizerBase

SETTINGS = "tokenizer_config.json"
# These hold the learnt vocabulary alone, so they stay true when a run adds tokens.
VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt")
# These also list added or special tokens.
TOKEN_LISTS = ("tokenizer.json", "special_tokens_map.json", "added_tokens.json")
ADDED_TOKEN_FIELDS = ("content", "lstrip", "rstrip", "normalized", "single_word", "special")
# What transformers 5 calls a class, and the name that both 4 and 5 know.
PORTABLE_CLASSES = {"TokenizersBackend": "PreTrainedTokenizerFast"}


def tokenizer_files(
    tokenizer: "PreTrainedTokenizerBase", source: ModelFiles | None, *, has_same_tokens: bool
) -> dict[str, bytes]:
    """Returns the tokenizer's files by name.

    Args:
      tokenizer: The run's tokenizer, with its chat template.
      source: The files that its vocabulary came from, if they are known.
      has_same_tokens: Whether the run left the source's added and special tokens as they were.
    """
    files = _saved(tokenizer)
    settings = json.loads(files[SETTINGS])
    if source is not None:
        kept = VOCABULARY_FILES + TOKEN_LISTS if has_same_tokens else VOCABULARY_FILES
        files |= {name: path.read_bytes() for name in kept if (path := source.find(name))}
        settings = source.json(SETTINGS, optional=True) or settings
    if source is None or not has_same_tokens:
        settings |= _token_settings(tokenizer, settings)
    if "chat_template" in settings:  # older releases of transformers look nowhere else
        settings["chat_template"] = _stored_template(tokenizer.chat_template)
    return portable(files | {SETTINGS: as_json(settings)})


def portable(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Returns the files with what only transformers 5 reads respelled so that 4 reads it too."""
    if SETTINGS not in files:
        return dict(files)
    settings = json.loads(files[SETTINGS])
    if settings.get("tokenizer_class") in PORTABLE_CLASSES:
        settings["tokenizer_class"] = PORTABLE_CLASSES[settings["tokenizer_class"]]
    if isinstance(settings.get("extra_special_tokens"), list):
        listed = [
            *(settings.get("additional_special_tokens") or []),
            *settings.pop("extra_special_tokens"),
        ]
        settings["additional_special_tokens"] = list(dict.fromkeys(map(_content, listed)))
    return {**files, SETTINGS: as_json(settings)}


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _saved(tokenizer: "PreTrainedTokenizerBase") -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        paths = [path for path in Path(folder).rglob("*") if path.is_file()]
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _token_settings(
    tokenizer: "PreTrainedTokenizerBase", original: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the settings that describe the tokenizer's present added and special tokens."""
    named = {name: getattr(tokenizer, name) for name in NAMED_TOKENS}
    settings: dict[str, Any] = {
        name: token for name, token in named.items() if token or name in original
    }
    settings["added_tokens_decoder"] = {
        str(number): {field: getattr(token, field) for field in ADDED_TOKEN_FIELDS}
        for number, token in tokenizer.added_tokens_decoder.items()
    }
    if unnamed := [token for token in tokenizer.all_special_tokens if token not in named.values()]:
        settings["additional_special_tokens"] = unnamed
    # Some classes of transformers 4 rebuild the post-processor from these two.
    framed = tokenizer.encode("a")
    settings["add_bos_token"] = framed[0] == tokenizer.bos_token_id
    settings["add_eos_token"] = framed[-1] == tokenizer.eos_token_id
    return settings


def _stored_template(template: str | Mapping[str, str] | None) -> str | list[dict[str, str]] | None:
    if isinstance(template, Mapping):
        return [{"name": name, "template": text} for name, text in template.items()]
    return template

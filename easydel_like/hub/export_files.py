"""The files of an export in a folder: which are ours, which are in the way, and removing ours."""

import hashlib
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from etils import epath

from easydel_like.hub.files import CONFIGS, NAMED_TEMPLATES
from easydel_like.io.durable import as_json, json_object
from easydel_like.io.ledger import Fingerprint, Ledger, is_plain_file, is_taken
from easydel_like.io.paths import entries, is_remote

# What makes an export the model that was trained, beyond what its standard files say.
METADATA_FILE = "easydel_like.json"
CARD = "README.md"
RECIPE = "recipe.yaml"
WEIGHT_FILES = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
TOKENIZER_FILES = {
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
}
# Beside a new export, any of these would change how it loads, or be replaced by it.
RESERVED = {
    *CONFIGS,
    *TOKENIZER_FILES,
    CARD,
    METADATA_FILE,
    "chat_template.jinja",
    "generation_config.json",
}
# The whole of a model card of release 0.1.0.
FIRST_CARD = re.compile(
    r"---\n((base_model|library_name|pipeline_tag): .*\n)+tags:\n- easydel-like\n- sft\n(- lora\n)?"
    r"---\n\nA .*, trained with easydel-like 0\.1\.0\.\n\n"
    r"((The adapter was trained with its update masked|It adds tokens:) .*\n\n)*"
    r"```python\nfrom \w+ import \w+\n\nmodel = \w+\.from_pretrained\(\"path/to/this/folder\"\)\n"
    r"```\n(\n(\|.*\|\n)+)?"
)
# How long before and after the metadata file an export's other small files may have been written.
SECONDS_BEFORE = 60
SECONDS_AFTER = 2
SECONDS_AFTER_IN_A_BUCKET = 60


class Replacement(NamedTuple):
    """What a new export does to the files in its folder."""

    removed: list[str]  # ours, in the order in which to remove them
    kept: set[str]  # they serve the new export as they are
    in_the_way: list[str]  # the user's


def holds_export(folder: epath.Path) -> bool:
    """Whether a whole export is there. Its config is the first file to go and the last to come."""
    return any((folder / name).exists() for name in CONFIGS)


def plan_replacement(folder: epath.Path, files: Mapping[str, bytes]) -> Replacement:
    """Sorts a folder's files for an export that has these small `files`. It changes nothing."""
    ledger = Ledger.read(folder)
    needed = _reserved_names(folder) | {name for name in files if is_taken(folder / name)}
    if ledger.export is None:
        ours = _unrecorded_export(folder)
    else:
        inside = [name for name in ledger.export if not os.path.isabs(name) and ".." not in name]
        ours = {name for name in inside if ledger.export[name].matches(folder / name)}
    comparable = (needed & files.keys()) - {*CONFIGS, METADATA_FILE}
    kept = {name for name in comparable if Fingerprint.of(files[name]).matches(folder / name)}
    if "tokenizer.json" in kept:  # scripts often save the tokenizer beside the model themselves
        kept |= (needed - ours) & TOKENIZER_FILES
    removed = sorted(ours - kept, key=lambda name: (name not in CONFIGS, name))
    return Replacement(removed, kept, sorted(needed - ours - kept))


def record_export(folder: epath.Path) -> None:
    """Enters an export of release 0.1.0 in the ledger, before the evidence for it changes."""
    ledger = Ledger.read(folder)
    if ledger.export is None and (names := _unrecorded_export(folder)):
        ledger.export = {name: Fingerprint.of_file(folder / name) for name in names}
        ledger.write()


def remove_export(folder: epath.Path, names: list[str]) -> None:
    """Removes these files of our export. The rest, which the next one keeps, stay ours."""
    record_export(folder)
    for name in names:
        (folder / name).unlink(missing_ok=True)


def _reserved_names(folder: epath.Path) -> set[str]:
    names = {path.name for path in entries(folder)}
    names = {name for name in names if name in RESERVED or WEIGHT_FILES.fullmatch(name)}
    return names | {f"{NAMED_TEMPLATES}/{path.name}" for path in entries(folder / NAMED_TEMPLATES)}


def _unrecorded_export(folder: epath.Path) -> set[str]:
    """Returns the files that are as release 0.1.0, which kept no ledger, exported them."""
    if not {"format_version", "chat", "token_ids"} <= json_object(folder / METADATA_FILE).keys():
        return set()
    exported_at = (folder / METADATA_FILE).stat().mtime
    latest = exported_at + (SECONDS_AFTER_IN_A_BUCKET if is_remote(folder) else SECONDS_AFTER)
    checkpoints = [path for path in entries(folder) if path.name.startswith("checkpoint-")]
    assets = [json_object(path / "checkpoint.json").get("assets") for path in checkpoints]
    digests = [each for each in assets if isinstance(each, dict)]

    def is_unchanged(name: str) -> bool:
        path = folder / name
        written_at = path.stat().mtime
        if name.endswith(".safetensors"):
            with path.open("rb") as file:
                has_header = file.read(9)[8:] == b"{"  # JSON, after its length in eight bytes
            return written_at <= latest and has_header
        is_asset = name not in (*CONFIGS, CARD, METADATA_FILE) and not WEIGHT_FILES.fullmatch(name)
        if digests and is_asset:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            return any(each.get(name) == digest for each in digests)
        if not exported_at - SECONDS_BEFORE <= written_at <= latest:
            return False
        if name == CARD:
            return bool(FIRST_CARD.fullmatch(path.read_bytes().decode(errors="replace")))
        if name in (*CONFIGS, METADATA_FILE):
            return as_json(json_object(path)) == path.read_bytes()
        return not name.endswith(".json") or bool(json_object(path))

    names = _reserved_names(folder) | {RECIPE}
    return {name for name in names if is_plain_file(folder / name) and is_unchanged(name)}

"""The files of an export in a folder: which are ours, which are in the way, and removing ours."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from etils import epath

from easydel_like.hub.files import CONFIGS, NAMED_TEMPLATES
from easydel_like.io import migrations
from easydel_like.io.ledger import Fingerprint, Ledger, is_taken
from easydel_like.io.paths import entries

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
    """Enters an export from before the ledger in it, before the evidence for it changes."""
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
    return migrations.unrecorded_export(folder, _reserved_names(folder) | {RECIPE})

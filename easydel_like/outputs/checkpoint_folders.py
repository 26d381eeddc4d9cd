"""The `checkpoint-N` folders of a run: which are ours, and pruning and setting them aside."""

import hashlib
import os
import re
import uuid

from etils import epath

from easydel_like.console import log
from easydel_like.hub.export_files import METADATA_FILE
from easydel_like.io.durable import json_object
from easydel_like.io.paths import entries, is_remote
from easydel_like.outputs.inputs import Inputs

MANIFEST = "checkpoint.json"
SET_ASIDE_MANIFEST = f"set-aside-{MANIFEST}"
ASSETS = "assets"
DISCARDED = ".discarded-"
PARTS = "part-*.safetensors"  # in place of Orbax's files, where the hosts share no disk
# All that Orbax and we put in a checkpoint's folder.
CONTENTS = re.compile(
    r"_[A-Z_]+|_sharding|_strings\.json|array_metadatas|commit_success\.txt|d|descriptor"
    r"|manifest\.ocdbt|ocdbt\.process_\w+|assets|checkpoint\.json|recipe\.yaml"
    r"|part-\d+\.safetensors"
)


def checkpoint_path(output_dir: epath.Path, step: int) -> epath.Path:
    return output_dir / f"checkpoint-{step}"


def numbered(output_dir: epath.Path) -> dict[int, epath.Path]:
    """Returns all that is named like a checkpoint, whoever wrote it, by step and oldest first."""
    found = {}
    for path in entries(output_dir):
        if match := re.fullmatch(r"checkpoint-(0|[1-9]\d*)", path.name):
            found[int(match[1])] = path
    return dict(sorted(found.items()))


def is_checkpoint(path: epath.Path) -> bool:
    """Whether it is a checkpoint of ours, sound or damaged."""
    if is_remote(path) and not (path / MANIFEST).exists():
        return False  # a bucket has no folder to rename, so the manifest, written last, is the sign
    return (path / ASSETS / METADATA_FILE).exists() or "arrays" in json_object(path / MANIFEST)


def is_in_parts(path: epath.Path) -> bool:
    """Whether it is one host's share of a checkpoint, whose other parts may be on other disks."""
    return not is_remote(path) and bool(json_object(path / MANIFEST).get("is_in_parts"))


def checkpoint_steps(output_dir: epath.Path) -> list[int]:
    """Returns the steps of our checkpoints, oldest first."""
    return [step for step, path in numbered(output_dir).items() if is_checkpoint(path)]


def is_half_written(path: epath.Path) -> bool:
    """Whether it is what a kill leaves in a bucket while a checkpoint is written or removed."""
    names = [entry.name for entry in entries(path)]
    is_ours = bool(names) and all(map(CONTENTS.fullmatch, names))
    return is_remote(path) and is_ours and MANIFEST not in names


def is_half_set_aside(path: epath.Path) -> bool:
    return is_remote(path) and (path / SET_ASIDE_MANIFEST).exists()


def users_files(path: epath.Path) -> list[str]:
    """Returns what the user has added to a checkpoint or edited in it; a link is wholly theirs."""
    if os.path.islink(path):
        return [path.name]
    names = [entry.name for entry in entries(path) if not CONTENTS.fullmatch(entry.name)]
    digests = json_object(path / MANIFEST).get("assets")
    if isinstance(digests, dict):
        folders = {name.split("/")[0] for name in digests if "/" in name}
        for file in entries(path / ASSETS):
            if file.name not in folders and digests.get(file.name) != _sha256(file):
                names.append(f"{ASSETS}/{file.name}")
    return [f"{path.name}/{name}" for name in names]


def _sha256(path: epath.Path) -> str:
    return "" if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()


def remove_checkpoint(path: epath.Path) -> None:
    """Removes a checkpoint. It stops looking like one before it starts to lose files."""
    if is_remote(path):
        (path / MANIFEST).unlink(missing_ok=True)
    else:
        path = path.rename(path.parent / f"{DISCARDED}{uuid.uuid4().hex}")
    path.rmtree(missing_ok=True)


def set_aside(path: epath.Path) -> None:
    """Renames a checkpoint, so that it is neither resumed from nor replaced."""
    if is_remote(path) and (path / MANIFEST).exists():  # a bucket moves objects one by one
        (path / MANIFEST).replace(path / SET_ASIDE_MANIFEST)
    name = f"set-aside-{path.name}-{uuid.uuid4().hex[:6]}"
    path.rename(path.parent / name)
    log.warning("%s is past the step resumed from, and was set aside as %s.", path, name)


def prune(output_dir: epath.Path, limit: int, spared: set[int], inputs: Inputs) -> set[int]:
    """Removes earlier interim checkpoints, and all but the newest `limit` others (all stay for 0).

    The `spared` steps stay too. Returns the steps that it had to leave, each with a warning.
    """
    steps = checkpoint_steps(output_dir)
    manifests = {step: json_object(checkpoint_path(output_dir, step) / MANIFEST) for step in steps}
    lasting = [step for step in steps if not manifests[step].get("is_interim")]
    kept = {*lasting[-limit:], *steps[-1:], *spared}
    left = set()
    for step in steps:
        if step in kept:
            continue
        if reason := _try_removing(checkpoint_path(output_dir, step), inputs):
            log.warning("checkpoint-%d is kept beyond save_total_limit: %s.", step, reason)
            left.add(step)
    return left


def _try_removing(path: epath.Path, inputs: Inputs) -> str | None:
    """Removes a checkpoint, or returns why not."""
    if key := inputs.key_within(path):
        return f"{key} reads it"
    if os.path.islink(path):
        return "it is a link"
    try:
        if names := users_files(path):
            return f"this run did not write {', '.join(names)}"
        remove_checkpoint(path)
    except Exception as error:  # a bucket's client raises its own kinds
        return f"it could not be removed ({error})"
    return None

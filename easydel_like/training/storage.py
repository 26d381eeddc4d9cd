"""The output folder: what is in it, and whether a run can use it."""

import os
import re
import shutil
import uuid

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.hub.writing import clear_export, holds_export, is_remote
from easydel_like.training.hosts import from_all_hosts, together

MANIFEST = "checkpoint.json"
RUN_FILE = "run.json"
SAMPLES = "samples.json"
MERGED = "merged"
ASSETS = "assets"
DISCARDED = ".discarded-"
GIB = 2**30


def checkpoint_path(output_dir: epath.Path, step: int) -> epath.Path:
    return output_dir / f"checkpoint-{step}"


def checkpoint_steps(output_dir: epath.Path) -> list[int]:
    """Oldest first."""
    names = [path.name for path in output_dir.iterdir()] if output_dir.is_dir() else []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"checkpoint-(\d+)", name)))


def remove_checkpoint(path: epath.Path) -> None:
    """It stops looking like a checkpoint before it starts to lose files."""
    if is_remote(path):
        (path / MANIFEST).unlink(missing_ok=True)
    else:
        path = path.rename(path.parent / f"{DISCARDED}{uuid.uuid4().hex}")
    path.rmtree()


def set_aside(path: epath.Path) -> None:
    aside = path.parent / f"set-aside-{path.name}-{uuid.uuid4().hex[:6]}"
    if is_remote(path):  # a bucket has no folders to rename
        if (path / MANIFEST).exists():
            (path / MANIFEST).replace(path / f"set-aside-{MANIFEST}")
    else:
        path.rename(aside)
    log.warning("%s is past the step that the run resumes from, and was set aside.", path)


def remove_leftovers(output_dir: epath.Path) -> None:
    """Of writes and removals that a kill cut short."""
    for path in output_dir.iterdir():
        if path.name.startswith(DISCARDED) or re.fullmatch(r"checkpoint-\d+\.orbax-checkpoint-tmp.*", path.name):
            path.rmtree()


def remove_export(output_dir: epath.Path) -> None:
    """So that an earlier run's result cannot pass for this run's."""
    for folder in (output_dir, output_dir / MERGED):
        clear_export(folder)
    (output_dir / SAMPLES).unlink(missing_ok=True)


def refuse_base_folder(config: RunConfig, folder: epath.Path) -> None:
    for key in ("base_model", "lora_model_dir"):
        source = os.path.expanduser(getattr(config, key) or "")
        if os.path.isdir(source) and os.path.realpath(source) == os.path.realpath(folder):
            raise UserError(f"Writing to {folder} would overwrite the files of {key}. Choose another output_dir.")


def refuse_overwriting(config: RunConfig, output_dir: epath.Path, checkpoints: list[epath.Path]) -> None:
    """`checkpoints` are those that the run may resume from."""
    for folder in (output_dir, output_dir / MERGED):
        refuse_base_folder(config, folder)
    resumes = any(path.parent.resolve() == output_dir.resolve() for path in checkpoints)
    if not resumes and not config.overwrite_output_dir and (checkpoint_steps(output_dir) or holds_export(output_dir)):
        raise UserError(
            f"output_dir {output_dir} holds an earlier result. Choose another folder, go on with "
            "auto_resume_from_checkpoints: true if it has a checkpoint, or replace it with overwrite_output_dir: true."
        )


def probe(output_dir: epath.Path) -> bool:
    """Checks that the first host can write, and returns whether all hosts see what it wrote."""
    token = output_dir / f".probe-{from_all_hosts(uuid.uuid4().hex)[0]}"

    def write() -> None:
        try:
            if jax.process_index() == 0:
                output_dir.mkdir(parents=True, exist_ok=True)
                token.write_text("probe")
        except OSError as error:
            raise UserError(f"output_dir {output_dir} is not writable: {error}. Choose another folder.") from None

    together(write)
    is_shared = all(from_all_hosts(token.exists()))
    if jax.process_index() == 0:
        token.unlink()
    return is_shared


def require_room(output_dir: epath.Path, export_bytes: int, checkpoint_bytes: int, checkpoints: int) -> None:
    """`checkpoints` is the most that the run adds to the folder at one time."""
    if is_remote(output_dir) or jax.process_index() > 0:
        return
    free, needed = shutil.disk_usage(output_dir).free, export_bytes + checkpoints * checkpoint_bytes
    if needed > free:
        raise UserError(
            f"output_dir {output_dir} has {free / GIB:.2f} GiB free, and the run needs room for {needed / GIB:.2f} GiB: "
            f"the export, and {checkpoints} checkpoint(s) of {checkpoint_bytes / GIB:.2f} GiB. Free some space, lower "
            "save_total_limit, or set save_strategy: 'no'."
        )


def without_shared_storage(config: RunConfig) -> RunConfig:
    asked = ("save_steps", "saves_per_epoch", "save_interval", "load_best_model_at_end", "auto_resume_from_checkpoints")
    keys = [key for key in asked if getattr(config, key)] + ["save_strategy"] * (
        config.save_strategy not in (None, "no")
    )
    if keys:
        raise UserError(
            f"{keys[0]} needs checkpoints, and they need storage that all hosts share, which {config.output_dir} is "
            "not. Use a gs:// path or a network disk, or set save_strategy: 'no'; the export works without it."
        )
    if config.save_strategy is None:
        log.warning(
            "%s is not shared by the hosts, so no checkpoints are written. Host 0 gets the export.", config.output_dir
        )
    return config.replace(save_strategy="no")

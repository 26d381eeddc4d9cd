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
from easydel_like.hub.files import entries, is_remote, is_same_folder
from easydel_like.hub.writing import STAGING, clear_export, holds_export
from easydel_like.reporting.runs import RUN_FILE, SAMPLES
from easydel_like.training.hosts import from_all_hosts, together

MANIFEST = "checkpoint.json"
MERGED = "merged"
DISCARDED = ".discarded-"
LEFTOVER_FOLDERS = re.compile(rf"{re.escape(DISCARDED)}\w+|{re.escape(STAGING)}|checkpoint-\d+\.orbax-checkpoint-tmp.*")
GIB = 2**30


def checkpoint_path(output_dir: epath.Path, step: int) -> epath.Path:
    return output_dir / f"checkpoint-{step}"


def _numbered(output_dir: epath.Path) -> list[int]:
    matches = (re.fullmatch(r"checkpoint-(0|[1-9]\d*)", path.name) for path in entries(output_dir))
    return sorted(int(match[1]) for match in matches if match)


def checkpoint_steps(output_dir: epath.Path) -> list[int]:
    """Oldest first. A bucket has no folder to rename at the end, so there the manifest, written last, is the sign."""
    return [
        step
        for step in _numbered(output_dir)
        if not is_remote(output_dir) or (checkpoint_path(output_dir, step) / MANIFEST).exists()
    ]


def remove_checkpoint(path: epath.Path) -> None:
    """It stops looking like a checkpoint before it starts to lose files."""
    if is_remote(path):
        (path / MANIFEST).unlink(missing_ok=True)
    else:
        path = path.rename(path.parent / f"{DISCARDED}{uuid.uuid4().hex}")
    path.rmtree(missing_ok=True)


def set_aside(path: epath.Path) -> None:
    if is_remote(path):
        (path / MANIFEST).replace(path / f"set-aside-{MANIFEST}")
    else:
        path.rename(path.parent / f"set-aside-{path.name}-{uuid.uuid4().hex[:6]}")
    log.warning("%s is past the step that the run resumes from, and was set aside.", path)


def remove_leftovers(output_dir: epath.Path) -> None:
    """Of writes and removals that a kill or a full disk cut short."""
    for path in [*entries(output_dir), *entries(output_dir / MERGED)]:
        if LEFTOVER_FOLDERS.fullmatch(path.name):
            path.rmtree()


def remove_results(output_dir: epath.Path) -> None:
    """So that an earlier run's cannot pass for this run's."""
    for step in checkpoint_steps(output_dir):
        remove_checkpoint(checkpoint_path(output_dir, step))
    for folder in (output_dir, output_dir / MERGED):
        clear_export(folder)
    (output_dir / SAMPLES).unlink(missing_ok=True)


def refuse_base_folder(config: RunConfig, folder: epath.Path) -> None:
    for key in ("base_model", "lora_model_dir", "tokenizer_config"):
        source = os.path.expanduser(getattr(config, key) or "")
        if (is_remote(source) or os.path.isdir(source)) and is_same_folder(source, folder):
            raise UserError(f"Writing to {folder} would overwrite the files of {key}. Choose another output_dir.")


def refuse_overwriting(output_dir: epath.Path) -> None:
    # Without our run file, numbered folders are another tool's, whatever they hold.
    checkpoints = checkpoint_steps(output_dir) if (output_dir / RUN_FILE).exists() else _numbered(output_dir)
    if checkpoints or holds_export(output_dir) or holds_export(output_dir / MERGED):
        raise UserError(
            f"output_dir {output_dir} holds an earlier result. Choose another folder, go on with "
            "auto_resume_from_checkpoints: true if it has a checkpoint, or replace it with overwrite_output_dir: true."
        )


def probe(output_dir: epath.Path) -> bool:
    """Checks that the first host can write, and returns whether all hosts see what it wrote."""
    name, folder = from_all_hosts([f".probe-{uuid.uuid4().hex}", os.fspath(output_dir)])[0]
    token = output_dir / name

    def write() -> None:
        try:
            if jax.process_index() == 0:
                output_dir.mkdir(parents=True, exist_ok=True)
                token.write_text("probe")
        except Exception as error:  # a bucket's client raises its own kinds
            remedy = "Install easydel-like[gcs]." if isinstance(error, ImportError) else "Choose another folder."
            raise UserError(f"output_dir {output_dir} is not writable: {error}. {remedy}") from None

    together(write)
    # A bucket's client answers from the listings that it has cached, so there the address decides.
    is_shared = all(from_all_hosts(folder == os.fspath(output_dir) if is_remote(output_dir) else token.exists()))
    if jax.process_index() == 0:
        token.unlink()
    return is_shared


def require_room(output_dir: epath.Path, export_bytes: int, checkpoint_bytes: int, checkpoints: int) -> None:
    """`checkpoints` is the most that the run adds to the folder at one time."""
    if is_remote(output_dir):
        if checkpoints and not os.fspath(output_dir).startswith("gs://"):
            raise UserError(f"Checkpoints need a folder or a gs:// path, not {output_dir}. Or set save_strategy: 'no'.")
        return
    free, needed = shutil.disk_usage(output_dir).free, export_bytes + checkpoints * checkpoint_bytes
    if needed > free:
        raise UserError(
            f"output_dir {output_dir} has {free / GIB:.2f} GiB free, and the run needs {needed / GIB:.2f} GiB: "
            f"the export, and {checkpoints} checkpoint(s) of {checkpoint_bytes / GIB:.2f} GiB. Free some space, lower "
            "save_total_limit, or set save_strategy: 'no'."
        )


def without_shared_storage(config: RunConfig) -> RunConfig:
    asked = ("save_steps", "saves_per_epoch", "save_interval", "load_best_model_at_end", "auto_resume_from_checkpoints")
    keys = [key for key in asked if getattr(config, key)]
    if keys or config.save_strategy not in (None, "no"):
        raise UserError(
            f"{keys[0] if keys else 'save_strategy'} needs checkpoints, and they need storage that all hosts share, "
            f"which {config.output_dir} is not. Use a gs:// path or a network disk, or remove the key; the export "
            "works without shared storage."
        )
    if config.save_strategy is None:
        log.warning(
            "%s is not shared by the hosts, so no checkpoints are written. Host 0 gets the export.", config.output_dir
        )
    return config.replace(save_strategy="no")

"""The storage under an output folder: holding it, and whether a run can use it."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.io.paths import is_remote
from easydel_like.outputs.locking import locked
from easydel_like.runtime.filesystems import stop_caching_listings
from easydel_like.runtime.hosts import from_all_hosts, together

MERGED = "merged"
PROBE = ".probe-"
GIB = 2**30
CHECKPOINT_KEYS = (
    "save_steps",
    "saves_per_epoch",
    "save_interval",
    "load_best_model_at_end",
    "auto_resume_from_checkpoints",
)


@contextlib.contextmanager
def _writing_to(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # a bucket's client raises its own kinds
        is_missing = isinstance(error, ImportError)
        remedy = "Run `pip install gcsfs`." if is_missing else "Choose another folder."
        raise UserError(f"output_dir {folder} is not writable: {error}. {remedy}") from None


@contextlib.contextmanager
def held(folder: epath.Path, holder: str) -> Iterator[None]:
    """Makes a folder and locks it, on the first host. Every host must call this together."""

    def acquire() -> None:
        with _writing_to(folder):
            stop_caching_listings(folder)
            if jax.process_index() == 0:
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(folder, holder))

    with contextlib.ExitStack() as stack:
        together(acquire)
        yield


def probe(output_dir: epath.Path) -> bool:
    """Checks that the first host can write, and returns whether all hosts see what it wrote."""
    name, first_folder = from_all_hosts([f"{PROBE}{uuid.uuid4().hex}", os.fspath(output_dir)])[0]
    token = output_dir / name

    def write() -> None:
        with _writing_to(output_dir):
            stop_caching_listings(output_dir)
            if jax.process_index() == 0:
                output_dir.mkdir(parents=True, exist_ok=True)
                token.write_text("probe")

    together(write)
    if is_remote(output_dir):
        sees_it = first_folder == os.fspath(output_dir)
    else:
        sees_it = token.exists()
    is_shared = all(from_all_hosts(sees_it))
    if jax.process_index() == 0:
        token.unlink()
    return is_shared


def renames_folders(output_dir: epath.Path) -> bool:
    """Whether a folder can be renamed there, as a checkpoint's is. Every host calls it together."""
    is_tried = jax.process_index() == 0 and not is_remote(output_dir)
    return all(from_all_hosts(together(lambda: not is_tried or _try_renaming(output_dir))))


def _try_renaming(output_dir: epath.Path) -> bool:
    trial = Path(output_dir, f"{PROBE}{uuid.uuid4().hex}")
    try:
        with _writing_to(output_dir):
            (trial / "before").mkdir(parents=True)
            (trial / "before/file").write_text("probe")  # gcsfuse does rename an empty folder
        os.rename(trial / "before", trial / "after")
    except OSError:
        return False
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    return True


def require_room(
    output_dir: epath.Path, export_bytes: int, checkpoint_bytes: int, checkpoints: int
) -> None:
    """Refuses a disk too small for the export and for the `checkpoints` that the run adds."""
    if is_remote(output_dir):
        if checkpoints and not os.fspath(output_dir).startswith("gs://"):
            raise UserError(
                f"Checkpoints need a folder or a gs:// path, not {output_dir}. "
                "Or set save_strategy: 'no'."
            )
        return
    free = shutil.disk_usage(output_dir).free
    needed = export_bytes + checkpoints * checkpoint_bytes
    if needed > free:
        raise UserError(
            f"output_dir {output_dir} has {free / GIB:.2f} GiB free, and the run needs "
            f"{needed / GIB:.2f} GiB: the export, and {checkpoints} checkpoint(s) of "
            f"{checkpoint_bytes / GIB:.2f} GiB. Free some space, lower save_total_limit, or set "
            "save_strategy: 'no'."
        )


def without_shared_storage(config: RunConfig) -> RunConfig:
    """Turns checkpoints off, or refuses a configuration that asks for them."""
    keys = [key for key in CHECKPOINT_KEYS if getattr(config, key)]
    if keys or config.save_strategy not in (None, "no"):
        raise UserError(
            f"{keys[0] if keys else 'save_strategy'} needs checkpoints, and they need storage that "
            f"all hosts share, which {config.output_dir} is not. Use a gs:// path or a network "
            "disk, or remove the key; the export works without shared storage."
        )
    if config.save_strategy is None:
        log.warning(
            "%s is not shared by the hosts, so no checkpoints are written. Host 0 gets the export.",
            config.output_dir,
        )
    return config.replace(save_strategy="no")


def refuse_checkpoints_without_renames(config: RunConfig) -> None:
    if config.save_strategy != "no" or config.load_best_model_at_end:
        raise UserError(
            f"Checkpoints need to rename folders, and output_dir {config.output_dir} cannot. If it "
            "is a gcsfuse mount, give the bucket's gs:// path instead. Or set save_strategy: 'no'."
        )

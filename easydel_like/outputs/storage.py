"""The storage under an output folder: holding it, and whether a run can use it."""

import contextlib
import enum
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import jax
from etils import epath

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.io.paths import is_remote
from easydel_like.outputs.locking import locked
from easydel_like.runtime.filesystems import stop_caching_listings
from easydel_like.runtime.hosts import from_all_hosts, together

MERGED = "merged"
PROBE = ".probe-"
GIB = 2**30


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


class Disks(enum.Enum):
    """Which hosts see the same folder under one name."""

    SHARED = "all"
    SEPARATE = "none"
    MIXED = "some"


def probe(output_dir: epath.Path) -> Disks:
    """Checks that the folder can be written, and finds who shares it. All hosts call it."""
    own = f"{PROBE}{uuid.uuid4().hex}"
    names, folders = zip(*from_all_hosts([own, os.fspath(output_dir)]), strict=True)

    def write(is_own_turn: bool) -> None:
        with _writing_to(output_dir):
            stop_caching_listings(output_dir)
            if is_own_turn:
                output_dir.mkdir(parents=True, exist_ok=True)
                (output_dir / own).write_text("probe")

    try:
        together(write, jax.process_index() == 0)
        if is_remote(output_dir):
            sees_first = folders[0] == os.fspath(output_dir)
        else:
            sees_first = (output_dir / names[0]).exists()
        if all(from_all_hosts(sees_first)):
            return Disks.SHARED
        together(write, jax.process_index() > 0)
        is_alone = not is_remote(output_dir) and sum((output_dir / x).exists() for x in names) == 1
        return Disks.SEPARATE if all(from_all_hosts(is_alone)) else Disks.MIXED
    finally:
        with contextlib.suppress(Exception):  # it was never written
            (output_dir / own).unlink()


def renames_folders(output_dir: epath.Path, is_keeper: bool) -> bool:
    """Whether a folder can be renamed there, as a checkpoint's is. Every host calls it together."""
    is_tried = is_keeper and not is_remote(output_dir)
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


def refuse_checkpoints(config: RunConfig, disks: Disks) -> None:
    """Refuses a run that wants checkpoints, in a folder that cannot keep them."""
    if config.save_strategy == "no" and not config.load_best_model_at_end:
        return
    if disks is Disks.MIXED:
        raise UserError(
            f"Checkpoints need an output_dir that all hosts share, or one on each host's own disk, "
            f"and {config.output_dir} is neither. Choose another, or set save_strategy: 'no'."
        )
    raise UserError(
        f"Checkpoints need to rename folders, and output_dir {config.output_dir} cannot. If it "
        "is a gcsfuse mount, give the bucket's gs:// path instead. Or set save_strategy: 'no'."
    )

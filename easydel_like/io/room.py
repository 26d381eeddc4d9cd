"""Checking that a disk can hold files before they are fetched."""

import shutil
from pathlib import Path

from easydel_core.errors import UserError

GIB = 2**30


def free_bytes(folder: Path) -> int:
    """Returns the room on the disk of a folder, which need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free


def require_room(folder: Path, size: int, action: str, *, variable: str) -> None:
    """Refuses `action` if the disk of `folder` lacks `size` bytes.

    `variable` names the environment variable that moves the folder to another disk.
    """
    free = free_bytes(folder)
    if size > free:
        raise UserError(
            f"{action} needs {size / GIB:.2f} GiB of disk space in {folder}, which has "
            f"{free / GIB:.2f} GiB free. Make room, or set {variable} to a folder on a larger "
            "disk, or in /dev/shm if the host has memory to spare."
        )

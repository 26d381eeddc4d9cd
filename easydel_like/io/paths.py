"""Paths that may name a local folder or a bucket."""

import os

from etils import epath

from easydel_core.errors import UserError


def as_path(name: str | os.PathLike[str]) -> epath.Path:
    """Returns the absolute path of a folder, or a bucket's address as it is."""
    # epath's own `resolve` would turn an address into a folder under the working directory.
    if not is_remote(name):
        return epath.Path(os.path.abspath(os.path.expanduser(name)))
    try:
        return epath.Path(os.fspath(name))
    except KeyError:
        raise UserError(
            f"{name} is a kind of address that is not supported. Use a folder or a gs:// path."
        ) from None


def is_remote(path: str | os.PathLike[str]) -> bool:
    """Whether the path is an address such as `gs://bucket/folder`."""
    return "://" in os.fspath(path)


def is_same_folder(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> bool:
    """Whether two paths lead to one place, through any links."""
    return _real_path(first) == _real_path(second)


def _real_path(name: str | os.PathLike[str]) -> str:
    return os.fspath(name).rstrip("/") if is_remote(name) else os.path.realpath(as_path(name))


def entries(folder: epath.Path) -> list[epath.Path]:
    """Lists a folder. An absent one has no entries: in a bucket, every empty folder is absent."""
    return list(folder.iterdir()) if folder.is_dir() else []


def require_new_file(path: epath.Path, key: str) -> None:
    """Refuses a file that exists, or whose folder does not. `key` is what the user named it by."""
    if not is_remote(path) and not path.parent.is_dir():
        raise UserError(f"{key}: there is no folder {path.parent}. Create it.")
    if path.exists() or os.path.islink(path):
        raise UserError(f"{key}: {path} exists. Remove it, or name a new file.")

"""Holds a folder for one writer. The kernel keeps the lock, and drops it when the process dies."""

import contextlib
import errno
import fcntl
import os
import threading
from collections.abc import Iterator

from etils import epath

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.io.paths import is_remote

LOCK = ".easydel-like.lock"

# A POSIX lock works over NFS and is not inherited by a fork, but it belongs to the whole process.
_holders: dict[str, str] = {}
_holders_guard = threading.Lock()


def _in_use(folder: epath.Path) -> UserError:
    return UserError(
        f"Another run or export is writing to {folder}. Wait for it, or choose another folder."
    )


@contextlib.contextmanager
def locked(folder: epath.Path, holder: str) -> Iterator[None]:
    """Locks an existing folder. The same `holder` may enter again. A bucket has no locks."""
    path = os.path.join(os.path.realpath(folder), LOCK)
    if is_remote(folder) or _holders.get(path) == holder:
        yield
        return
    with _holders_guard:
        if path in _holders:
            raise _in_use(folder)
        descriptor = _acquire(path, folder)
        _holders[path] = holder
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
        os.close(descriptor)
        del _holders[path]


def _acquire(path: str, folder: epath.Path) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                os.close(descriptor)
                raise _in_use(folder) from None
            reason = error.strerror
            log.warning("%s cannot be locked (%s). Start no other run in it.", folder, reason)
            return descriptor
        # The last holder may have removed the file between our opening it and locking it.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                return descriptor
        os.close(descriptor)

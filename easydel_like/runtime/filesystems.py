"""What we change about file systems for the rest of the process."""

import atexit
import contextlib
import csv
import shutil
import tempfile

from etils import epath

from easydel_like.io.paths import is_remote


def folder_until_exit() -> str:
    """Makes a temporary folder that is removed when the process ends."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def stop_caching_listings(path: epath.Path) -> None:
    """Makes a bucket's client ask for a folder's listing each time.

    gcsfs keeps a listing for ever, so a host that has listed a folder would never see the
    checkpoint that another host starts in it.
    """
    if is_remote(path):
        with contextlib.suppress(ImportError):  # the first read or write says what to install
            listings = epath.backend.fsspec_backend.fs(path).dircache
            listings.use_listings_cache = False
            listings.clear()


def allow_csv_cells(characters: int) -> None:
    """Raises the `csv` module's limit on a cell's size, which it keeps for the whole process."""
    csv.field_size_limit(max(csv.field_size_limit(), characters))

"""Reading files at any address that fsspec knows, such as `gs://bucket/data.jsonl`."""

import contextlib
import dataclasses
import io
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from easydel_core.errors import UserError

BLOCK_BYTES = 2**23


@contextlib.contextmanager
def file_system(address: str) -> Iterator[Any]:
    """Gives the client of an address, and explains its failures."""
    import fsspec  # a bucket's client is slow to import

    try:
        yield fsspec.url_to_fs(address)[0]
    except UserError:
        raise
    except ImportError as error:
        raise UserError(
            f"{address} cannot be read: {error}. For gs://, add the `gcs` extra."
        ) from None
    except Exception as error:  # each client raises its own kinds
        raise UserError(
            f"{address} cannot be read: {error!r}. Check the address, and this host's access."
        ) from None


@dataclasses.dataclass(frozen=True, order=True)
class BucketFile:
    """A file in a bucket, with the few attributes of a `Path` that its readers need."""

    address: str

    def __str__(self) -> str:
        return self.address

    @property
    def name(self) -> str:
        return PurePosixPath(self.address).name

    @property
    def suffixes(self) -> list[str]:
        return PurePosixPath(self.address).suffixes

    def is_file(self) -> bool:
        with file_system(self.address) as client:
            client.invalidate_cache(self.address)
            try:  # `isfile` would take a refused request for an absent file
                return bool(client.info(self.address)["type"] == "file")
            except FileNotFoundError:
                return False

    def open(self, mode: str = "rb") -> io.BufferedReader:
        with file_system(self.address) as client:
            return io.BufferedReader(client.open(self.address, mode), BLOCK_BYTES)

    def version(self) -> str:
        """Returns a text that changes whenever the content does. It reads none of the content."""
        with file_system(self.address) as client:
            client.invalidate_cache(self.address)
            return str(client.ukey(self.address))


def matching_files(pattern: str) -> list[BucketFile]:
    """Returns the files that a pattern matches, in order."""
    with file_system(pattern) as client:
        client.invalidate_cache()
        found = client.glob(pattern, detail=True)
    scheme, _, rest = pattern.partition("://")
    start = f"{scheme}:///" if rest.startswith("/") else f"{scheme}://"
    names = (name.lstrip("/") for name, facts in found.items() if facts["type"] == "file")
    return sorted(BucketFile(start + name) for name in names)


DataFile = Path | BucketFile

"""The record, kept in a folder, of the files that we wrote there.

A file is ours while its content is what the ledger says. An entry is written before its file, so
a kill never leaves a file of ours that looks like the user's.
"""

import dataclasses
import functools
import io
import os
from collections.abc import Iterable
from typing import IO, NamedTuple, Self

import xxhash
from etils import epath

from easydel_core.errors import UserError
from easydel_like.io.durable import as_json, json_object, write_atomically
from easydel_like.io.paths import is_remote

LEDGER = ".easydel-like-files.json"
FORMAT_VERSION = 1
CHUNK_BYTES = 2**24


class Fingerprint(NamedTuple):
    """A file's size, and the XXH3-128 of its first chunk and of all of it."""

    size: int
    start: str
    whole: str

    @classmethod
    def of(cls, content: bytes) -> "Fingerprint":
        return _read_fingerprint(io.BytesIO(content))

    @classmethod
    def of_file(cls, path: epath.Path) -> "Fingerprint":
        if is_remote(path):  # only its start is downloaded
            with path.open("rb") as file:
                return cls.of(file.read(CHUNK_BYTES))._replace(size=path.stat().length)
        if os.path.getsize(path) <= CHUNK_BYTES:
            return cls.of(path.read_bytes())
        status = os.stat(path)
        return _large_fingerprint(os.fspath(path), status.st_ino, status.st_ctime_ns)

    def matches(self, path: epath.Path) -> bool:
        """Whether the file has this content. In a bucket, its size and its start decide."""
        if not is_plain_file(path) or path.stat().length != self.size:
            return False
        found = Fingerprint.of_file(path)
        return found.start == self.start if is_remote(path) else found == self


class Fingerprinter:
    """Works out a file's fingerprint from its bytes, as they pass."""

    def __init__(self) -> None:
        self._size = 0
        self._start = xxhash.xxh3_128()
        self._whole = xxhash.xxh3_128()

    def add(self, content: bytes | memoryview) -> None:
        self._start.update(content[: max(CHUNK_BYTES - self._size, 0)])
        self._whole.update(content)
        self._size += len(content)

    def result(self) -> Fingerprint:
        return Fingerprint(self._size, self._start.hexdigest(), self._whole.hexdigest())


def _read_fingerprint(file: IO[bytes]) -> Fingerprint:
    fingerprinter = Fingerprinter()
    while chunk := file.read(CHUNK_BYTES):
        fingerprinter.add(chunk)
    return fingerprinter.result()


@functools.lru_cache(maxsize=4096)
def _large_fingerprint(path: str, inode: int, changed_at: int) -> Fingerprint:
    """Reads a large file once for each version of it, which the last two arguments identify."""
    with open(path, "rb") as file:
        return _read_fingerprint(file)


def is_plain_file(path: epath.Path) -> bool:
    """Whether it is a file, and no link. We write no links, so a link is always the user's."""
    return path.exists() and not path.is_dir() and not os.path.islink(path)


def is_taken(path: epath.Path) -> bool:
    """Whether anything has this name, even a broken link."""
    return path.exists() or os.path.islink(path)


class Origin(NamedTuple):
    """Whose result a folder holds."""

    run: str  # a hash of the settings and the data
    trainer: str  # unique to one `Trainer` object
    step: int
    owes_merge: bool = False  # the run has yet to write `merged/`


@dataclasses.dataclass
class Ledger:
    """One folder's record. A run's file may have two fingerprints: before and after a rewrite."""

    folder: epath.Path
    export: dict[str, Fingerprint] | None = None  # None until an export is recorded
    run: dict[str, list[Fingerprint]] = dataclasses.field(default_factory=dict)
    origin: Origin | None = None

    @classmethod
    def read(cls, folder: epath.Path) -> Self:
        """Returns an empty ledger if the folder has none, or a damaged one."""
        stored = json_object(folder / LEDGER)
        if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer release. Upgrade easydel-like.")
        ledger = cls(folder)
        try:
            if stored["export"] is not None:
                ledger.export = {name: Fingerprint(*x) for name, x in stored["export"].items()}
            for name, versions in stored["run"].items():
                ledger.run[name] = [Fingerprint(*version) for version in versions]
            ledger.origin = Origin(*stored["origin"]) if stored["origin"] else None
        except (KeyError, TypeError, AttributeError):
            return cls(folder)
        return ledger

    def write(self) -> None:
        stored = {"export": self.export, "run": self.run, "origin": self.origin}
        write_atomically(self.folder / LEDGER, as_json(stored | {"format_version": FORMAT_VERSION}))


def files_in_the_way(folder: epath.Path, names: Iterable[str]) -> UserError:
    """Returns the refusal of a write that would replace or remove files that are not ours."""
    return UserError(
        f"{folder} holds files that easydel-like did not write, or that have changed since it "
        f"did: {', '.join(sorted(names))}. They are in the way, and are never replaced. "
        "Move them, or choose another folder."
    )

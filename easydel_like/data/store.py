"""An entry's tokens on disk: written once, atomically, and then memory-mapped."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.data.counts import Counts
from easydel_like.data.draft import Notes
from easydel_like.data.examples import Example, Part, Tally, starts_of

ARRAYS = {"tokens": "<i4", "mask": "?", "lengths": "<i4", "targets": "<i4"}
MANIFEST = "manifest.json"
CODE = Path(__file__).parent


@dataclass
class Report:
    """What tokenising an entry found. It is cached too, so that a later run gives the same warnings."""

    counts: Counts
    notes: Notes
    terminator_ids: list[int]
    unused_keys: list[str]
    inner_ids: list[int] = field(default_factory=list)  # terminators that do not end every answer


Stored = tuple[list[Part], Report]
Write = Callable[[Sequence[Example]], None]


def cache_key(settings: Any, files: Iterable[Path]) -> str:
    """Of the settings, the files' content, and the code that turns them into tokens."""
    versions = [metadata.version(package) for package in ("transformers", "tokenizers")]
    state = xxhash.xxh3_128(json.dumps([settings, versions], sort_keys=True, default=repr).encode())
    for path in [*files, *sorted(CODE.rglob("*.py"))]:
        try:
            state.update(f"{_file_checksum(path)}{''.join(path.suffixes)}".encode())
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return state.hexdigest()


def load(folder: Path) -> Stored | None:
    """Maps a folder's tokens after checking every byte. None if it is missing or damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["checksum"] != _checksum(folder, manifest):
            return None
        report = Report(**manifest["report"] | {"counts": Counts(**manifest["report"]["counts"])})
        if not report.counts.kept:
            return [], report
        arrays: dict[str, Any] = {name: np.memmap(folder / name, dtype, "r") for name, dtype in ARRAYS.items()}
        return [Part(**arrays, starts=starts_of(np.asarray(arrays["lengths"])), **manifest["tally"])], report
    except (OSError, ValueError, KeyError, TypeError):
        return None


def build(produce: Callable[[Write], Report], vocab_size: int, cache: Path | None, key: str | None) -> Stored:
    """Stores what `produce` writes, as `cache/key`. With no key, the files last only as long as their mappings."""
    with contextlib.ExitStack() as stack:
        try:
            if cache:
                cache.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=cache, ignore_cleanup_errors=True)
            folder = Path(stack.enter_context(scratch), "tokens")
            folder.mkdir()
        except OSError as error:
            raise _unwritable(cache, error) from None
        _write(folder, produce, vocab_size, durable=key is not None)
        stored = _published(folder, cache / key) if cache and key else load(folder)
    if stored is None:
        raise UserError(f"The tokens in {cache or tempfile.gettempdir()} cannot be read back. Run again.")
    return stored


def _write(folder: Path, produce: Callable[[Write], Report], vocab_size: int, durable: bool) -> None:
    tally = Tally(vocab_size)

    def append(name: str, content: bytes, sync: bool = False) -> None:
        try:
            with (folder / name).open("ab") as stream:
                stream.write(content)
                if sync:
                    stream.flush()
                    os.fsync(stream.fileno())
        except OSError as error:
            raise _unwritable(folder.parent.parent, error) from None

    def write(examples: Sequence[Example]) -> None:
        if examples:
            tokens, mask = (np.concatenate(column) for column in zip(*examples, strict=True))
            lengths = np.array([len(example.input_ids) for example in examples])
            targets = np.add.reduceat(mask, starts_of(lengths), dtype=np.int64)
            tally.add(tokens, mask, lengths)
            for (name, dtype), array in zip(ARRAYS.items(), (tokens, mask, lengths, targets), strict=True):
                append(name, array.astype(dtype).tobytes())

    report = produce(write)
    for name in ARRAYS:
        append(name, b"", sync=durable)
    manifest: dict[str, Any] = {"report": asdict(report), "tally": tally.result()}
    manifest["checksum"] = _checksum(folder, manifest)
    append(MANIFEST, json.dumps(manifest).encode(), sync=durable)


def _published(folder: Path, target: Path) -> Stored | None:
    """Moves new tokens to their place in the cache, and maps them."""
    try:
        folder.rename(target)
    except OSError:
        if stored := load(target):  # another host got there first, with the same tokens
            return stored
        return _repaired(folder, target)
    return load(target)


def _repaired(folder: Path, target: Path) -> Stored | None:
    """Replaces our own files in a damaged folder, and leaves any others as they are."""
    stored = load(folder)
    try:
        for name in (*ARRAYS, MANIFEST):
            (folder / name).replace(target / name)
    except OSError as error:
        log.warning("The cache %s cannot be repaired: %s. Move it away.", target, error.strerror)
    return stored


def _checksum(folder: Path, manifest: dict[str, Any]) -> str:
    """A checksum of the arrays, and of what the manifest says about them."""
    arrays = [_file_checksum(folder / name) for name in ARRAYS]
    content = json.dumps([arrays, manifest["report"], manifest["tally"]])
    return xxhash.xxh3_128_hexdigest(content.encode())


def _file_checksum(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as stream:
        while chunk := stream.read(1 << 22):
            state.update(chunk)
    return state.hexdigest()


def _unwritable(place: Path | None, error: OSError) -> UserError:
    return UserError(
        f"Tokens cannot be written to {place or tempfile.gettempdir()}: {error.strerror}. "
        "Set dataset_prepared_path to a folder with room."
    )

"""An entry's tokens on disk: written once, atomically, and then memory-mapped."""

import contextlib
import io
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from easydel_core.errors import UserError
from easydel_like.console import log
from easydel_like.data.counts import Counts
from easydel_like.data.draft import Notes
from easydel_like.data.examples import Example, GroupTable, Part, TokenSummarizer, starts_of
from easydel_like.data.weights import joined_weights

# The files of a folder, and their dtypes. `targets` counts each example's supervised tokens.
ARRAYS = {"tokens": "<i4", "mask": "?", "lengths": "<i4", "targets": "<i4", "origins": "<u8"}
GROUPS = "groups"  # the arrays of a `GroupTable`, as an .npz file, or else empty
WEIGHTS = "weights"  # a float32 for each token, or else empty
FILES = (*ARRAYS, GROUPS, WEIGHTS)
MANIFEST = "manifest.json"
CODE = Path(__file__).parent
READ_BYTES = 1 << 22


@dataclass
class Report:
    """What tokenising an entry found. It is cached too, so a later run gives the same warnings."""

    counts: Counts
    notes: Notes
    terminator_ids: list[int]
    unused_keys: list[str]


class Stored(NamedTuple):
    """An entry's mapped examples, and its report."""

    parts: list[Part]
    report: Report


Write = Callable[[Sequence[Example], Sequence[int]], None]  # examples, and their origins


class Producer(Protocol):
    """A pass over an entry's rows."""

    def run(self, write: Write) -> Report:
        """Hands the examples to `write`."""

    def group_table(self) -> GroupTable | None:
        """Returns how the examples that were written divide into sequences."""


def cache_key(settings: object, files: Iterable[Path]) -> str:
    """Returns a digest of the settings, the files' content, and the code that tokenises them."""
    versions = [metadata.version(package) for package in ("transformers", "tokenizers")]
    state = xxhash.xxh3_128(json.dumps([settings, versions], sort_keys=True, default=repr).encode())
    for path in [*files, *sorted(CODE.rglob("*.py"))]:
        try:
            state.update(f"{_file_checksum(path)}{''.join(path.suffixes)}".encode())
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return state.hexdigest()


def load(folder: Path) -> Stored | None:
    """Maps a folder's tokens after checking every byte. Returns None if any is damaged."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["checksum"] != _checksum(folder, manifest):
            return None
        counts = Counts(**manifest["report"]["counts"])
        report = Report(**manifest["report"] | {"counts": counts})
        if not counts.kept:  # an empty file cannot be mapped
            return Stored([], report)
        arrays = {name: np.memmap(folder / name, dtype, "r") for name, dtype in ARRAYS.items()}
        has_weights = (folder / WEIGHTS).stat().st_size > 0
        part = Part(
            tokens=arrays["tokens"],
            mask=arrays["mask"],
            starts=starts_of(np.asarray(arrays["lengths"])),
            lengths=arrays["lengths"],
            supervised_counts=arrays["targets"],
            origins=arrays["origins"],
            summary=manifest["tally"],
            groups=_read_groups((folder / GROUPS).read_bytes()),
            weights=np.memmap(folder / WEIGHTS, "<f4", "r") if has_weights else None,
        )
        return Stored([part], report)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def build(producer: Producer, vocab_size: int, cache: Path | None, key: str | None) -> Stored:
    """Stores what `producer` writes, as `cache/key`, and maps it.

    Without a key, the files last only as long as their mappings.
    """
    with contextlib.ExitStack() as stack:
        try:
            if cache:
                cache.mkdir(parents=True, exist_ok=True)
            scratch = tempfile.TemporaryDirectory(
                prefix=".partial-", dir=cache, ignore_cleanup_errors=True
            )
            folder = Path(stack.enter_context(scratch), "tokens")
            folder.mkdir()
        except OSError as error:
            raise _unwritable(cache, error) from None
        writer = _Writer(folder, vocab_size)
        report = producer.run(writer.write)
        writer.finish(report, producer.group_table(), sync=key is not None)
        stored = _published(folder, cache / key) if cache and key else load(folder)
    if stored is None:
        place = cache or tempfile.gettempdir()
        raise UserError(f"The tokens in {place} cannot be read back. Run again.")
    return stored


class _Writer:
    """Appends examples to a folder's arrays, and ends with the manifest."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._folder = folder
        self._summarizer = TokenSummarizer(vocab_size)
        self._tokens = 0
        self._weighted_tokens = 0

    def write(self, examples: Sequence[Example], origins: Sequence[int]) -> None:
        if not examples:
            return
        tokens, mask = Example.joined(examples)
        lengths = np.array([len(example.input_ids) for example in examples])
        targets = np.add.reduceat(mask, starts_of(lengths), dtype=np.int64)
        self._summarizer.add(tokens, mask, lengths)
        arrays = {"tokens": tokens, "mask": mask, "lengths": lengths, "targets": targets}
        arrays["origins"] = np.array(origins, np.uint64)
        for name, dtype in ARRAYS.items():
            self._append(name, arrays[name].astype(dtype).tobytes())
        if (weights := joined_weights(examples)) is not None:
            self._fill_weights()
            self._append(WEIGHTS, weights.astype("<f4").tobytes())
            self._weighted_tokens += len(tokens)
        self._tokens += len(tokens)

    def _fill_weights(self) -> None:
        """Writes a weight of 1 for each token so far that has none."""
        while missing := min(self._tokens - self._weighted_tokens, READ_BYTES):
            self._append(WEIGHTS, np.ones(missing, "<f4").tobytes())
            self._weighted_tokens += missing

    def finish(self, report: Report, groups: GroupTable | None, sync: bool) -> None:
        summary = self._summarizer.summary()
        if self._weighted_tokens:
            self._fill_weights()
            summary["digest"] += _file_checksum(self._folder / WEIGHTS)
        for name in (*ARRAYS, WEIGHTS):
            self._append(name, b"", sync)
        self._append(GROUPS, _groups_as_bytes(groups), sync)
        manifest: dict[str, Any] = {"report": asdict(report), "tally": summary}
        manifest["checksum"] = _checksum(self._folder, manifest)
        self._append(MANIFEST, json.dumps(manifest).encode(), sync)

    def _append(self, name: str, content: bytes, sync: bool = False) -> None:
        try:
            with (self._folder / name).open("ab") as stream:
                stream.write(content)
                if sync:
                    stream.flush()
                    os.fsync(stream.fileno())
        except OSError as error:
            raise _unwritable(self._folder.parent.parent, error) from None


def _groups_as_bytes(groups: GroupTable | None) -> bytes:
    if groups is None:
        return b""
    arrays: dict[str, Any] = {name: x for name, x in groups._asdict().items() if x is not None}
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def _read_groups(content: bytes) -> GroupTable | None:
    if not content:
        return None
    arrays = dict(np.load(io.BytesIO(content)))
    names = tuple(arrays.pop("number_names").tolist())
    return GroupTable(number_names=names, **arrays)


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
        for name in (*FILES, MANIFEST):
            (folder / name).replace(target / name)
    except OSError as error:
        log.warning("The cache %s cannot be repaired: %s. Move it away.", target, error.strerror)
    return stored


def _checksum(folder: Path, manifest: dict[str, Any]) -> str:
    """Returns a checksum of the arrays, and of what the manifest says about them."""
    arrays = [_file_checksum(folder / name) for name in FILES]
    content = json.dumps([arrays, manifest["report"], manifest["tally"]])
    return xxhash.xxh3_128_hexdigest(content.encode())


def _file_checksum(path: Path) -> str:
    state = xxhash.xxh3_128()
    with path.open("rb") as stream:
        while chunk := stream.read(READ_BYTES):
            state.update(chunk)
    return state.hexdigest()


def _unwritable(place: Path | None, error: OSError) -> UserError:
    return UserError(
        f"Tokens cannot be written to {place or tempfile.gettempdir()}: {error.strerror}. "
        "Set dataset_prepared_path to a folder with room."
    )

"""An entry's tokens on disk: written once, atomically, and then memory-mapped."""

import array
import contextlib
import io
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from easydel_core.errors import UserError
from easydel_like.config import RunConfig
from easydel_like.console import log
from easydel_like.data.counts import Counts
from easydel_like.data.example import WEIGHT, Example, ExampleGroup, GroupLayout, PromptRow
from easydel_like.data.examples import GroupTable, Part, TokenSummarizer, starts_of
from easydel_like.data.images.imager import Imager
from easydel_like.data.images.stored import StoredImages, as_json
from easydel_like.data.prompt_store import StoredRows, as_line
from easydel_like.io.buckets import DataFile

# The files of a folder, and their dtypes. `targets` counts each group's supervised tokens.
ARRAYS = {
    "tokens": "<i4",
    "mask": "?",
    "lengths": "<i4",
    "targets": "<i4",
    "origins": "<u8",
    "image_tokens": "<i4",
}
GROUPS = "groups"  # the arrays of a `GroupTable`, as an .npz file, or else empty
WEIGHTS = "weights"  # a float32 for each token, or else empty
ROWS = "rows"  # the row behind each prompt, or else empty
IMAGES = "images"  # a line for each group
FILES = (*ARRAYS, GROUPS, WEIGHTS, ROWS, IMAGES)
MANIFEST = "manifest.json"
CODE = [Path(__file__).parent, Path(__file__).parent.with_name("methods")]
READ_BYTES = 1 << 22


@dataclass
class Report:
    """What tokenising an entry found. It is cached too, so a later run gives the same warnings."""

    counts: Counts
    notes: dict[str, str]
    terminator_ids: list[int]
    unused_keys: list[str]
    # Of prompts for the model to answer.
    column_names: list[str] = field(default_factory=list)
    has_chats: bool = False


class Stored(NamedTuple):
    """An entry's mapped examples, and its report."""

    parts: list[Part]
    report: Report

    def with_checked_images(self) -> "Stored":
        for part in self.parts:
            if part.images:
                part.images.check_files()
        return self


Write = Callable[[Sequence[ExampleGroup]], None]


def cache_folder(config: RunConfig) -> Path | None:
    cache = config.dataset_prepared_path
    if cache and "://" in cache:
        raise UserError(
            f"dataset_prepared_path is {cache}, but the cache is memory-mapped. "
            "Give a local folder."
        )
    return Path(cache).expanduser() if cache else None


def cache_key(settings: object, files: Iterable[DataFile]) -> str:
    """Returns a digest of the settings, the files' content, and the code that tokenises them."""
    versions = [metadata.version(package) for package in ("transformers", "tokenizers")]
    state = xxhash.xxh3_128(json.dumps([settings, versions], sort_keys=True, default=repr).encode())
    for path in [*files, *sorted(file for folder in CODE for file in folder.rglob("*.py"))]:
        try:
            version = _file_checksum(path) if isinstance(path, Path) else path.version()
            state.update(f"{version}{''.join(path.suffixes)}".encode())
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    return state.hexdigest()


def load(folder: Path, rows_in_memory: Mapping[int, PromptRow] | None = None) -> Stored | None:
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
        imager = manifest["tally"].get("imager")
        part = Part(
            tokens=arrays["tokens"],
            mask=arrays["mask"],
            starts=starts_of(np.asarray(arrays["lengths"])),
            lengths=arrays["lengths"],
            supervised_counts=arrays["targets"],
            origins=arrays["origins"],
            summary=manifest["tally"],
            table=_read_groups((folder / GROUPS).read_bytes()),
            weights=np.memmap(folder / WEIGHTS, "<f4", "r") if has_weights else None,
            rows=StoredRows(folder / ROWS, rows_in_memory or {}) if report.column_names else (),
            images=StoredImages(folder / IMAGES, imager) if imager else None,
            image_tokens=arrays["image_tokens"],
        )
        return Stored([part], report)
    except (OSError, ValueError, KeyError, TypeError):
        return None


def load_if_current(folder: Path) -> Stored | None:
    """Is `load`, but also gives None if one of the images' files has gone or changed."""
    with contextlib.suppress(UserError):
        stored = load(folder)
        return stored.with_checked_images() if stored else None
    return None


def build(
    produce: Callable[[Write], Report], vocab_size: int, cache: Path | None, key: str | None
) -> Stored:
    """Stores what `produce` writes, as `cache/key`, and maps it.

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
        writer.finish(produce(writer.write), sync=key is not None)
        if cache and key and not writer.rows_in_memory:
            stored = _published(folder, cache / key)
        else:
            stored = load(folder, writer.rows_in_memory)
    if stored is None:
        place = cache or tempfile.gettempdir()
        raise UserError(f"The tokens in {place} cannot be read back. Run again.")
    return stored


class _Writer:
    """Appends groups to a folder's files, and ends with the manifest."""

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.rows_in_memory: dict[int, PromptRow] = {}
        self._folder = folder
        self._summarizer = TokenSummarizer(vocab_size)
        self._groups = 0
        self._tokens = 0
        self._weighted_tokens = 0
        self._layout = GroupLayout()
        self._example_lengths = array.array("i")
        self._prefix_lengths = array.array("i")
        self._extras = array.array("f")
        self._column_names: dict[str, None] = {}
        self._has_chats = False
        self._imager: Imager | None = None
        self._image_hash = xxhash.xxh3_128()

    def write(self, groups: Sequence[ExampleGroup]) -> None:
        if not groups:
            return
        examples: list[Example] = []
        for group in groups:
            examples += group.examples
            if len(group.overflow):
                examples.append(Example(group.overflow, np.zeros(len(group.overflow), bool)))
        tokens = np.concatenate([example.input_ids for example in examples])
        mask = np.concatenate([example.supervised for example in examples])
        lengths = np.array([group.length + len(group.overflow) for group in groups])
        self._summarizer.add(tokens, mask, lengths)
        arrays = {
            "tokens": tokens,
            "mask": mask,
            "lengths": lengths,
            "targets": np.add.reduceat(mask, starts_of(lengths), dtype=np.int64),
            "origins": np.array([group.origin for group in groups], np.uint64),
            "image_tokens": np.array(self._write_images(groups)),
        }
        for name, dtype in ARRAYS.items():
            self._append(name, arrays[name].astype(dtype).tobytes())
        if any(WEIGHT in example.per_token for example in examples):
            self._fill_weights()
            weights = np.concatenate([example.weights for example in examples])
            self._append(WEIGHTS, weights.astype("<f4").tobytes())
            self._weighted_tokens += len(tokens)
        self._add_to_table(groups)
        self._write_rows([group.row for group in groups if group.row])
        self._groups += len(groups)
        self._tokens += len(tokens)

    def _add_to_table(self, groups: Sequence[ExampleGroup]) -> None:
        self._layout = layout = groups[0].layout
        for group in groups if layout != GroupLayout() else ():
            self._example_lengths.extend(len(example.input_ids) for example in group.examples)
            self._prefix_lengths.append(group.prefix_length)
            self._extras.extend(group.extras[name] for name in layout.extra_names)

    def _table(self) -> GroupTable | None:
        size, names, has_prompt = self._layout
        if self._layout == GroupLayout():
            return None
        return GroupTable(
            example_lengths=np.array(self._example_lengths, np.int32).reshape(self._groups, size),
            extras=np.array(self._extras, np.float32).reshape(self._groups, len(names)),
            extra_names=names,
            prefix_lengths=np.array(self._prefix_lengths, np.int32) if has_prompt else None,
        )

    def _write_rows(self, rows: Sequence[PromptRow]) -> None:
        lines = []
        for index, row in enumerate(rows, start=self._groups):
            self._column_names |= dict.fromkeys(row.columns)
            self._has_chats |= row.is_chat
            lines.append(as_line(row) or b"\n")
            if lines[-1] == b"\n":
                self.rows_in_memory[index] = row
        self._append(ROWS, b"".join(lines))

    def _write_images(self, groups: Sequence[ExampleGroup]) -> list[int]:
        """Returns the placeholders in each group."""
        lines = []
        counts = []
        for group in groups:
            each = [example.images for example in group.examples]
            counts.append(sum(picture.tokens for own in each for picture in own))
            lines.append(json.dumps(list(map(as_json, each))) if counts[-1] else "")
            for picture in itertools.chain(*each):
                self._imager = picture.imager
                self._image_hash.update(picture.digest.encode())
        self._append(IMAGES, "".join(f"{line}\n" for line in lines).encode())
        return counts

    def _fill_weights(self) -> None:
        """Writes a weight of 1 for each token so far that has none."""
        while missing := min(self._tokens - self._weighted_tokens, READ_BYTES):
            self._append(WEIGHTS, np.ones(missing, "<f4").tobytes())
            self._weighted_tokens += missing

    def finish(self, report: Report, sync: bool) -> None:
        summary = self._summarizer.summary()
        if self._weighted_tokens:
            self._fill_weights()
            summary["digest"] += _file_checksum(self._folder / WEIGHTS)
        if self._imager:
            summary["digest"] += self._image_hash.hexdigest()
            summary["imager"] = asdict(self._imager)
        if self._column_names:
            report.column_names = list(self._column_names)
            report.has_chats = self._has_chats
            summary["digest"] = self._digest_with_columns(summary["digest"])
            summary["trained_ids"] = report.terminator_ids  # the completions will end with them
        for name in (*ARRAYS, WEIGHTS, ROWS, IMAGES):
            self._append(name, b"", sync)
        self._append(GROUPS, _groups_as_bytes(self._table()), sync)
        manifest: dict[str, Any] = {"report": asdict(report), "tally": summary}
        manifest["checksum"] = _checksum(self._folder, manifest)
        self._append(MANIFEST, json.dumps(manifest).encode(), sync)

    def _digest_with_columns(self, digest: str) -> str:
        """The columns decide the rewards, so a resumed run must have the same."""
        state = xxhash.xxh3_128(digest.encode())
        rows = StoredRows(self._folder / ROWS, self.rows_in_memory)
        for index in range(len(rows)):
            columns = json.dumps(rows[index].columns, default=lambda x: type(x).__name__)
            state.update(columns.encode())
        return state.hexdigest()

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
    names = tuple(arrays.pop("extra_names").tolist())
    return GroupTable(extra_names=names, **arrays)


def _published(folder: Path, target: Path) -> Stored | None:
    """Moves new tokens to their place in the cache, and maps them."""
    try:
        folder.rename(target)
    except OSError:
        if stored := load_if_current(target):  # another host got there first, with the same tokens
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

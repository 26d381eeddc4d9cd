"""OLMo-style files of token ids, read in place."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.console import progress
from easydel_like.data import counts as reasons
from easydel_like.data.counts import Counts
from easydel_like.data.examples import Part, TokenSummarizer
from easydel_like.data.reading.files import matching

CHUNK_TOKENS = 1 << 22
SAMPLE_TOKENS = 1 << 16
FEWEST_TOKENS_TO_JUDGE = 32


class FlatFile(NamedTuple):
    path: Path
    dtype: np.dtype
    offset: int
    size: int

    def read(self, start: int, count: int) -> np.ndarray:
        """A copy, so that checking a file leaves none of it in this process's memory."""
        return np.fromfile(self.path, self.dtype, count, offset=self.offset + start * self.dtype.itemsize)

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.size,))


def read_token_files(
    paths: Sequence[Path], spec: DatasetSpec, config: RunConfig, vocab_size: int
) -> tuple[list[Part], Counts]:
    """An example is a run of `sequence_len` tokens within one file; the tail of each file is left out."""
    folder = Path(spec.path or "")
    masks = [path for name in spec.label_mask_paths for path in matching(name, folder if folder.is_dir() else Path())]
    paths = [path for path in paths if path.resolve() not in {mask.resolve() for mask in masks}]
    if masks and len(masks) != len(paths):
        raise UserError(f"There are {len(paths)} token files and {len(masks)} label_mask_paths. Give one for each.")
    parts, counts = [], Counts()
    for index, path in enumerate(paths):
        tokens = _open(path, spec.memmap_dtype, "uint16")
        _check_width(tokens, vocab_size)
        mask = _open(masks[index], None, "uint8") if masks else None
        if mask and mask.size != tokens.size:
            raise UserError(
                f"{mask.path} has {mask.size:,} flags, and {path} has {tokens.size:,} tokens as {tokens.dtype}. "
                "Check memmap_dtype, and the order of label_mask_paths."
            )
        if tokens.size < config.sequence_len:
            counts.read += 1
            counts.drop("shorter than sequence_len")
        else:
            parts.append(_scan(tokens, mask, config, vocab_size, counts))
    return parts, counts


def _open(path: Path, given: str | None, default: str) -> FlatFile:
    """OLMo's files are called .npy and have no header; those that have one say their own type."""
    try:
        with path.open("rb") as stream:
            start = stream.read(6)
        if start == b"\x93NUMPY":
            array = np.load(path, mmap_mode="r")
            if array.dtype.kind not in "iub" or not array.flags.c_contiguous or (given and array.dtype != given):
                raise UserError(
                    f"{path} says that it holds {array.dtype}, not {given or 'a flat run of whole numbers'}."
                )
            return FlatFile(path, array.dtype, array.offset, array.size)
    except UserError:
        raise
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None
    if path.suffix.lower() in (".gz", ".bz2", ".xz"):
        raise UserError(f"{path} is compressed, and token files are read in place. Unpack it.")
    dtype, size = np.dtype(given or default), path.stat().st_size
    if size % dtype.itemsize:
        raise UserError(f"{path} has {size:,} bytes, which is no whole number of {dtype} ids. Set memmap_dtype.")
    return FlatFile(path, dtype, 0, size // dtype.itemsize)


def _check_width(tokens: FlatFile, vocab_size: int) -> None:
    """Too wide a type gives ids out of range. Too narrow a one gives valid ids, but every other one is tiny."""
    sample = tokens.read(0, min(SAMPLE_TOKENS, tokens.size))
    if tokens.offset or len(sample) < FEWEST_TOKENS_TO_JUDGE:
        return
    highest = (vocab_size - 1) >> (8 * tokens.dtype.itemsize)
    low, high = sample[::2], sample[1::2]
    if (high <= highest).all() and (low.any() if highest == 0 else (low > highest).any() or highest >= 255):
        raise UserError(
            f"Read as {tokens.dtype}, every other id in {tokens.path} is at most {high.max()}, so its ids are wider. "
            f"Set memmap_dtype: uint{16 * tokens.dtype.itemsize}."
        )


def _chunks(tokens: FlatFile, mask: FlatFile | None, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    total, step = tokens.size // length * length, max(CHUNK_TOKENS // length, 1) * length
    with progress(f"Checking {tokens.path.name}", total, " tokens") as bar:
        for start in range(0, total, step):
            count = min(step, total - start)
            flags = mask.read(start, count) if mask else np.ones(count, bool)
            if mask and (flags.max() > 1 or flags.min() < 0):
                raise UserError(f"{mask.path} holds values other than 0 and 1. A label mask has one byte a token.")
            yield tokens.read(start, count).reshape(-1, length), flags.astype(bool).reshape(-1, length)
            bar.update(count)


def _scan(tokens: FlatFile, mask: FlatFile | None, config: RunConfig, vocab_size: int, counts: Counts) -> Part:
    """One pass, so that a bad id stops the run at its start and not hours into it."""
    length, tally, found = config.sequence_len, TokenSummarizer(vocab_size), []
    for ids, supervised in _chunks(tokens, mask, length):
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise UserError(
                f"Read as {tokens.dtype}, {tokens.path} holds the id {ids.min() if ids.min() < 0 else ids.max()}, "
                f"outside the model's vocabulary of {vocab_size}. Check memmap_dtype, and the tokenizer that made it."
            )
        if config.ignore_token_zero:
            supervised &= ids != 0
        supervised[:, 0] = False
        found.append(supervised.sum(axis=1, dtype=np.int32))
        tally.add(ids.ravel(), supervised.ravel(), np.full(len(ids), length))
    targets = np.concatenate(found)
    kept = np.flatnonzero(targets)
    counts.read += len(targets)
    counts.kept += len(kept)
    counts.drop(reasons.UNSUPERVISED, len(targets) - len(kept))
    return Part(
        tokens.mapped(), mask.mapped() if mask else None, kept * length, np.full(len(kept), length, np.int32),
        targets[kept], tally.summary(), config.ignore_token_zero,
    )  # fmt: skip

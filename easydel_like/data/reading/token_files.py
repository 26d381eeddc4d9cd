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
from easydel_like.data.example import origin_of
from easydel_like.data.examples import Part, TokenSummarizer
from easydel_like.data.reading.files import matching

CHUNK_TOKENS = 1 << 22
SAMPLE_TOKENS = 1 << 16
FEWEST_TOKENS_TO_JUDGE = 32


class FlatFile(NamedTuple):
    """A file that holds one array of `size` items, from the byte `offset` on."""

    path: Path
    dtype: np.dtype
    offset: int
    size: int

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns a copy of some items, so that checking a file leaves none of it in memory."""
        offset = self.offset + start * self.dtype.itemsize
        return np.fromfile(self.path, self.dtype, count, offset=offset)

    def mapped(self) -> np.ndarray:
        return np.memmap(self.path, self.dtype, "r", self.offset, (self.size,))


def read_token_files(
    paths: Sequence[Path], spec: DatasetSpec, config: RunConfig, vocab_size: int
) -> tuple[list[Part], Counts]:
    """Checks and maps token files, and counts their examples.

    An example is a run of `sequence_len` tokens within one file. Each file's tail is left out.
    """
    folder = Path(spec.path or "")
    root = folder if folder.is_dir() else Path()
    masks = [path for pattern in spec.label_mask_paths for path in matching(pattern, root)]
    resolved_masks = {mask.resolve() for mask in masks}
    paths = [path for path in paths if path.resolve() not in resolved_masks]
    if masks and len(masks) != len(paths):
        raise UserError(
            f"There are {len(paths)} token files and {len(masks)} label_mask_paths. "
            "Give one for each."
        )
    parts = []
    counts = Counts()
    for index, path in enumerate(paths):
        tokens = _open(path, spec.memmap_dtype, default_dtype="uint16")
        _check_width(tokens, vocab_size)
        mask = _open(masks[index], None, default_dtype="uint8") if masks else None
        if mask and mask.size != tokens.size:
            raise UserError(
                f"{mask.path} has {mask.size:,} flags, and {path} has {tokens.size:,} tokens as "
                f"{tokens.dtype}. Check memmap_dtype, and the order of label_mask_paths."
            )
        if tokens.size < config.sequence_len:
            counts.read += 1
            counts.drop("shorter than sequence_len")
        else:
            parts.append(_scan(tokens, mask, config, vocab_size, counts))
    return parts, counts


def _open(path: Path, given_dtype: str | None, default_dtype: str) -> FlatFile:
    """Finds a file's dtype and size. OLMo's are called .npy, and yet have no NumPy header."""
    try:
        with path.open("rb") as stream:
            has_header = stream.read(6) == b"\x93NUMPY"
        array = np.load(path, mmap_mode="r") if has_header else None
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None
    if array is not None:
        is_flat_integers = array.dtype.kind in "iub" and array.flags.c_contiguous
        if not is_flat_integers or (given_dtype and array.dtype != given_dtype):
            expected = given_dtype or "a flat run of whole numbers"
            raise UserError(f"{path} says that it holds {array.dtype}, not {expected}.")
        return FlatFile(path, array.dtype, array.offset, array.size)
    if path.suffix.lower() in (".gz", ".bz2", ".xz"):
        raise UserError(f"{path} is compressed, and token files are read in place. Unpack it.")
    dtype = np.dtype(given_dtype or default_dtype)
    size = path.stat().st_size
    if size % dtype.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype} ids. Set memmap_dtype."
        )
    return FlatFile(path, dtype, 0, size // dtype.itemsize)


def _check_width(tokens: FlatFile, vocab_size: int) -> None:
    """Raises if a file's ids are wider than its dtype.

    Read so, they are valid ids, but every other one is a high half, and so is tiny. Too wide a
    dtype gives ids out of range, which `_scan` finds.
    """
    sample = tokens.read(0, min(SAMPLE_TOKENS, tokens.size))
    if tokens.offset or len(sample) < FEWEST_TOKENS_TO_JUDGE:
        return
    largest_high_half = (vocab_size - 1) >> (8 * tokens.dtype.itemsize)
    low = sample[::2]
    high = sample[1::2]
    # Small ids throughout prove nothing, unless a high half can take any value.
    is_telling = (low > largest_high_half).any() or largest_high_half >= 255
    if is_telling and (high <= largest_high_half).all():
        raise UserError(
            f"Read as {tokens.dtype}, every other id in {tokens.path} is at most {high.max()}, so "
            f"its ids are wider. Set memmap_dtype: uint{16 * tokens.dtype.itemsize}."
        )


def _chunks(
    tokens: FlatFile, mask: FlatFile | None, length: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields ids and whether each is supervised, both of shape [examples, length]."""
    total = tokens.size // length * length
    step = max(CHUNK_TOKENS // length, 1) * length
    with progress(f"Checking {tokens.path.name}", total, " tokens") as bar:
        for start in range(0, total, step):
            count = min(step, total - start)
            flags = mask.read(start, count) if mask else np.ones(count, bool)
            if mask and (flags.max() > 1 or flags.min() < 0):
                raise UserError(
                    f"{mask.path} holds values other than 0 and 1. "
                    "A label mask has one byte a token."
                )
            ids = tokens.read(start, count)
            yield ids.reshape(-1, length), flags.astype(bool).reshape(-1, length)
            bar.update(count)


def _scan(
    tokens: FlatFile, mask: FlatFile | None, config: RunConfig, vocab_size: int, counts: Counts
) -> Part:
    """Reads a file through once, so that a bad id stops the run at its start, not hours into it."""
    length = config.sequence_len
    summarizer = TokenSummarizer(vocab_size)
    chunk_counts = []
    origins = []
    for ids, supervised in _chunks(tokens, mask, length):
        if ids.min() < 0 or ids.max() >= vocab_size:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise UserError(
                f"Read as {tokens.dtype}, {tokens.path} holds the id {wrong}, outside the model's "
                f"vocabulary of {vocab_size}. Check memmap_dtype, and the tokenizer that made it."
            )
        if config.ignore_token_zero:
            supervised &= ids != 0
        supervised[:, 0] = False
        chunk_counts.append(supervised.sum(axis=1, dtype=np.int32))
        origins += [origin_of([example]) for example in ids]
        summarizer.add(ids.ravel(), supervised.ravel(), np.full(len(ids), length))
    supervised_counts = np.concatenate(chunk_counts)
    kept = np.flatnonzero(supervised_counts)
    counts.read += len(supervised_counts)
    counts.kept += len(kept)
    counts.drop(reasons.UNSUPERVISED, len(supervised_counts) - len(kept))
    return Part(
        tokens=tokens.mapped(),
        mask=mask.mapped() if mask else None,
        starts=kept * length,
        lengths=np.full(len(kept), length, np.int32),
        supervised_counts=supervised_counts[kept],
        origins=np.array(origins, np.uint64)[kept],
        summary=summarizer.summary(),
        is_one_text=True,
        ignore_token_zero=config.ignore_token_zero,
    )

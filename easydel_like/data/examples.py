"""Tokenised examples, held in flat arrays that are usually memory-mapped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash


class Example(NamedTuple):
    input_ids: np.ndarray
    supervised: np.ndarray  # of each token as a target, so never of the first


class Tally:
    """What a pass over some tokens learns: a digest of them, and which ids occur."""

    def __init__(self, vocab_size: int) -> None:
        self._hashes = [xxhash.xxh3_128() for _ in range(3)]
        self.used, self.trained = np.zeros(vocab_size, bool), np.zeros(vocab_size, bool)

    def add(self, tokens: np.ndarray, supervised: np.ndarray, lengths: np.ndarray) -> None:
        # A hash for each array, so that the digest does not depend on where the chunks were cut.
        for state, array, dtype in zip(self._hashes, (tokens, supervised, lengths), ("<i4", "?", "<i4"), strict=True):
            state.update(np.ascontiguousarray(array, dtype).data)
        self.used[tokens] = True
        self.trained[tokens[supervised]] = True

    def result(self) -> dict[str, Any]:
        return {
            "digest": xxhash.xxh3_128_hexdigest(b"".join(state.digest() for state in self._hashes)),
            "used_ids": np.flatnonzero(self.used).tolist(),
            "trained_ids": np.flatnonzero(self.trained).tolist(),
        }


@dataclass(frozen=True, eq=False)
class Part:
    """The examples of one source."""

    tokens: np.ndarray
    mask: np.ndarray | None  # None: every token is supervised
    starts: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray  # supervised tokens in each example
    digest: str
    used_ids: list[int]
    trained_ids: list[int]
    ignore_token_zero: bool = False  # for files read in place, whose masks cannot be rewritten

    def example(self, index: int) -> Example:
        start = int(self.starts[index])
        span = slice(start, start + int(self.lengths[index]))
        input_ids = np.array(self.tokens[span], np.int32)
        supervised = np.ones(len(input_ids), bool) if self.mask is None else np.array(self.mask[span], bool)
        if self.ignore_token_zero:
            supervised &= input_ids != 0
        supervised[:1] = False
        return Example(input_ids, supervised)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths, dtype=np.int64) - lengths


class Examples:
    """Several parts end to end, or a selection from them."""

    def __init__(self, parts: Sequence[Part], selection: np.ndarray | None = None) -> None:
        self._parts, self._selection = parts, selection
        self._firsts = starts_of(np.array([len(part.lengths) for part in parts], np.int64))
        self.lengths = self._gather([part.lengths for part in parts])

    @classmethod
    def from_lists(cls, examples: Iterable[tuple[Any, Any]]) -> "Examples":
        """From pairs of token ids and, for each token, whether it is supervised."""
        pairs = [(np.array(ids, np.int32), np.array(supervised, bool)) for ids, supervised in examples]
        if not pairs:
            return cls([])
        for ids, supervised in pairs:
            if ids.shape != supervised.shape or not len(ids):
                raise ValueError(f"An example has {len(ids)} ids and {len(supervised)} flags.")
            supervised[0] = False
        tokens, mask = (np.concatenate(column) for column in zip(*pairs, strict=True))
        lengths, targets = np.array([(len(ids), supervised.sum()) for ids, supervised in pairs], np.int32).T
        tally = Tally(int(tokens.max()) + 1)
        tally.add(tokens, mask, lengths)
        return cls([Part(tokens, mask, starts_of(lengths), lengths, targets, **tally.result())])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        if self._selection is not None:
            index = int(self._selection[index])
        part = int(np.searchsorted(self._firsts, index, side="right")) - 1
        return self._parts[part].example(index - int(self._firsts[part]))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def select(self, indices: np.ndarray) -> "Examples":
        return Examples(self._parts, indices if self._selection is None else self._selection[indices])

    def used(self, candidates: Iterable[int]) -> set[int]:
        """Those of the ids that occur in the sources, in examples left out of a selection too."""
        return set(candidates) & set().union(*(part.used_ids for part in self._parts))

    def trained(self, candidates: Iterable[int]) -> set[int]:
        """As `used`, counting supervised tokens only."""
        return set(candidates) & set().union(*(part.trained_ids for part in self._parts))

    @cached_property
    def supervised_tokens(self) -> int:
        return int(self._gather([part.targets for part in self._parts]).sum(dtype=np.int64))

    @cached_property
    def fingerprint(self) -> str:
        state = xxhash.xxh3_128("".join(part.digest for part in self._parts).encode())
        if self._selection is not None:
            state.update(self._selection.astype("<i8").data)
        return state.hexdigest()

    def _gather(self, arrays: list[np.ndarray]) -> np.ndarray:
        joined = np.concatenate([np.zeros(0, np.int32), *arrays])
        return joined if self._selection is None else joined[self._selection]

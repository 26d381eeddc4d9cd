"""A data set's groups of examples, held in flat arrays that are usually memory-mapped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from easydel_like.data.example import (
    WEIGHT,
    Example,
    ExampleGroup,
    GroupLayout,
    PromptRow,
    origin_of,
)
from easydel_like.data.images.stored import StoredImages


class TokenSummary(TypedDict):
    """A digest of some tokens, and the ids among them. It is stored as JSON."""

    digest: str
    used_ids: list[int]
    trained_ids: list[int]
    imager: NotRequired[dict[str, Any]]  # if there are images


class TokenSummarizer:
    """Builds a `TokenSummary` in one pass, a chunk of examples at a time."""

    def __init__(self, vocab_size: int) -> None:
        # A hash for each array, so that the digest does not depend on where the chunks were cut.
        self._token_hash = xxhash.xxh3_128()
        self._mask_hash = xxhash.xxh3_128()
        self._length_hash = xxhash.xxh3_128()
        self._is_used = np.zeros(vocab_size, bool)
        self._is_trained = np.zeros(vocab_size, bool)

    def add(self, tokens: np.ndarray, supervised: np.ndarray, lengths: np.ndarray) -> None:
        """Takes in examples that lie end to end, and their lengths."""
        self._token_hash.update(np.ascontiguousarray(tokens, "<i4").data)
        self._mask_hash.update(np.ascontiguousarray(supervised, "?").data)
        self._length_hash.update(np.ascontiguousarray(lengths, "<i4").data)
        self._is_used[tokens] = True
        self._is_trained[tokens[supervised]] = True

    def summary(self) -> TokenSummary:
        hashes = (self._token_hash, self._mask_hash, self._length_hash)
        return TokenSummary(
            digest=xxhash.xxh3_128_hexdigest(b"".join(state.digest() for state in hashes)),
            used_ids=np.flatnonzero(self._is_used).tolist(),
            trained_ids=np.flatnonzero(self._is_trained).tolist(),
        )


class GroupTable(NamedTuple):
    """How each group of a part divides into examples, and its extras."""

    example_lengths: np.ndarray  # [groups, group_size] int32
    extras: np.ndarray  # [groups, len(extra_names)] float32
    extra_names: tuple[str, ...]
    prefix_lengths: np.ndarray | None = None  # [groups] int32, if they have prompts

    @property
    def layout(self) -> GroupLayout:
        size = self.example_lengths.shape[1]
        return GroupLayout(size, self.extra_names, self.prefix_lengths is not None)

    def digest(self) -> str:
        state = xxhash.xxh3_128(repr(self.extra_names).encode())
        state.update(self.example_lengths.astype("<i4").tobytes())
        state.update(self.extras.astype("<f4").tobytes())
        if self.prefix_lengths is not None:
            state.update(self.prefix_lengths.astype("<i4").tobytes())
        return state.hexdigest()


@dataclass(frozen=True, eq=False)
class Part:
    """The groups of one entry, or of one token file. Each one's tokens lie end to end."""

    tokens: np.ndarray  # [tokens]
    mask: np.ndarray | None  # [tokens]; None if every token is supervised
    starts: np.ndarray  # [groups]
    lengths: np.ndarray  # [groups], with any overflow
    supervised_counts: np.ndarray  # [groups]
    origins: np.ndarray  # [groups] uint64
    summary: TokenSummary
    is_one_text: bool = False  # whether each example goes on where the one before it ended
    ignore_token_zero: bool = False  # for files read in place, whose masks cannot be rewritten
    table: GroupTable | None = None  # None if each group is one example without extras
    weights: np.ndarray | None = None  # [tokens], on the loss; None if all are 1
    rows: Sequence[PromptRow] = ()  # if each group is a prompt with no answer
    images: StoredImages | None = None
    image_tokens: np.ndarray | None = None  # [groups]: the placeholders in all of its examples

    @property
    def used_lengths(self) -> np.ndarray:
        """The tokens in each group's examples."""
        if self.table is None:
            return self.lengths
        return self.table.example_lengths.sum(1, dtype=np.int32)

    def group(self, index: int) -> ExampleGroup:
        group = self._without_images(index)
        if self.images is None or not (each := self.images[index]):
            return group
        pairs = zip(group.examples, each, strict=True)
        return group._replace(examples=[example._replace(images=own) for example, own in pairs])

    def _without_images(self, index: int) -> ExampleGroup:
        whole = self._tokens_of(index)
        origin = int(self.origins[index])
        if self.rows:
            prompt = whole._replace(prompt_length=len(whole.input_ids))
            return ExampleGroup([prompt], origin=origin, row=self.rows[index])
        table = self.table
        if table is None:
            return ExampleGroup([whole], origin=origin)
        ends = np.cumsum(table.example_lengths[index]).tolist()
        prefix = None if table.prefix_lengths is None else int(table.prefix_lengths[index])
        examples = [
            whole.cut(start, end)._replace(prompt_length=prefix)
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        extras = dict(zip(table.extra_names, table.extras[index].tolist(), strict=True))
        return ExampleGroup(examples, extras, origin, overflow=whole.input_ids[ends[-1] :])

    def _tokens_of(self, index: int) -> Example:
        start = int(self.starts[index])
        span = slice(start, start + int(self.lengths[index]))
        input_ids = np.array(self.tokens[span], np.int32)
        supervised = np.ones(len(input_ids), bool)
        if self.mask is not None:
            supervised[:] = self.mask[span]
        if self.ignore_token_zero:
            supervised &= input_ids != 0
        supervised[:1] = False
        per_token = {} if self.weights is None else {WEIGHT: np.array(self.weights[span])}
        return Example(input_ids, supervised, per_token=per_token)


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Returns where each item starts when items of these lengths lie end to end."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


class Examples:
    """The groups of several parts, or a selection from them.

    `len` counts groups, and `group` gives one. Indexing gives a group's first example, which in
    supervised fine-tuning is its only one.

    Attributes:
      lengths: The tokens in each group.
      layout: What the groups have in common.
      prefix_lengths: If the groups have prompts, the tokens that all of a group's examples share.
      has_weights: Whether the loss of some tokens has a weight other than 1.
      has_images: Whether some example of the parts has an image.
    """

    def __init__(self, parts: Sequence[Part], selection: np.ndarray | None = None) -> None:
        self._parts = parts
        self._selection = selection
        self._part_starts = starts_of(np.array([len(part.lengths) for part in parts], np.int64))
        self.lengths = self._selected([part.used_lengths for part in parts])
        tables = [part.table for part in parts if part.table]
        self.layout = tables[0].layout if tables else GroupLayout()
        self.has_weights = any(part.weights is not None for part in parts)
        self.has_images = any(part.images is not None for part in parts)
        known = [table.prefix_lengths for table in tables if table.prefix_lengths is not None]
        self.prefix_lengths = self._selected(known) if known else None

    @classmethod
    def from_lists(cls, pairs: Iterable[tuple[ArrayLike, ArrayLike]]) -> "Examples":
        """Builds examples from pairs of token ids and, for each token, whether it is supervised."""
        examples = [Example(np.array(ids, np.int32), np.array(mask, bool)) for ids, mask in pairs]
        if not examples:
            return cls([])
        for ids, supervised, *_ in examples:
            if ids.shape != supervised.shape or not len(ids):
                raise ValueError(f"An example has {len(ids)} ids and {len(supervised)} flags.")
            supervised[0] = False
        tokens = np.concatenate([example.input_ids for example in examples])
        mask = np.concatenate([example.supervised for example in examples])
        lengths = np.array([len(example.input_ids) for example in examples], np.int32)
        counts = np.array([example.supervised.sum() for example in examples], np.int32)
        summarizer = TokenSummarizer(int(tokens.max()) + 1)
        summarizer.add(tokens, mask, lengths)
        origins = np.array([origin_of([example.input_ids]) for example in examples], np.uint64)
        starts = starts_of(lengths)
        return cls([Part(tokens, mask, starts, lengths, counts, origins, summarizer.summary())])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        return self.group(index).examples[0]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def group(self, index: int) -> ExampleGroup:
        part, index_in_part = self._locate(index)
        return part.group(index_in_part)

    @property
    def overflow_lengths(self) -> np.ndarray:
        """The tokens in each group's `overflow`."""
        return self._selected([part.lengths for part in self._parts]) - self.lengths

    @property
    def image_tokens(self) -> np.ndarray:
        """The placeholders of images in each group."""
        each = [(part.image_tokens, part.lengths) for part in self._parts]
        return self._selected([np.zeros_like(like) if own is None else own for own, like in each])

    def select(self, indices: np.ndarray) -> "Examples":
        """Returns the examples at these indices, without copying their tokens."""
        if self._selection is not None:
            indices = self._selection[indices]
        return Examples(self._parts, indices)

    @property
    def part_numbers(self) -> np.ndarray:
        """The number of each example's part."""
        return self._selected([np.full(len(x.lengths), n) for n, x in enumerate(self._parts)])

    @property
    def origins(self) -> np.ndarray:
        """A hash of each example's source row."""
        return self._selected([part.origins.view(np.int64) for part in self._parts])

    @property
    def is_of_one_text(self) -> np.ndarray:
        """Whether each example is a stretch of a token file, whose documents have no bounds."""
        return np.array([part.is_one_text for part in self._parts], bool)[self.part_numbers]

    def used(self, candidates: Iterable[int]) -> set[int]:
        """Returns those of the ids that occur in the parts, outside the selection too."""
        used_ids = (part.summary["used_ids"] for part in self._parts)
        return set(candidates) & set().union(*used_ids)

    def trained(self, candidates: Iterable[int]) -> set[int]:
        """Returns those of the ids that are supervised in the parts, outside the selection too."""
        trained_ids = (part.summary["trained_ids"] for part in self._parts)
        return set(candidates) & set().union(*trained_ids)

    @cached_property
    def supervised_tokens(self) -> int:
        counts = self._selected([part.supervised_counts for part in self._parts])
        return int(counts.sum(dtype=np.int64))

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the tokens, masks and selection, and of the groups if there are any."""
        state = xxhash.xxh3_128()
        for part in self._parts:
            state.update(part.summary["digest"].encode())
            if part.table:
                state.update(part.table.digest().encode())
        if self._selection is not None:
            state.update(self._selection.astype("<i8").data)
        return state.hexdigest()

    def _locate(self, index: int) -> tuple[Part, int]:
        """Returns the part that holds an example, and the example's index there."""
        index = range(len(self))[index]  # counts from the end, or raises IndexError, as a list does
        if self._selection is not None:
            index = int(self._selection[index])
        number = int(np.searchsorted(self._part_starts, index, side="right")) - 1
        return self._parts[number], index - int(self._part_starts[number])

    def _selected(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Joins the parts' per-example arrays, and keeps the selected examples."""
        joined = np.concatenate([np.zeros(0, np.int32), *arrays])
        return joined if self._selection is None else joined[self._selection]

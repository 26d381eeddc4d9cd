"""Tokenised examples, held in flat arrays that are usually memory-mapped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np
import xxhash
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from easydel_like.data.prompt_rows import PromptRow


class Example(NamedTuple):
    """A sequence of tokens, and which of them the model learns to predict."""

    input_ids: np.ndarray  # [length] integers
    supervised: np.ndarray  # [length] bool, of each token as a target, so never of the first

    @classmethod
    def joined(cls, examples: Sequence["Example"]) -> "Example":
        """Returns the examples end to end."""
        if len(examples) == 1:
            return examples[0]
        input_ids = np.concatenate([example.input_ids for example in examples])
        supervised = np.concatenate([example.supervised for example in examples])
        return cls(input_ids, supervised)

    def cut(self, start: int, end: int) -> "Example":
        """Returns a view of the tokens from `start` up to `end`."""
        return Example(self.input_ids[start:end], self.supervised[start:end])


class TokenSummary(TypedDict):
    """A digest of some tokens, and the ids among them. It is stored as JSON."""

    digest: str
    used_ids: list[int]
    trained_ids: list[int]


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
    """How each example of a part divides into sequences, and its numbers."""

    sequence_lengths: np.ndarray  # [examples, group_size] int32
    numbers: np.ndarray  # [examples, len(number_names)] float32
    number_names: tuple[str, ...]
    # [examples] int32, where each example is a prompt with answers: the tokens of that prompt.
    prompt_lengths: np.ndarray | None = None

    def digest(self) -> str:
        state = xxhash.xxh3_128(repr(self.number_names).encode())
        state.update(self.sequence_lengths.astype("<i4").tobytes())
        state.update(self.numbers.astype("<f4").tobytes())
        if self.prompt_lengths is not None:
            state.update(self.prompt_lengths.astype("<i4").tobytes())
        return state.hexdigest()


@dataclass(frozen=True, eq=False)
class Part:
    """The examples of one data set, or of one token file."""

    tokens: np.ndarray  # [tokens]
    mask: np.ndarray | None  # [tokens]; None if every token is supervised
    starts: np.ndarray  # [examples]
    lengths: np.ndarray  # [examples]
    supervised_counts: np.ndarray  # [examples]
    origins: np.ndarray  # [examples] uint64, a hash of each one's source row
    summary: TokenSummary
    is_one_text: bool = False  # whether each example goes on where the one before it ended
    ignore_token_zero: bool = False  # for files read in place, whose masks cannot be rewritten
    groups: GroupTable | None = None  # None if each example is one sequence without numbers
    weights: np.ndarray | None = None  # [tokens], on the loss; None if all are 1
    prompt_rows: Sequence["PromptRow"] = ()  # if each example is a prompt with no answer

    @property
    def used_lengths(self) -> np.ndarray:
        """The tokens in each example's sequences. A truncated answer's end may follow them."""
        if self.groups is None:
            return self.lengths
        return self.groups.sequence_lengths.sum(1, dtype=np.int32)

    def example(self, index: int) -> Example:
        start = int(self.starts[index])
        span = slice(start, start + int(self.lengths[index]))
        input_ids = np.array(self.tokens[span], np.int32)
        supervised = np.ones(len(input_ids), bool)
        if self.mask is not None:
            supervised[:] = self.mask[span]
        if self.ignore_token_zero:
            supervised &= input_ids != 0
        supervised[:1] = False
        return Example(input_ids, supervised)


def origin_of(contents: Iterable[str | ArrayLike]) -> int:
    """Returns a hash of a row's texts or token ids, which is the same for its copies."""
    state = xxhash.xxh3_64()
    for content in contents:
        if isinstance(content, str):
            state.update(content.encode(errors="surrogatepass") + b"\0")
        else:
            state.update(np.ascontiguousarray(content, "<i8").data)
    return state.intdigest()


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Returns where each item starts when items of these lengths lie end to end."""
    return np.cumsum(lengths, dtype=np.int64) - lengths


class Examples:
    """The examples of several parts, or a selection from them.

    With an objective's groups, an example is a whole group: `len` counts groups, and indexing gives
    a group's sequences end to end. `sequences` gives them apart.

    Attributes:
      lengths: The tokens in each example.
      group_size: The sequences in each example.
      number_names: The names of each example's numbers, sorted.
      prompt_lengths: Where each example is a prompt with answers, the tokens of that prompt.
      has_weights: Whether the loss of some tokens has a weight other than 1.
    """

    def __init__(self, parts: Sequence[Part], selection: np.ndarray | None = None) -> None:
        self._parts = parts
        self._selection = selection
        self._part_starts = starts_of(np.array([len(part.lengths) for part in parts], np.int64))
        self.lengths = self._selected([part.used_lengths for part in parts])
        groups = parts[0].groups if parts else None
        self.group_size: int = groups.sequence_lengths.shape[1] if groups else 1
        self.number_names: tuple[str, ...] = groups.number_names if groups else ()
        self.has_weights = any(part.weights is not None for part in parts)
        self.prompt_lengths: np.ndarray | None = None
        prompts = [part.groups.prompt_lengths if part.groups else None for part in parts]
        if known := [lengths for lengths in prompts if lengths is not None]:
            self.prompt_lengths = self._selected(known)

    @classmethod
    def from_lists(cls, pairs: Iterable[tuple[ArrayLike, ArrayLike]]) -> "Examples":
        """Builds examples from pairs of token ids and, for each token, whether it is supervised."""
        examples = [Example(np.array(ids, np.int32), np.array(mask, bool)) for ids, mask in pairs]
        if not examples:
            return cls([])
        for ids, supervised in examples:
            if ids.shape != supervised.shape or not len(ids):
                raise ValueError(f"An example has {len(ids)} ids and {len(supervised)} flags.")
            supervised[0] = False
        tokens, mask = Example.joined(examples)
        lengths = np.array([len(example.input_ids) for example in examples], np.int32)
        counts = np.array([example.supervised.sum() for example in examples], np.int32)
        summarizer = TokenSummarizer(int(tokens.max()) + 1)
        summarizer.add(tokens, mask, lengths)
        origins = np.array([origin_of([ids]) for ids, _ in examples], np.uint64)
        starts = starts_of(lengths)
        return cls([Part(tokens, mask, starts, lengths, counts, origins, summarizer.summary())])

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Example:
        part, index_in_part = self._locate(index)
        return part.example(index_in_part).cut(0, int(self.lengths[index]))

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def sequences(self, index: int) -> list[Example]:
        """Returns the `group_size` sequences of an example, in order."""
        part, index_in_part = self._locate(index)
        whole = part.example(index_in_part)
        if part.groups is None:
            return [whole]
        lengths = part.groups.sequence_lengths[index_in_part]
        starts = starts_of(lengths)
        return [whole.cut(start, end) for start, end in zip(starts, starts + lengths, strict=True)]

    def answer(self, index: int) -> np.ndarray:
        """Returns the ids after the prompt of a lone sequence, with those that were truncated."""
        assert self.prompt_lengths is not None
        part, index_in_part = self._locate(index)
        return part.example(index_in_part).input_ids[self.prompt_lengths[index] :]

    @cached_property
    def answer_lengths(self) -> np.ndarray:
        """The length of what `answer` returns, for each example."""
        assert self.prompt_lengths is not None
        return self._selected([part.lengths for part in self._parts]) - self.prompt_lengths

    def numbers(self, index: int) -> dict[str, float]:
        """Returns the numbers of an example, by name."""
        part, index_in_part = self._locate(index)
        if part.groups is None:
            return {}
        values = part.groups.numbers[index_in_part].tolist()
        return dict(zip(self.number_names, values, strict=True))

    def weights(self, index: int) -> np.ndarray:
        """Returns the weight of each of an example's tokens as a target."""
        part, index_in_part = self._locate(index)
        if part.weights is None:
            return np.ones(self.lengths[index], np.float32)
        start = int(part.starts[index_in_part])
        return np.array(part.weights[start : start + int(self.lengths[index])])

    def prompt_row(self, index: int) -> "PromptRow":
        """Returns the row of an example that is a prompt with no answer."""
        part, index_in_part = self._locate(index)
        return part.prompt_rows[index_in_part]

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
            if part.groups:
                state.update(part.groups.digest().encode())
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

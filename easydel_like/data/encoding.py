"""Drafts into token ids and masks."""

import bisect
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec
from easydel_like.data.draft import Draft, Piece, Span
from easydel_like.data.example import WEIGHT, Example
from easydel_like.data.matching import common_prefix_length
from easydel_like.data.reading.row import MAX_ROW_CHARACTERS, TOO_LARGE
from easydel_like.data.tokenizer import Framing, framing
from easydel_like.data.vocabulary import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Encoding

Marker = str | list[int]  # a response or instruction template, as text or as ids
SURROGATE = re.compile("[\ud800-\udfff]")


class _EncodedPiece(NamedTuple):
    piece: Piece
    ids: list[int]
    encoding: "Encoding | None"  # the tokens' offsets, which only a fast tokenizer gives


class Encoder:
    """Tokenises drafts in batches.

    That runs on the tokenizer's own threads, since a process that runs JAX must not fork.
    """

    def __init__(self, spec: DatasetSpec, vocabulary: Vocabulary) -> None:
        self._append_eos = spec.append_eos
        self._vocabulary = vocabulary
        markers = (spec.response_template, spec.instruction_template)
        self._markers = [marker for marker in markers if marker]
        self._markers_are_text = all(isinstance(marker, str) for marker in self._markers)

    def encode(self, drafts: Sequence[Draft]) -> Iterator[Example | None]:
        """Yields an example for each draft, or None where the response template is missing."""
        encoded = self._tokenize(drafts)
        for draft in drafts:
            pieces = [next(encoded) for _ in draft.pieces]
            if not self._markers:
                example: Example | None = self._example(draft, pieces)
            elif self._markers_are_text and len(pieces) == 1:
                example = self._responses_by_text(draft, pieces[0])
            else:
                example = self._responses_by_ids(self._example(draft, pieces))
            yield example and self._weighted(example, draft, pieces)

    def _weighted(self, example: Example, draft: Draft, pieces: list[_EncodedPiece]) -> Example:
        """Gives an example the weights of its row and its messages, if it has any."""
        of_messages = pieces[0].piece.weights if pieces else ()  # a chat is one unframed piece
        if draft.weight == 1 and not of_messages:
            return example
        weights = np.full(len(example.input_ids), draft.weight, np.float32)
        for span, weight in of_messages:
            first, last = self._tokens_in(span, pieces[0])
            weights[first:last] = draft.weight * weight
        return Example(
            example.input_ids, example.supervised & (weights > 0), None, {WEIGHT: weights}
        )

    def _tokenize(self, drafts: Sequence[Draft]) -> Iterator[_EncodedPiece]:
        for draft in drafts:
            _check_text(draft)
        pieces = [piece for draft in drafts for piece in draft.pieces]
        if not pieces:
            return
        tokenizer = self._vocabulary.tokenizer
        if not tokenizer.is_fast:
            for piece in pieces:
                yield _EncodedPiece(piece, self._vocabulary.encode(piece.text), None)
            return
        backend = tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = tokenizer.split_special_tokens
        encodings = backend.encode_batch([piece.text for piece in pieces], add_special_tokens=False)
        for piece, encoding in zip(pieces, encodings, strict=True):
            yield _EncodedPiece(piece, encoding.ids, encoding)

    def _example(self, draft: Draft, pieces: list[_EncodedPiece]) -> Example:
        """Joins a draft's pieces, frames them, and turns their spans into a mask."""
        if draft.tokens:
            return draft.tokens
        ids: list[int] = []
        token_spans = []
        for encoded in pieces:
            for span in encoded.piece.spans:
                first, last = self._tokens_in(span, encoded)
                token_spans.append(Span(len(ids) + first, len(ids) + last))
            ids += encoded.ids
        opening, closing = self._frame(ids, draft)
        supervised = np.zeros(len(opening) + len(ids) + len(closing), bool)
        after_opening = supervised[len(opening) :]
        for first, last in token_spans:
            after_opening[first:last] = True
        if closing:  # supervised if the text is, up to its end
            text, spans, _ = pieces[-1].piece
            after_opening[len(ids) :] = any(span.end == len(text) for span in spans)
        return Example(np.array(opening + ids + closing, np.int64), supervised)

    def _tokens_in(self, span: Span, encoded: _EncodedPiece) -> Span:
        """Returns the tokens that hold any of a span's characters, those across its edges too."""
        start, end = span
        piece, ids, encoding = encoded
        if start == end or not ids:
            return Span(0, 0)
        if start == 0 and end == len(piece.text):
            return Span(0, len(ids))
        if encoding is None:
            return self._tokens_in_by_prefixes(span, encoded)

        # Only a token's end can be trusted: byte-level tokenizers trim the spaces from its start.
        def end_of(index: int) -> int:
            offsets = encoding.token_to_chars(index)
            assert offsets is not None  # only tokens that a post-processor adds have none
            return offsets[1]

        tokens = range(len(ids))
        first = bisect.bisect_right(tokens, start, key=end_of)
        last = bisect.bisect_right(tokens, end, lo=first, key=end_of)
        if last < len(ids) and (last == 0 or end_of(last - 1) < end):
            last += 1
        # A header's token may swallow the spaces after it.
        starts_with_added_token = first < last - 1 and ids[first] in self._added_ids
        if starts_with_added_token and not piece.text[start : end_of(first)].strip():
            first += 1
        return Span(first, last)

    def _tokens_in_by_prefixes(self, span: Span, encoded: _EncodedPiece) -> Span:
        """As `_tokens_in`, without offsets: the text is tokenised again up to each edge."""
        before = self._vocabulary.encode(encoded.piece.text[: span.start])
        through = self._vocabulary.encode(encoded.piece.text[: span.end])
        first = common_prefix_length(encoded.ids, before)
        last = common_prefix_length(encoded.ids, through)
        if last < len(through):  # a token lies across the end
            last += 1
        return Span(first, min(last, len(encoded.ids)))

    def _frame(self, ids: list[int], draft: Draft) -> Framing:
        """Returns what to put around the ids: BOS and EOS, unless the text brings its own."""
        if not draft.framed or not draft.pieces:
            return Framing([], [])
        opening, closing = self._framing
        if ids[: len(opening)] == opening:
            opening = []
        if self._append_eos:
            eos_id = self._vocabulary.tokenizer.eos_token_id
            if eos_id is None:
                raise UserError(
                    "The tokenizer has no EOS to end text with. "
                    "Set special_tokens: {eos_token: ...}."
                )
            closing = [eos_id]
        if draft.pieces[-1].text.rstrip().endswith(self._vocabulary.endings):
            closing = []
        return Framing(opening, closing)

    def _responses_by_text(self, draft: Draft, encoded: _EncodedPiece) -> Example | None:
        text = encoded.piece.text
        spans = _responses(text, self._markers)
        if not spans:
            return None
        return self._example(draft, [encoded._replace(piece=Piece(text, spans))])

    def _responses_by_ids(self, example: Example) -> Example | None:
        spans = _responses(example.input_ids, self._marker_ids)
        if not spans:
            return None
        is_response = np.zeros(len(example.input_ids), bool)
        for start, end in spans:
            is_response[start:end] = True
        return Example(example.input_ids, example.supervised & is_response)

    @cached_property
    def _framing(self) -> Framing:
        return framing(self._vocabulary.tokenizer)

    @cached_property
    def _added_ids(self) -> set[int]:
        added = self._vocabulary.tokenizer.get_added_vocab()
        return {token_id for token, token_id in added.items() if token.strip()}

    @cached_property
    def _marker_ids(self) -> list[list[int]]:
        encode = self._vocabulary.encode
        return [encode(marker) if isinstance(marker, str) else marker for marker in self._markers]


def _check_text(draft: Draft) -> None:
    if draft.pieces and draft.size > MAX_ROW_CHARACTERS:
        raise UserError(f"{draft.where}: the text {TOO_LARGE}")
    for piece in draft.pieces:
        if not piece.text.isascii() and SURROGATE.search(piece.text):
            raise UserError(
                f"{draft.where}: the text holds half of a \\uD83D-style pair. "
                "Mend or remove the row."
            )


def _responses(sequence: str | np.ndarray, markers: Sequence[Marker]) -> list[Span]:
    """Returns what follows the last response marker.

    Given an instruction marker too, it returns each response, up to the next instruction.
    """
    response, *instruction = markers
    starts = [start + len(response) for start in _occurrences(sequence, response)]
    if not instruction:
        return [Span(starts[-1], len(sequence))] if starts else []
    ends = [*_occurrences(sequence, instruction[0]), len(sequence)]
    return [Span(start, ends[bisect.bisect_left(ends, start)]) for start in starts]


def _occurrences(sequence: str | np.ndarray, marker: Marker) -> list[int]:
    if isinstance(sequence, str):
        return [found.start() for found in re.finditer(re.escape(str(marker)), sequence)]
    if len(sequence) < len(marker):
        return []
    windows = np.lib.stride_tricks.sliding_window_view(sequence, len(marker))
    return np.flatnonzero((windows == marker).all(axis=1)).tolist()

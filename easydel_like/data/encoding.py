"""Drafts into token ids and masks."""

import bisect
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from easydel_core.errors import UserError
from easydel_like.config import DatasetSpec, RunConfig
from easydel_like.data.chat.reasoning import KNOWN_TAGS
from easydel_like.data.chat.template import Template, TemplateFault, any_of, shared_length
from easydel_like.data.draft import Draft, Piece, Span
from easydel_like.data.examples import Example
from easydel_like.data.reading.row import MAX_ROW_CHARACTERS, TOO_LARGE
from easydel_like.data.tokenizer import Tokenizer, framing

Marker = str | list[int]


class Encoder:
    """Tokenises in batches, on the tokenizer's own threads, since a process that runs JAX must not fork."""

    def __init__(self, spec: DatasetSpec, config: RunConfig, tokenizer: Tokenizer | None) -> None:
        self._spec, self._config, self._tokenizer = spec, config, tokenizer
        self._markers = [marker for marker in (spec.response_template, spec.instruction_template) if marker]

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise UserError(
                f"{self._spec.path or 'The data'} holds text, and {self._config.base_model} has no tokenizer. "
                "Set tokenizer_config, or give rows of input_ids."
            )
        return self._tokenizer

    @cached_property
    def template(self) -> Template:
        return Template(self.tokenizer, self._config.eot_tokens)

    def terminator_ids(self) -> set[int]:
        """The ids that may end an example or a turn."""
        if self._tokenizer is None:
            return set()
        tokens = {self.tokenizer.eos_token, *self._config.eot_tokens}
        if self.tokenizer.chat_template and self._turn_terminators:
            tokens |= self._turn_terminators | self.template.call_terminators
        return {self._id_of(token) for token in tokens if token}

    def inner_ids(self) -> set[int]:
        """The terminators after which some answer goes on, so that generation must not stop."""
        if self._tokenizer is None or not self.tokenizer.chat_template:
            return set()
        named = {self.tokenizer.eos_token, *self._config.eot_tokens}
        inner = self.template.inner_tokens - named
        if inner >= self._turn_terminators:  # nothing else would stop it
            return set()
        return {self._id_of(token) for token in inner}

    def special_token_in(self, text: str) -> str | None:
        """The first special token that a text spells out, the tags of reasoning aside."""
        found = self._special_tokens.search(text)
        return found[0] if found else None

    def stray_token_in(self, text: str) -> str | None:
        """As `special_token_in`, for plain text, which may bring its ends or be a rendered chat."""
        inside = text.removeprefix(self.tokenizer.bos_token or "").rstrip()
        for ending in self._endings:
            inside = inside.removesuffix(ending)
        token = self.special_token_in(inside)
        is_rendered = token and self._answer_header and self._answer_header in text
        return None if is_rendered else token

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        if self.tokenizer.split_special_tokens:
            return any_of([])
        tags = "".join(tags.opening + tags.closing for tags in KNOWN_TAGS)
        added = self.tokenizer.added_tokens_decoder.values()
        special = [token.content for token in added if token.special]
        return any_of(token for token in special if token.strip() and token not in tags)

    @cached_property
    def _answer_header(self) -> str:
        if not self.tokenizer.chat_template:
            return ""
        try:
            return self.template.headers({}).after_question.common.strip()
        except TemplateFault:
            return ""

    def encode(self, drafts: Sequence[Draft]) -> Iterator[Example | None]:
        """An example for each draft, or None where the response template is missing."""
        encoded = self._tokenize(drafts)
        for draft in drafts:
            by_text = len(draft.pieces) == 1 and all(isinstance(marker, str) for marker in self._markers)
            pieces = [(piece, *next(encoded)) for piece in draft.pieces]
            if self._markers and by_text:
                piece, ids, encoding = pieces[0]
                if not (spans := _responses(piece.text, self._markers)):
                    yield None
                    continue
                pieces = [(Piece(piece.text, spans), ids, encoding)]
            example = draft.tokens or self._joined(draft, pieces)
            yield self._after_marker_ids(example) if self._markers and not by_text else example

    def _tokenize(self, drafts: Sequence[Draft]) -> Iterator[tuple[list[int], Any]]:
        """Each piece's ids, and its characters' offsets if the tokenizer gives them."""
        texts = [piece.text for draft in drafts for piece in draft.pieces]
        for draft in drafts:
            if sum(len(piece.text) for piece in draft.pieces) > MAX_ROW_CHARACTERS:
                raise UserError(f"{draft.where}: the text {TOO_LARGE}")
            if any(not piece.text.isascii() and re.search("[\ud800-\udfff]", piece.text) for piece in draft.pieces):
                raise UserError(f"{draft.where}: the text holds half of a \\uD83D-style pair. Mend or remove the row.")
        if not texts:
            return iter(())
        if not self.tokenizer.is_fast:
            return ((self._ids(text), None) for text in texts)
        backend = self.tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return ((encoding.ids, encoding) for encoding in backend.encode_batch(texts, add_special_tokens=False))

    def _joined(self, draft: Draft, pieces: list[Any]) -> Example:
        ids: list[int] = []
        stretches = []
        for piece, own_ids, encoding in pieces:
            for span in piece.spans:
                first, last = self._tokens_in(span, piece, own_ids, encoding)
                stretches.append((len(ids) + first, len(ids) + last))
            ids += own_ids
        opening, closing = self._frame(ids, draft) if draft.framed and pieces else ([], [])
        supervised = np.zeros(len(opening) + len(ids) + len(closing), bool)
        body = supervised[len(opening) :]
        for first, last in stretches:
            body[first:last] = True
        if closing:
            last_piece = pieces[-1][0]
            body[len(ids) :] = any(end == len(last_piece.text) for _, end in last_piece.spans)
        return Example(np.array(opening + ids + closing, np.int64), supervised)

    def _tokens_in(self, span: Span, piece: Piece, ids: list[int], encoding: Any) -> Span:
        """The tokens that hold any of the span's characters, so one that straddles its edge counts."""
        start, end = span
        if start == end or not ids:
            return 0, 0
        if span == (0, len(piece.text)):
            return 0, len(ids)
        if encoding is None:
            before, through = self._ids(piece.text[:start]), self._ids(piece.text[:end])
            first, last = shared_length(ids, before), shared_length(ids, through)
            return first, min(last + (last < len(through)), len(ids))

        # Only a token's end can be trusted: byte-level tokenizers trim the spaces from its start.
        def end_of(index: int) -> int:
            return encoding.token_to_chars(index)[1]

        tokens = range(len(ids))
        first = bisect.bisect_right(tokens, start, key=end_of)
        last = bisect.bisect_right(tokens, end, key=end_of)
        if last < len(ids) and (last == 0 or end_of(last - 1) < end):
            last += 1
        # A header's token may swallow the spaces after it.
        if first < last - 1 and ids[first] in self._added_ids and not piece.text[start : end_of(first)].strip():
            first += 1
        return first, last

    def _frame(self, ids: list[int], draft: Draft) -> tuple[list[int], list[int]]:
        """What to put around the ids: BOS and EOS, unless the text brings its own."""
        opening, closing = self._framing
        if ids[: len(opening)] == opening:
            opening = []
        if self._spec.append_eos:
            if self.tokenizer.eos_token_id is None:
                raise UserError("The tokenizer has no EOS to end text with. Set special_tokens: {eos_token: ...}.")
            closing = [self.tokenizer.eos_token_id]
        return opening, [] if draft.pieces[-1].text.rstrip().endswith(self._endings) else closing

    @cached_property
    def _framing(self) -> tuple[list[int], list[int]]:
        return framing(self.tokenizer)

    @cached_property
    def _added_ids(self) -> set[int]:
        return {number for token, number in self.tokenizer.get_added_vocab().items() if token.strip()}

    @cached_property
    def _turn_terminators(self) -> set[str]:
        try:
            return self.template.terminators if self.tokenizer.chat_template else set(self._config.eot_tokens)
        except TemplateFault:  # text needs no working template; a chat reports the fault with its row
            return set()

    @cached_property
    def _endings(self) -> tuple[str, ...]:
        return tuple(filter(None, {self.tokenizer.eos_token, *self._turn_terminators}))

    def _ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _id_of(self, token: str) -> int:
        return self.tokenizer.get_added_vocab().get(token) or self._ids(token)[-1]

    @cached_property
    def _marker_ids(self) -> list[list[int]]:
        return [self._ids(marker) if isinstance(marker, str) else marker for marker in self._markers]

    def _after_marker_ids(self, example: Example) -> Example | None:
        spans = _responses(example.input_ids, self._marker_ids)
        inside = np.zeros(len(example.input_ids), bool)
        for start, end in spans:
            inside[start:end] = True
        return Example(example.input_ids, example.supervised & inside) if spans else None


def _responses(sequence: str | np.ndarray, markers: Sequence[Marker]) -> list[Span]:
    """What follows the last response marker; or, given an instruction marker, each response up to the next of those."""
    starts = [start + len(markers[0]) for start in _occurrences(sequence, markers[0])]
    if len(markers) == 1:
        return [(start, len(sequence)) for start in starts[-1:]]
    stops = [*_occurrences(sequence, markers[1]), len(sequence)]
    return [(start, stops[bisect.bisect_left(stops, start)]) for start in starts]


def _occurrences(sequence: str | np.ndarray, marker: Marker) -> list[int]:
    if isinstance(sequence, str):
        return [found.start() for found in re.finditer(re.escape(str(marker)), sequence)]
    if len(sequence) < len(marker):
        return []
    windows = np.lib.stride_tricks.sliding_window_view(sequence, len(marker))
    return np.flatnonzero((windows == marker).all(axis=1)).tolist()

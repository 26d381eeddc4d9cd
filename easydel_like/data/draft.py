"""Drafts: examples that have been read from their rows, but not yet tokenised."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from easydel_like.data.example import Example, PromptRow
from easydel_like.data.images.imager import Picture


class Span(NamedTuple):
    """A range of characters or tokens, without its end."""

    start: int
    end: int


class Piece(NamedTuple):
    """Text that is tokenised in one go, and the spans of its characters that are supervised."""

    text: str
    spans: list[Span]
    weights: tuple[tuple[Span, float], ...] = ()  # of the spans whose loss is not weighted by 1

    @classmethod
    def whole(cls, text: str, supervised: bool) -> "Piece":
        """Returns a piece that is supervised throughout, or not at all."""
        return cls(text, [Span(0, len(text))] if supervised else [])

    def without_end_space(self) -> "Piece":
        text = self.text.rstrip()
        spans = [Span(start, min(end, len(text))) for start, end in self.spans if start < len(text)]
        return Piece(text, spans)


class Draft(NamedTuple):
    """One sequence, as pieces of text or as the tokens that its row gave."""

    where: str  # the file and line, for messages
    pieces: list[Piece]
    framed: bool = True  # gets BOS and EOS, unlike a chat, whose template writes its own
    splittable: bool = False  # may be cut into several examples if it is too long
    tokens: Example | None = None  # in place of pieces
    is_extra: bool = False  # a further example of a chat that has given one
    weight: float = 1.0  # on the loss of all its tokens
    images: tuple[Picture, ...] = ()  # whose marks its text has expanded

    @property
    def contents(self) -> list[str | np.ndarray]:
        """Its texts and its images' digests, or else its token ids."""
        if self.tokens:
            return [self.tokens.input_ids]
        return [*(piece.text for piece in self.pieces), *(x.digest for x in self.images)]

    @property
    def size(self) -> int:
        """The count of its characters, or of its tokens if it has no text."""
        if self.tokens:
            return len(self.tokens.input_ids)
        return sum(len(piece.text) for piece in self.pieces)


class DraftGroup(NamedTuple):
    """The drafts of a group, and its extras by name."""

    drafts: list[Draft]
    extras: Mapping[str, float] = {}
    origin: int = 0  # a hash of all that its row gave
    # If the first draft is a prompt, and the others that prompt with each answer: the ids that
    # each must start with, such as BOS.
    start_ids: list[int] | None = None
    row: PromptRow | None = None  # if there is only the prompt

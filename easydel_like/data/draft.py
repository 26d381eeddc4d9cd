"""An example before it is tokenised."""

from typing import NamedTuple

import numpy as np

Span = tuple[int, int]
# Warnings about a source, by kind, so that each is given once however many rows earn it.
Notes = dict[str, str]


class Piece(NamedTuple):
    """Text that is tokenised in one go, and the stretches of its characters that are supervised."""

    text: str
    spans: list[Span]

    @classmethod
    def whole(cls, text: str, supervised: bool) -> "Piece":
        return cls(text, [(0, len(text))] if supervised else [])


class Draft(NamedTuple):
    where: str
    pieces: list[Piece]
    framed: bool = True  # gets BOS and EOS, unlike a chat, whose template writes its own
    splittable: bool = False
    tokens: tuple[np.ndarray, np.ndarray] | None = None  # ids and mask, instead of pieces
    is_extra: bool = False  # a further example of a chat that has given one

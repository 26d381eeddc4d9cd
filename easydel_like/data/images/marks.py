"""Expands the marks that a chat template writes for images, and finds their placeholders."""

import bisect
import itertools
import re
from collections.abc import Sequence

import numpy as np

from easydel_core.errors import UserError
from easydel_like.data.draft import Piece, Span
from easydel_like.data.example import Example
from easydel_like.data.images.imager import Imager, Picture


def expanded(
    pieces: Sequence[Piece], images: Sequence[object], imager: Imager, where: str
) -> list[tuple[Piece, tuple[Picture, ...]]]:
    """Expands renderings of a chat or of its start. Each comes with the images that it has."""
    try:
        pictures, texts = zip(*map(imager.read, images), strict=True)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None
    counts = [piece.text.count(imager.mark) for piece in pieces]
    if max(counts) != len(images):
        raise UserError(
            f"{where}: it has {len(images)} image(s), but its text has {max(counts)} of the mark "
            f"{imager.mark}. The chat template writes the marks, so remove any from the text, and "
            "use the model's own template."
        )
    pairs = zip(pieces, counts, strict=True)
    return [(_with_texts(piece, imager.mark, texts), pictures[:count]) for piece, count in pairs]


def _with_texts(piece: Piece, mark: str, texts: Sequence[str]) -> Piece:
    ends = [found.end() for found in re.finditer(re.escape(mark), piece.text)]
    added = [0, *itertools.accumulate(len(text) - len(mark) for text in texts)]

    def moved(span: Span) -> Span:
        return Span(*(place + added[bisect.bisect_right(ends, place)] for place in span))

    first, *rest = piece.text.split(mark)
    text = first + "".join(own + after for own, after in zip(texts, rest, strict=False))
    weights = tuple((moved(span), weight) for span, weight in piece.weights)
    return Piece(text, list(map(moved, piece.spans)), weights)


def with_pictures(example: Example, pictures: Sequence[Picture], where: str) -> Example:
    """Returns the example with its images in place. A placeholder is never a target."""
    imager = pictures[0].imager
    places = np.flatnonzero(example.input_ids == imager.token_id).tolist()
    if len(places) != sum(picture.tokens for picture in pictures):
        raise UserError(
            f"{where}: its images fill {sum(x.tokens for x in pictures)} placeholders, but it has "
            f"{len(places)} of {imager.tokens[0]}. Remove any from the text, and use the model's "
            "own tokenizer."
        )
    placed = []
    for picture in pictures:
        own, places = places[: picture.tokens], places[picture.tokens :]
        placed.append(picture._replace(start=own[0], stop=own[-1] + 1))
    return example._replace(images=tuple(placed)).with_unscored_images()


def refuse_marks(ids: np.ndarray, imager: Imager | None, where: str) -> None:
    """Refuses tokens that stand for an image, in an example that has none."""
    if imager is None:
        return
    for token_id, token in zip(imager.token_ids, imager.tokens, strict=True):
        if token in (imager.mark, imager.tokens[0]) and token_id in ids:
            raise UserError(
                f"{where}: it has 0 images, but {np.sum(ids == token_id)} of the mark {token}. "
                "Give a chat with its images in a column `images`, and leave the marks to the "
                "chat template."
            )

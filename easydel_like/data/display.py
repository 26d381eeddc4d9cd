"""An example as text, showing what will be learnt."""

import itertools
import re

from easydel_like.data.example import Example
from easydel_like.data.terminal import printable
from easydel_like.data.tokenizer import Tokenizer

GREEN, DIM, PLAIN = "\x1b[1;32m", "\x1b[2m", "\x1b[0m"
# A run is decoded after a few tokens, or SentencePiece would strip the space from its first.
CONTEXT_TOKENS = 8


def preview(example: Example, tokenizer: Tokenizer | None, colour: bool) -> str:
    """Returns an example's text, or its ids where there is no tokenizer.

    Supervised tokens are green or, without colour, between « and ».
    """
    ids = example.input_ids.tolist()
    shown = []
    start = 0
    for supervised, run in itertools.groupby(example.supervised.tolist()):
        end = start + len(list(run))
        context = ids[max(start - CONTEXT_TOKENS, 0) : start]
        skipped = len(_decoded(context, tokenizer))
        text = printable(_decoded(context + ids[start:end], tokenizer)[skipped:])
        if example.images:
            text = with_short_placeholders(text, example.images[0].imager.tokens[0])
        if colour:
            shown.append(f"{GREEN if supervised else DIM}{text}{PLAIN}")
        else:
            shown.append(f"«{text}»" if supervised else text)
        start = end
    for number, picture in enumerate(example.images, start=1):
        shown.append(printable(f"\n[Image {number}: {picture.name}]"))
    return "".join(shown)


def with_short_placeholders(text: str, placeholder: str) -> str:
    """Returns the text with each run of placeholders as one, and their number."""

    def counted(run: re.Match[str]) -> str:
        return f"{placeholder}×{len(run[0]) // len(placeholder)}"

    return re.sub(f"(?:{re.escape(placeholder)})+", counted, text)


def _decoded(ids: list[int], tokenizer: Tokenizer | None) -> str:
    if tokenizer is None:
        return " ".join(map(str, ids))
    return tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

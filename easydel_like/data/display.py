"""An example as text, showing what will be learnt."""

import itertools

from easydel_like.data.examples import Example
from easydel_like.data.tokenizer import Tokenizer

GREEN, DIM, PLAIN = "\x1b[1;32m", "\x1b[2m", "\x1b[0m"


def preview(example: Example, tokenizer: Tokenizer | None, colour: bool) -> str:
    """Supervised tokens are green or, without colour, between « and ». With no tokenizer, it shows ids."""
    ids = example.input_ids.tolist()
    shown, end, before = [], 0, ""
    for supervised, run in itertools.groupby(example.supervised.tolist()):
        end += len(list(run))
        # Decoding from the start keeps the space that SentencePiece strips from a run's first token.
        if tokenizer is None:
            so_far = " ".join(map(str, ids[:end]))
        else:
            so_far = tokenizer.decode(ids[:end], skip_special_tokens=False, clean_up_tokenization_spaces=False)
        text, before = so_far[len(before) :].replace("\x1b", "␛"), so_far
        if colour:
            shown.append(f"{GREEN if supervised else DIM}{text}{PLAIN}")
        else:
            shown.append(f"«{text}»" if supervised else text)
    return "".join(shown)

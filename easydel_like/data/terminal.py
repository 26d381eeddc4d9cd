"""Text from rows, made safe to print."""

import contextlib
import re
from collections.abc import Iterator

from easydel_core.errors import UserError

# Control codes other than tab and newline, overrides of the writing direction, and surrogates.
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
CONTROL_PICTURES = 0x2400  # Unicode's visible symbols for the codes below a space


def printable(text: str) -> str:
    """Returns the text with a visible symbol for each character that a terminal would obey."""

    def symbol(found: re.Match[str]) -> str:
        character = found[0]
        return chr(CONTROL_PICTURES + ord(character)) if character < " " else ascii(character)[1:-1]

    return UNPRINTABLE.sub(symbol, text)


@contextlib.contextmanager
def printable_errors() -> Iterator[None]:
    """Makes the message of any `UserError` printable, since it may quote a row."""
    try:
        yield
    except UserError as error:
        error.args = (printable(str(error)),)
        raise

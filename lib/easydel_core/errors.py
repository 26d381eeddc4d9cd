"""The one error that users are meant to read."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a setting or an input. Its message names the cause and the remedy.

    The command line prints the message without a traceback.

    Example:
      >>> from easydel_core import make_schedule
      >>> try:
      ...     make_schedule(1e-4, steps=100, decay="step")
      ... except UserError as error:
      ...     print(error)
      Unknown decay 'step'. Choose from constant, linear, cosine, 1-sqrt.
    """


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """Offers the nearest valid name, in a sentence with a leading space, if any name is near."""
    nearest = difflib.get_close_matches(name, list(valid), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def some_of(names: Iterable[str], limit: int = 4) -> str:
    """Lists the first few names, and counts the rest."""
    listed = sorted(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest

"""The one error that users are meant to read."""

import difflib
import re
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
    """Offers the valid name that `name` may be a typing slip for, after a leading space.

    Case, spaces and hyphens are free.
    """
    typed = _plain(name)
    names = {_plain(candidate): str(candidate) for candidate in valid}
    # One wrong character passes in any name. A long name may have a few, or stop a little short.
    cutoff = min(1 - 1 / len(typed), 0.85) if len(typed) > 2 else 1
    near = difflib.get_close_matches(typed, names, n=1, cutoff=cutoff - 1e-9)
    return f" Did you mean {names[near[0]]!r}?" if near else ""


def _plain(name: object) -> str:
    return re.sub(r"[\s-]", "_", str(name).casefold())


def some_of(names: Iterable[str], limit: int = 4) -> str:
    """Lists the first few names, and counts the rest."""
    listed = sorted(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest

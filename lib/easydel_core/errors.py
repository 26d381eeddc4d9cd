"""The one error that users are meant to read."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in a setting or an input. Its message names the cause and the remedy."""


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest valid name; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(valid), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def some_of(names: Iterable[str], limit: int = 4) -> str:
    """The first few names and a count of the rest."""
    listed = sorted(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest

"""The one error that users are meant to read."""

import re
from collections.abc import Iterable

SHORTEST_START = 0.7  # of a name, that may stand for it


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

    A slip is a wrong, missing, extra or swapped character, and one more for every ten in the name.
    A name that stops a little short counts too. Case, spaces and hyphens are free.
    """
    typed = _plain(name)
    allowed = 1 + len(typed) // 10 if len(typed) > 2 else 0
    near = []
    for candidate in valid:
        meant = _plain(candidate)
        is_cut_short = meant.startswith(typed) and len(typed) >= SHORTEST_START * len(meant)
        if is_cut_short or abs(len(meant) - len(typed)) <= allowed:
            slips = _slips(typed, meant)
            if is_cut_short or slips <= allowed:
                near.append((slips, str(candidate)))
    return f" Did you mean {min(near)[1]!r}?" if near else ""


def _plain(name: object) -> str:
    return re.sub(r"[\s-]", "_", str(name).casefold())


def _slips(typed: str, meant: str) -> int:
    """Counts the edits between two texts, with a swap of neighbours as one."""
    rows = [list(range(len(meant) + 1))]
    for i, character in enumerate(typed, start=1):
        above = rows[-1]
        row = [i]
        for j, other in enumerate(meant, start=1):
            fewest = min(above[j] + 1, row[j - 1] + 1, above[j - 1] + (character != other))
            if i > 1 and j > 1 and (typed[i - 2], character) == (other, meant[j - 2]):
                fewest = min(fewest, rows[-2][j - 2] + 1)
            row.append(fewest)
        rows.append(row)
    return rows[-1][-1]


def some_of(names: Iterable[str], limit: int = 4) -> str:
    """Lists the first few names, and counts the rest."""
    listed = sorted(names)
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest

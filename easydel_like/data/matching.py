"""Two helpers for finding things in text and in lists of tokens."""

import bisect
import re
from collections.abc import Iterable, Sequence


def common_prefix_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the start that two sequences share."""
    sizes = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(sizes, True, key=lambda size: first[:size] != second[:size])


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches any of the tokens, the longest first."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

"""Compares a written answer with the right one."""

import re
import threading

from easydel_like.config import TaskSpec

DECIMAL = r"(?:\d+(?:(?:,|\{,\}|,\\!|\\,)\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)"
FRACTION = rf"\\[dt]?frac\s*(?:\{{\s*[-−]?{DECIMAL}\s*\}}|\d)\s*(?:\{{\s*[-−]?{DECIMAL}\s*\}}|\d)"
NUMBER = rf"[-−]?(?:\d*{FRACTION}|{DECIMAL}(?:/{DECIMAL})?)"
THIN_SPACE = "\\,"
SECONDS_TO_COMPARE = 5  # a model can write a power that has no end


def is_right(spec: TaskSpec, answer: str, right: str) -> bool:
    """Compares an answer with the right one, which may be bare or be written as an answer is."""
    if spec.metric == "exact_match":
        return answer.strip() == right.strip()
    pattern = spec.pattern or NUMBER
    found = _last_match(pattern, answer)
    return found is not None and _are_equal(found, _last_match(pattern, right) or right)


def _last_match(pattern: str, text: str) -> str | None:
    """Returns the last match's first group, or all of it if the pattern has no group."""
    matches = list(re.finditer(pattern, text))
    return matches[-1][1 if matches[-1].re.groups else 0] if matches else None


def _are_equal(found: str, right: str) -> bool:
    """Compares mathematics by value, so that 1/2 equals 0.5, and any other text as it is."""
    texts = [text.strip().replace("−", "-").replace(THIN_SPACE, "") for text in (right, found)]
    if texts[0] == texts[1] or not all(re.search(r"\d", text) for text in texts):
        return texts[0] == texts[1]
    import math_verify  # it imports SymPy, which takes a second

    # Its time limit is a signal, which only the main thread can take.
    limit = SECONDS_TO_COMPARE if threading.current_thread() is threading.main_thread() else None
    values = [math_verify.parse(f"${text.strip('$')}$", parsing_timeout=limit) for text in texts]
    return math_verify.verify(*values, timeout_seconds=limit)

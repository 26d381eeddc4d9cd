"""Keeps what is costly to make, such as tokens, weights and programs, for the runs of one call.

A sweep or a comparison opens a scope. Outside one, nothing is kept, so a lone run frees all it has.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

Value = TypeVar("Value")
_kept: contextvars.ContextVar[dict[Hashable, Any]] = contextvars.ContextVar("kept")


@contextlib.contextmanager
def reusing() -> Iterator[None]:
    """While entered, `reused` makes each value once."""
    kept: dict[Hashable, Any] = {}
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        kept.clear()


def reused(key: Hashable, make: Callable[[], Value]) -> Value:
    """Returns the value that was made for this key in the current scope, or else makes it."""
    kept = _kept.get({})
    if key not in kept:
        kept[key] = make()
    return kept[key]

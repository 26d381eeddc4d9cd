"""Keeps a failed or interrupted call from holding on to device memory."""

import contextlib
import traceback
from collections.abc import Iterator


@contextlib.contextmanager
def releasing_arrays() -> Iterator[None]:
    """Clears the local variables of an error's traceback. It is used as a decorator.

    A notebook keeps the last traceback, whose frames would keep the weights alive.
    """
    try:
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise

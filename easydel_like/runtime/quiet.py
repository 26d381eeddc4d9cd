"""Silences what other libraries print where we report the same thing better."""

import logging
import sys
from functools import cache

from easydel_like.runtime.failures import is_closed_event_loop


@cache
def quieten_orbax() -> None:
    """Hides the traceback that each read or write under way would add to a failure's error.

    Orbax logs through absl. If the user has set that logger's level, it stays.
    """
    logger = logging.getLogger("absl")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.CRITICAL)
    earlier_hook = sys.unraisablehook

    def hook(event: "sys.UnraisableHookArgs") -> None:
        if not is_closed_event_loop(event.exc_value):
            earlier_hook(event)

    sys.unraisablehook = hook

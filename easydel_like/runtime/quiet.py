"""Silences what other libraries print where we report the same thing better."""

import logging
import sys
from functools import cache


@cache
def quieten_orbax() -> None:
    """Hides the traceback that each read or write under way would add to a failure's error."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    report = sys.unraisablehook

    def hook(event: "sys.UnraisableHookArgs") -> None:
        if str(event.exc_value) != "Event loop is closed":  # asyncio has no class for this
            report(event)

    sys.unraisablehook = hook

"""The one event loop on which a user's async functions run, since their clients are bound to it."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import cache
from typing import TypeVar

Result = TypeVar("Result")
_STARTING = threading.Lock()


def started(awaitable: Awaitable[Result]) -> Future[Result]:
    """Awaits something on that loop. Any thread may call this."""

    async def result() -> Result:
        return await awaitable

    with _STARTING:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(result(), loop)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """It has a thread of its own, since a notebook's is running a loop already."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop

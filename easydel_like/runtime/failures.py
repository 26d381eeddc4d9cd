"""Tells the runtime's failures apart.

XLA raises one class for all of them, and names the kind only in the message. So this module, and
no other, reads that text.
"""

import re

import jax

UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
MEMORY_NEEDED = re.compile(
    r"(?:Used|temporaries \(|Allocation \(size=) ?(?P<number>[\d.]+)(?P<unit>[KMGT]?)"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a program or an array does not fit, at compile time or at run time."""
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def bytes_needed(error: BaseException) -> int:
    """Returns the memory that an out-of-memory error says was needed, or 0 if it does not say."""
    match = MEMORY_NEEDED.search(str(error))
    if match is None:
        return 0
    return int(float(match["number"]) * UNITS[match["unit"]])


def is_out_of_kernel_memory(error: BaseException) -> bool:
    """Whether a Pallas kernel's blocks do not fit the chip's fast memory."""
    return any(f"memory space {space}" in str(error) for space in ("vmem", "smem"))


def is_lost_host(error: BaseException) -> bool:
    """Whether a collective failed because another host has gone. Gloo joins CPUs."""
    is_of_runtime = isinstance(error, jax.errors.JaxRuntimeError)
    return "Gloo" in str(error) or (is_of_runtime and "UNAVAILABLE" in str(error))


def is_joined_too_late(error: RuntimeError) -> bool:
    """Whether `jax.distributed.initialize` failed because the devices are in use already."""
    return "before" in str(error)


def is_closed_event_loop(error: BaseException | None) -> bool:
    """Whether an asynchronous read or write outlived its loop. asyncio has no class for this."""
    return isinstance(error, RuntimeError) and str(error) == "Event loop is closed"

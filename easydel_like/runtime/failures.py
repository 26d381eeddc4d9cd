"""Tells the runtime's failures apart.

XLA raises one class for all of them, and names the kind only in the message. So this module, and
no other, reads that text.
"""

import jax


def is_out_of_memory(error: BaseException) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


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

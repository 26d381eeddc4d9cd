"""Keeps a CPU step's temporaries mapped from one step to the next.

XLA frees them after each step, and glibc returns so large a block to the kernel. The next step then
faults on every page, which takes a tenth of its time. On a TPU nothing here has any effect.
"""

import contextlib
import ctypes
import os
import platform
import re
from collections.abc import Iterator

import jax
import numpy as np

# glibc's names and defaults for `mallopt`.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
USUAL = {M_TRIM_THRESHOLD: 128 * 1024, M_MMAP_MAX: 65536}
KEEPING = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0}
MOST_SHARE_OF_MEMORY = 1 / 8  # a heap that only grows may hold the temporaries a few times over


def compute_in_calling_thread() -> None:
    """Makes a lone CPU device do so, since only the main thread's heap takes large blocks.

    It has no effect once JAX has started.
    """
    has_fake_devices = re.search(r"device_count=(?!1\b)", os.environ.get("XLA_FLAGS", ""))
    if not has_fake_devices and not jax.distributed.is_initialized():
        jax.config.update("jax_cpu_enable_async_dispatch", False)


def has_room_for(size: int) -> bool:
    """Whether the device is a lone CPU, which can spare so many bytes for speed."""
    if jax.default_backend() != "cpu" or jax.device_count() > 1:
        return False
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return size <= MOST_SHARE_OF_MEMORY * memory


@contextlib.contextmanager
def keeping_freed_memory(temporary_bytes: int) -> Iterator[None]:
    """While entered, a freed block stays with the process, unless the step's are too large."""
    if not (
        temporary_bytes and has_room_for(temporary_bytes) and platform.libc_ver()[0] == "glibc"
    ):
        yield
        return
    libc = ctypes.CDLL(None)
    for name, value in KEEPING.items():
        libc.mallopt(name, value)
    # NumPy asks for huge pages, and the heap keeps that advice once the array is freed.
    np.empty(2 * temporary_bytes, np.uint8)
    try:
        yield
    finally:
        for name, value in USUAL.items():
            libc.mallopt(name, value)
        libc.malloc_trim(0)

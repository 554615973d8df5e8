"""Makes the C library reuse the memory that a step frees, as CUDA's caching allocator does."""

import ctypes
import os
import platform

from ..strategy.units import MIB

#: glibc's parameter, the variable with which a user sets it, and our value.
_SETTINGS = ((-1, "MALLOC_TRIM_THRESHOLD_", 512 * MIB), (-3, "MALLOC_MMAP_THRESHOLD_", 32 * MIB))


def keep_freed_memory() -> None:
    """By default glibc hands freed buffers back to the kernel, and every step pays page faults to get them again."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, variable, value in _SETTINGS:
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(parameter, value)

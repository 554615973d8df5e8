"""Settings of the C library and the scheduler that suit training on a CPU."""

import contextlib
import ctypes
import os
import platform
import sys

from ..strategy.units import MIB

#: glibc's parameter, the variable with which a user sets it, and our value.
_SETTINGS = ((-1, "MALLOC_TRIM_THRESHOLD_", 512 * MIB), (-3, "MALLOC_MMAP_THRESHOLD_", 32 * MIB))


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse.

    By default glibc hands freed buffers back to the kernel, and every step pays page faults to get them again.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, variable, value in _SETTINGS:
            if variable not in os.environ:
                ctypes.CDLL(None).mallopt(parameter, value)


def interrupt_less() -> None:
    """Have this thread, and those that it starts, wait for their turn on a busy core instead of seizing it.

    A socket's thread wakes for every few packets. Made to wait, it reads more at once and evicts less of the cache.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

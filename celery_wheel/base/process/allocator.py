"""The C library's allocator."""

import ctypes
import platform

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Call this before threads start.

    glibc gives each thread a heap of its own, and what is freed in one is of no use to another. So a process with
    twenty threads creeps towards the sum of their peaks. Python runs one thread at a time, and gains nothing by it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

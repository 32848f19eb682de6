"""Tunes the C library's allocator. Only for a node's process."""

import ctypes
import platform

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Have all threads allocate from one heap. Call it before they start. The benchmark `tuning` measures it.

    glibc gives each thread a heap of its own, and what is freed in one is of no use to another. So a process with
    twenty threads creeps towards the sum of their peaks. Python runs one thread at a time, and gains nothing by it.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)

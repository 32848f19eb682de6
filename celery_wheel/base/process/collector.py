"""Tunes Python's collector of cycles. Only for our own processes: a node, and the command line."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector, for work that makes millions of objects and no cycles."""
    # Where another thread has paused it, only that one starts it again.
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def collect_seldom() -> None:
    """Keep a node's pauses short. The benchmark `tuning` times it."""
    # A full collection would otherwise walk all that the app has imported, which takes tens of milliseconds.
    gc.collect()
    gc.freeze()
    # A burst makes objects by the hundred thousand and hardly a cycle, so searching them often only delays it.
    gc.set_threshold(20_000)


class QuietCollector:
    """Collects in a process that makes too few objects to set the collector off.

    Each connection to the broker and many a statement leave cycles behind, and under a threshold that suits bursts
    they would pile up for hours. A process whose collector runs by itself is busy, and is not held up.
    """

    def __init__(self, quiet_s: float = 20.0) -> None:
        self._quiet_s = quiet_s
        self._runs, self._looked_s = _runs(), time.monotonic()

    def tend(self) -> None:
        if time.monotonic() - self._looked_s > self._quiet_s:
            if _runs() == self._runs:
                gc.collect()
            self._runs, self._looked_s = _runs(), time.monotonic()


def _runs() -> int:
    return sum(generation["collections"] for generation in gc.get_stats())

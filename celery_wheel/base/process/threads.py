"""Threads for calls into users' code, any of which may hang."""

import queue
import threading
from collections.abc import Callable

MOST_THREADS = 64
_PATIENCE_S = 0.02


class ThreadPool:
    """Starts with one thread, and adds another only when jobs are waiting and none has been begun for a while.

    The standard library's pool would keep the process from exiting while a job hangs.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads = 0
        self._begun = self._begun_before = 0

    def add(self, job: Callable[[], object]) -> None:
        """A job must not raise."""
        self._jobs.put(job)

    def tend(self) -> float | None:
        """Returns the seconds until it should be called again, or None if no job is waiting."""
        if self._jobs.empty():
            self._begun_before = -1
            return None
        if not self._threads or (self._begun == self._begun_before and self._threads < MOST_THREADS):
            self._threads += 1
            threading.Thread(target=self._work, name=f"wheel-{self._name}", daemon=True).start()
        self._begun_before = self._begun
        return _PATIENCE_S

    def stop(self) -> None:
        for _ in range(self._threads):
            self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            self._begun += 1
            job()

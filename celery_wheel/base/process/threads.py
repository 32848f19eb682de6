"""Threads for calls into users' code, any of which may be slow or hang."""

import logging
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, Protocol, TypeVar

from celery_wheel.base.process.service import Service

logger = logging.getLogger(__name__)

T = TypeVar("T")

MOST_THREADS = 256
# A job may keep others waiting this long. The time halves, down to the least, while each job in a row is slow.
_PATIENCE_S, _LEAST_PATIENCE_S = 0.02, 0.0025
_FLUSH_EVERY_S = 0.005


def switch_threads_often() -> None:
    """Let a thread that wakes have the interpreter soon. By default a busy one keeps it for 5 ms each time."""
    sys.setswitchinterval(0.0005)


class JobQueue(Protocol[T]):
    """The part of a `deque` that a pool uses."""

    def __len__(self) -> int: ...

    def extend(self, jobs: Iterable[T], /) -> None: ...

    def popleft(self) -> T: ...


class ThreadPool(Service, Generic[T]):
    """Does jobs in order on one thread. A slow job is left with that thread, and another goes on with the rest.

    Jobs with the same key never run at once, so one slow piece of code holds one thread, however often it is due.
    `flush` is called after each few milliseconds of jobs. The pool's own `step` only watches, and so never waits
    for a job. The standard library's pool would keep the process from exiting while a job hangs.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[T], object],
        key_of: Callable[[T], Hashable],
        flush: Callable[[], object] = lambda: None,
        queue: JobQueue[T] | None = None,
    ) -> None:
        super().__init__(name)
        self._work, self._key_of, self._flush = work, key_of, flush
        self._queue: JobQueue[T] = deque() if queue is None else queue
        self._lock = threading.Lock()
        # For each key with a job under way, the jobs that wait for it.
        self._behind: dict[Hashable, deque[T]] = {}
        self._threads: list[_PoolThread] = []
        self._current: _PoolThread | None = None
        self._begun = self._begun_when_seen = self._begun_when_replaced = 0
        self._patience_s = _PATIENCE_S
        self._is_watching = False

    @property
    def is_idle(self) -> bool:
        with self._lock:
            return not self._queue and not self._behind

    def add(self, jobs: Iterable[T]) -> None:
        self._queue.extend(jobs)
        if self._queue and self._current is not None:
            self._current.wake()
        if self._queue and not self._is_watching:
            self.wake()

    def held_up(self) -> dict[Hashable, int]:
        """Return how many jobs wait behind a slow one, for each key that has any."""
        with self._lock:
            return {key: len(waiting) for key, waiting in self._behind.items() if waiting}

    def stop(self, timeout_s: float = 5.0) -> None:
        """Take no more jobs. One that is under way is not waited for."""
        super().stop(timeout_s)
        self._current = None
        for thread in self._threads:
            thread.stop(0)

    def step(self) -> float | None:
        current, self._is_watching = self._current, False
        with self._lock:
            is_in_job = current is not None and current.is_in_job
            if not self._queue and not is_in_job:
                return None
        self._is_watching = True
        if current is None or (is_in_job and self._begun == self._begun_when_seen):
            self._replace_thread()
        elif self._begun > self._begun_when_replaced + 1:
            self._patience_s = _PATIENCE_S
        self._begun_when_seen = self._begun
        return self._patience_s

    def work_for_a_while(self, thread: "_PoolThread") -> bool:
        """Do jobs on one of the pool's threads. Returns whether it should come back for more."""
        while thread.busy_s < _FLUSH_EVERY_S and (job := self._take(thread)) is not None:
            key = self._key_of(job)
            while job is not None:
                self._do(job)
                if thread is not self._current:
                    self._flush()
                job = self._next_behind(key)
            thread.is_in_job = False
        self._flush()
        return thread is self._current and bool(self._queue)

    def _take(self, thread: "_PoolThread") -> T | None:
        with self._lock:
            while thread is self._current and self._queue:
                job = self._queue.popleft()
                if (key := self._key_of(job)) not in self._behind:
                    self._behind[key] = deque()
                    self._begun += 1
                    thread.is_in_job = True
                    return job
                self._behind[key].append(job)
        return None

    def _next_behind(self, key: Hashable) -> T | None:
        with self._lock:
            if waiting := self._behind[key]:
                return waiting.popleft()
            del self._behind[key]
        return None

    def _do(self, job: T) -> None:
        try:
            self._work(job)
        except (Exception, SystemExit):  # An app's `sys.exit()` would end only this thread.
            logger.exception("The %s failed at a job.", self.name)

    def _replace_thread(self) -> None:
        self._flush()
        thread = next((one for one in self._threads if not one.is_in_job), None)
        if thread is None and len(self._threads) < MOST_THREADS:
            thread = _PoolThread(self)
            thread.start(self.runtime)
            self._threads.append(thread)
        if thread is not None:
            if self._current is not None:
                self._patience_s = max(self._patience_s / 2, _LEAST_PATIENCE_S)
            self._current, self._begun_when_replaced = thread, self._begun
            thread.wake()


class _PoolThread(Service):
    """One of a `ThreadPool`'s threads."""

    def __init__(self, pool: ThreadPool[Any]) -> None:
        super().__init__(f"{pool.name}'s thread")
        self.is_in_job = False
        self._pool = pool

    def step(self) -> float | None:
        return 0 if self._pool.work_for_a_while(self) else None

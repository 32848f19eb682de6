"""What a worker knows of itself as a member of a pool."""

import logging
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any

from celery.utils.time import maybe_iso8601

from celery_wheel.base.process.usage import ResourceMonitor
from celery_wheel.broker.queues import queue_depth
from celery_wheel.broker.routing import QUEUED_HEADER
from celery_wheel.pools.rules.overload import Load, next_load, overload_reason
from celery_wheel.settings.pools import Pool

logger = logging.getLogger(__name__)

_SAMPLE_EVERY_S = 1.0
_RECENT_S = 60.0
_RECENT_TASKS = 200


def member_of(worker: Any) -> "Member | None":
    """The worker's membership of a pool, or None if it is in none."""
    return getattr(worker, "wheel_member", None)


class Member:
    """A worker's pool, its load, and how long its tasks have waited. `helped` has each helped pool by its queue."""

    def __init__(self, name: str, pool: Pool, queue: str, helped: Mapping[str, Pool]) -> None:
        self.name = name
        self.pool = pool
        self.queue = queue
        self.helped = helped
        self.load = Load()
        self._monitor: ResourceMonitor | None = None
        self._sample_at_s = 0.0
        self._starts: deque[tuple[float, Mapping[str, Any]]] = deque(maxlen=_RECENT_TASKS)

    def connect(self, connection: Any, can_pause: bool) -> None:
        """Begin to watch the thresholds, if the worker can stop taking tasks on this connection."""
        self._connection = connection
        if not (self.pool.cpu_threshold or self.pool.memory_threshold):
            return
        if can_pause:
            self._monitor = self._monitor or ResourceMonitor()
            self.current_load()
        else:
            logger.warning("Pool %s has thresholds, but they work only on Redis and RabbitMQ.", self.name)

    def current_load(self) -> Load:
        """Return `load`, after a new sample if one is due. Only the consumer's thread may ask."""
        if self._monitor is None or (now_s := time.monotonic()) < self._sample_at_s:
            return self.load
        self._sample_at_s = now_s + _SAMPLE_EVERY_S
        before = self.load
        reason = overload_reason(self.pool, self._monitor.sample(), before)
        has_backlog = reason is not None and queue_depth(self._connection, self.queue) > 0
        self.load = next_load(before, reason, has_backlog, now_s)
        if reason and not before.reason:
            logger.warning("This worker is overloaded and takes no more tasks: %s.", reason)
        elif before.reason and not reason:
            logger.warning("This worker has room and takes tasks again.")
        elif self.load.starved and not before.starved:
            logger.warning(
                "Tasks keep waiting in %s, so this overloaded worker runs one at a time.", self.queue
            )
        return self.load

    def note_start(self, headers: Mapping[str, Any]) -> None:
        """Remember that a task of the pool's own queue is starting."""
        self._starts.append((time.time(), headers))

    def recent_wait_s(self) -> float | None:
        """The mean time that the tasks started in the last minute had waited. Safe on any thread."""
        since_s = time.time() - _RECENT_S
        waits_s = [
            max(started_s - ready_s, 0)
            for started_s, headers in self._starts.copy()
            if started_s > since_s and (ready_s := _ready_s(headers)) is not None
        ]
        return fmean(waits_s) if waits_s else None


def _ready_s(headers: Mapping[str, Any]) -> float | None:
    """When a task began to wait: the later of its building and its due time, since a burst is built early."""
    with suppress(ValueError, TypeError, KeyError):
        due = [maybe_iso8601(headers[name]) for name in ("eta", "wheel_due_at") if headers.get(name)]
        return max([float(headers[QUEUED_HEADER]), *(instant.timestamp() for instant in due)])
    return None

"""Widens a worker's prefetch on RabbitMQ while its tracked tasks are short.

A claim costs about as much as two empty tasks, and Celery's prefetch leaves only a few messages to share one.
"""

from typing import Any

from celery_wheel.compat.intake.consumer import chosen_multiplier
from celery_wheel.compat.slots import slots
from celery_wheel.compat.worker.consumer import can_change_prefetch, change_prefetch
from celery_wheel.pools.rules.intake import MOST_AHEAD
from celery_wheel.pools.worker.member import member_of

# The prefetch narrows again when tasks have not been short for this long.
_LULL_S = 0.1
# Messages that were on their way when it narrowed have arrived by then.
_SETTLE_S = 1.0


class PrefetchWidener:
    """Serves one connection, on the consumer's thread. On Redis, and in a pool, the intake fetches ahead instead."""

    def __init__(self, consumer: Any) -> None:
        self._consumer, worker = consumer, consumer.controller
        is_chosen = chosen_multiplier(consumer) is not None
        self._is_allowed = not is_chosen and member_of(worker) is None and can_change_prefetch(consumer)
        self._extra = 0
        self._short_s = -_SETTLE_S

    def is_wide(self, now_s: float) -> bool:
        """Whether the worker may hold more messages than Celery would have fetched."""
        return now_s - self._short_s < _SETTLE_S

    def adjust(self, expected_starts: int, now_s: float) -> None:
        """Follow the number of tracked tasks that will begin in a moment."""
        if not self._is_allowed:
            return
        extra = self._extra
        if expected_starts > 2 * slots(self._consumer.controller):
            self._short_s = now_s
            # In steps, since each change is a round trip.
            if expected_starts > extra:
                extra = min(2 * expected_starts, MOST_AHEAD)
        elif now_s - self._short_s > _LULL_S:
            extra = 0
        if extra != self._extra:
            change_prefetch(self._consumer, extra - self._extra)
            self._extra = extra

    def excess(self, held: int, now_s: float) -> int:
        """Return how many of the held messages must go back, because a long task has got in their way."""
        return max(held - self._consumer.qos.value, 0) if self.is_wide(now_s) and not self._extra else 0

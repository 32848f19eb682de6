"""Lets a pool's worker run the tasks of the pools that it `helps`."""

import logging
from typing import Any
from weakref import WeakSet

from celery import signals
from celery.worker import state

from celery_wheel.compat.intake.gate import Ask, Gate
from celery_wheel.pools.rules import helping
from celery_wheel.pools.rules.helping import TimeLimits
from celery_wheel.pools.worker.member import Member

logger = logging.getLogger(__name__)


class Helping:
    """Decides which queues a helper asks, and gives each task the time limits of the pool that it came from."""

    def __init__(self, worker: Any, member: Member) -> None:
        """Create it before the worker makes its pool."""
        conf = worker.app.conf
        self._member = member
        self._gate: Gate | None = None
        self._latest: str | None = None
        self._own_requests: WeakSet[Any] = WeakSet()
        self._own_limits = TimeLimits(worker.time_limit, worker.soft_time_limit)
        self._limits = {
            queue: TimeLimits(
                pool.time_limit or conf.task_time_limit, pool.soft_time_limit or conf.task_soft_time_limit
            )
            for queue, pool in member.helped.items()
        }
        # A request can replace its pool's limit, but not lift it. So then the own tasks carry theirs too.
        if any(limits.hard is None for limits in self._limits.values()):
            worker.time_limit = None
        if any(limits.soft is None for limits in self._limits.values()):
            worker.soft_time_limit = None

    def connect(self, consumer: Any, gate: Gate | None) -> None:
        """Add the helped queues to a new connection's consumer. Without a gate they could not be ranked."""
        self._gate = gate
        signals.task_received.connect(self._on_received, sender=consumer, weak=False, dispatch_uid=__name__)
        if gate is None:
            logger.warning(
                "Pool %s helps others, but that works only on Redis and RabbitMQ.", self._member.name
            )
            return
        is_redis = consumer.connection.transport.driver_type == "redis"
        self._order = helping.order_of_help(
            self._member.pool, self._member.helped, low_numbers_first=is_redis
        )
        for name in self._member.helped:
            queue = consumer.task_consumer.add_queue(consumer.app.amqp.queues[name])
            queue.declare()

    def asks(self, count: int, free: int, holds_own_task: bool) -> list[Ask]:
        """Share out a fetch of `count` messages, of which `free` have a slot waiting."""
        has_own_task = holds_own_task or any(each in state.reserved_requests for each in self._own_requests)
        return helping.asks(self._order, count, free, self._latest, has_own_task)

    def may_begin(self, queue: str | None, free: int) -> bool:
        """False for a lower pool's message that was asked for while more than one slot was free."""
        return free > 1 or queue not in self._order.lower

    def _on_received(self, request: Any, **_: object) -> None:
        queue = self._gate.queue_of(request.message) if self._gate else None
        self._latest = queue if queue in self._limits else None
        if self._latest is None:
            self._own_requests.add(request)
        request.time_limits = helping.time_limits(
            TimeLimits(*request.time_limits),
            TimeLimits(request.task.time_limit, request.task.soft_time_limit),
            self._own_limits if self._latest is None else self._limits[self._latest],
        )

"""How much work a worker has room for: a free slot in a pool, and Celery's own prefetch outside pools."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from typing import Any

from celery.concurrency import solo
from celery.worker import state

from celery_wheel.compat.intake.consumer import chosen_multiplier, prefetch_is_disabled, unacknowledged
from celery_wheel.compat.intake.gate import Ask, Gate
from celery_wheel.compat.intake.opening import open_rabbitmq_gate, open_redis_gate
from celery_wheel.compat.slots import slots
from celery_wheel.pools.rules.intake import HOLD_S, MOST_AHEAD, lookahead
from celery_wheel.pools.rules.overload import usable_slots
from celery_wheel.pools.worker.helping import Helping
from celery_wheel.pools.worker.member import Member

_RATE_LIMITED_PER_SLOT = 4


class Capacity(ABC):
    """Answers the intake's questions, on the consumer's thread and only while a gate is open."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker

    @abstractmethod
    def open_gate(self, consumer: Any) -> Gate | None:
        """Put a gate on a new connection, or return None to leave it to Celery."""

    @abstractmethod
    def room(self, held: int) -> int:
        """How many more messages Celery may be handed now, while the intake holds `held`."""

    @abstractmethod
    def lookahead(self, expected_starts: int) -> int:
        """How many messages to fetch beyond that room."""

    def asks(self, count: int, free: int, held: Iterable[Any]) -> list[Ask]:
        """Share out a fetch of `count` messages between the queues. There is room for `free` of them."""
        return [Ask(None, count)]

    def accept(self, message: Any, room: int) -> bool:
        """Note that a message is about to be handed to Celery, or return False if it must go back."""
        return True

    def must_give_back(self, waited_s: float) -> bool:
        """Whether the held messages go back to the broker, when the oldest has waited this long."""
        return waited_s > HOLD_S


class PrefetchCapacity(Capacity):
    """Keeps Celery's prefetch count for a worker outside pools, and passes it only while tasks are short."""

    def open_gate(self, consumer: Any) -> Gate | None:
        # A solo pool takes one message between tasks, so it has nothing to gain.
        gate = None if isinstance(consumer.pool, solo.TaskPool) else open_redis_gate(consumer, helped=())
        self._consumer = consumer
        is_disabled = prefetch_is_disabled(consumer.app)
        # A full gevent or eventlet pool blocks the consumer, which could then give nothing back.
        self._needs_slot = is_disabled or consumer.pool.is_green
        is_chosen = is_disabled or chosen_multiplier(consumer) is not None
        self._most_ahead = MOST_AHEAD if gate and gate.can_fetch_ahead and not is_chosen else 0
        return gate

    def room(self, held: int) -> int:
        limit: int = self._consumer.qos.value
        room = limit - unacknowledged(self._consumer) + held if limit else MOST_AHEAD
        return min(room, slots(self._worker) - len(state.reserved_requests)) if self._needs_slot else room

    def lookahead(self, expected_starts: int) -> int:
        return lookahead(expected_starts, slots(self._worker), self._most_ahead)


class PoolCapacity(Capacity):
    """Takes a message only for a free slot, so that the broker's order decides what runs next."""

    _gate: Gate

    def __init__(self, worker: Any, member: Member) -> None:
        super().__init__(worker)
        self._member = member
        self._helping = Helping(worker, member) if member.helped else None
        # Each rate-limited task that has come, with the helped queue that it came from, if any.
        self._rate_limited: dict[str, str | None] = {}

    def open_gate(self, consumer: Any) -> Gate | None:
        member = self._member
        gate = open_redis_gate(consumer, member.helped) or open_rabbitmq_gate(
            consumer, member.queue, member.helped
        )
        member.connect(consumer.connection, can_pause=gate is not None)
        if self._helping:
            self._helping.connect(consumer, gate)
        if gate:
            self._consumer, self._gate = consumer, gate
        # A solo pool runs tasks on the consumer's thread, and so could give nothing back during a long one.
        is_barred = isinstance(consumer.pool, solo.TaskPool) or prefetch_is_disabled(consumer.app)
        self._multiplier = 1 if is_barred else chosen_multiplier(consumer)
        return gate

    def room(self, held: int) -> int:
        return usable_slots(slots(self._worker), self._member.current_load()) - len(state.reserved_requests)

    def lookahead(self, expected_starts: int) -> int:
        member, count = self._member, slots(self._worker)
        if member.load.reason:
            return 0
        if member.pool.prefetch:
            return member.pool.prefetch * count
        if not self._gate.can_fetch_ahead:
            return 0
        return lookahead(
            expected_starts, count, (self._multiplier - 1) * count if self._multiplier else MOST_AHEAD
        )

    def asks(self, count: int, free: int, held: Iterable[Any]) -> list[Ask]:
        asks = [Ask(None, count)]
        if self._helping and not self._member.load.reason:
            asks = self._helping.asks(count, free, any(self._helped_queue(each) is None for each in held))
        if not self._rate_limited:
            return asks
        waiting: Counter[str | None] = Counter()
        for name, queue in self._rate_limited.items():
            if bucket := self._consumer.task_buckets.get(name):
                waiting[queue] += len(bucket.contents)
        return [ask for ask in asks if waiting[ask.queue] < _RATE_LIMITED_PER_SLOT * slots(self._worker)]

    def accept(self, message: Any, room: int) -> bool:
        headers, queue = message.headers or {}, self._helped_queue(message)
        if self._helping and not self._helping.may_begin(queue, room):
            return False
        if not queue:
            self._member.note_start(headers)
        if isinstance(name := headers.get("task"), str) and self._consumer.task_buckets.get(name):
            self._rate_limited[name] = queue
        return True

    def must_give_back(self, waited_s: float) -> bool:
        if self._member.load.reason:
            return waited_s > HOLD_S or not self._member.load.starved
        return waited_s > HOLD_S and not self._member.pool.prefetch

    def _helped_queue(self, message: Any) -> str | None:
        queue = self._gate.queue_of(message)
        return queue if queue in self._member.helped else None

"""Publishes to Redis with one LPUSH for many messages, and no faster than its memory allows."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import Any, ClassVar

from kombu.transport.virtual import NotEquivalentError
from redis.exceptions import NoPermissionError, OutOfMemoryError, RedisError, ResponseError
from redis.sentinel import SentinelConnectionPool

from celery_wheel.broker.address import Address
from celery_wheel.broker.links import redis_commands
from celery_wheel.broker.links.link import (
    EncodedMessages,
    Link,
    Patience,
    Postponed,
    RefusedError,
    now_us,
    refusal,
)
from celery_wheel.broker.links.redis_commands import CommandWriter, Target, TargetsOf
from celery_wheel.broker.links.redis_memory import Memory, stored_bytes
from celery_wheel.compat.publishing import redis_channel

logger = logging.getLogger(__name__)

# Redis stores one batch while the next is put together, and other clients get their turn in between.
_BATCH_BYTES = 1 << 18
_MEASUREMENT_LASTS_S = 2.5
_ASK_SENTINEL_EVERY_S, _SPARE_FAILED_SENTINELS_S = 0.25, 30.0
_WARN_EVERY_S = 60.0
_FULL = Postponed("Redis is near its maxmemory, so messages are sent only as fast as workers take them.")

_Numbered = Sequence[tuple[int, EncodedMessages]]


class RedisLink(Link):
    """A link to Redis, also through Sentinel. It leaves the same bytes under the same keys as kombu would."""

    # A write that timed out may have happened, so only the caller may repeat it.
    transport_options: ClassVar[dict[str, Any]] = {"retry_on_timeout": False}
    encode = staticmethod(redis_commands.encode)

    def __init__(self, app: Any, patience: Patience) -> None:
        super().__init__(app, patience)
        self._channel = self._connection.default_channel
        self._writer = CommandWriter()
        self._queues: dict[Address, list[str] | None] = {}
        self._bindings: dict[str, Any] = {}
        self._memory, self._allowance_bytes = Memory(), 0.0
        self._measure_at_s = self._ask_sentinel_at_s = self._warn_at_s = 0.0

    def send(self, encoded_runs: Sequence[EncodedMessages]) -> dict[int, str]:
        admitted, unsent = self._admit(encoded_runs)
        targets_of = cache(self._targets)
        while admitted and (fitting := self._reserve_memory(admitted)):
            unsent |= self._push(admitted[:fitting], targets_of)
            admitted = admitted[fitting:]
        if admitted:
            unsent |= self._top_up(admitted, targets_of)
        if _FULL in unsent.values() and time.monotonic() >= self._warn_at_s:
            self._warn_at_s = time.monotonic() + _WARN_EVERY_S
            logger.warning("%s Add workers, or raise maxmemory.", _FULL)
        return unsent

    def ping(self) -> None:
        with self._channel.conn_or_acquire() as client:
            client.ping()
        self._measure(0)

    def is_stale(self) -> bool:
        """Whether Sentinel names a new master. For some seconds the old one takes writes, and then loses them."""
        pool = self._channel.pool
        if not isinstance(pool, SentinelConnectionPool) or time.monotonic() < self._ask_sentinel_at_s:
            return False
        try:
            has_moved = redis_channel.master_has_moved(pool)
        except RedisError:
            # The master can serve without its sentinels.
            self._ask_sentinel_at_s = time.monotonic() + _SPARE_FAILED_SENTINELS_S
            return False
        self._ask_sentinel_at_s = time.monotonic() + _ASK_SENTINEL_EVERY_S
        return has_moved

    def _reserve_memory(self, encoded_runs: _Numbered) -> int:
        """Return how many of the first runs may be pushed before Redis's memory is measured again."""
        is_current = time.monotonic() < self._measure_at_s
        if is_current and not self._memory.limit_bytes:
            return len(encoded_runs)
        totals = list(accumulate(stored_bytes(encoded.size_bytes) for _, encoded in encoded_runs))
        if not is_current or totals[0] > self._allowance_bytes:
            self._measure(totals[0])
        if fitting := bisect_right(totals, self._allowance_bytes):
            self._allowance_bytes -= totals[fitting - 1]
        return fitting

    def _measure(self, first_bytes: int) -> None:
        with self._channel.conn_or_acquire() as client:
            try:
                self._memory = Memory.from_info(client.info("memory"))
            except ResponseError:
                # This user may not ask, which `wheel check` reports.
                self._memory = Memory()
        self._allowance_bytes = self._memory.allowance_bytes(first_bytes)
        self._measure_at_s = time.monotonic() + _MEASUREMENT_LASTS_S

    def _top_up(self, encoded_runs: _Numbered, targets_of: TargetsOf) -> dict[int, str]:
        """Push only to lists that are short, so that a queue whose workers are slow holds up no other."""
        lengths: dict[bytes, int] = {}
        full: set[bytes] = set()
        chosen, unsent, added_bytes = [], dict[int, str](), 0
        for index, encoded in encoded_runs:
            cost_bytes = stored_bytes(encoded.size_bytes)
            targets = [one for each in encoded.messages for one in targets_of(each.address, each.priority)]
            keys = [target.key for target in targets if not target.is_topic]
            lengths |= {key: self._length(key) for key in keys if key not in lengths}
            if keys and not self._memory.can_ever_hold(cost_bytes):
                cause = (
                    f"it would take more than half of Redis's maxmemory ({self._memory.limit_bytes:,} bytes)."
                )
                unsent[index] = refusal(encoded.messages[0].address, cause)
            elif full.isdisjoint(keys) and all(
                self._memory.may_top_up(lengths[key], cost_bytes, added_bytes) for key in keys
            ):
                chosen.append((index, encoded))
                added_bytes += cost_bytes
                for key in keys:
                    lengths[key] += 1
            else:
                # Those behind it wait too, which keeps the order.
                full.update(keys)
                unsent[index] = _FULL
        return unsent | self._push(chosen, targets_of)

    def _length(self, key: bytes) -> int:
        with redis_channel.borrowed_connection(self._channel) as wire:
            wire.send_command("LLEN", key)
            try:
                return int(_refusing(wire.read_response))
            except RefusedError:
                return 0  # The push will be refused in the same way.

    def _push(self, encoded_runs: _Numbered, targets_of: TargetsOf) -> dict[int, str]:
        """Write all batches, then read all replies, and return the reason for each run that failed."""
        awaited: list[tuple[Target | None, _Numbered]] = []
        unsent: dict[int, str] = {}
        with redis_channel.borrowed_connection(self._channel) as wire:
            for batch in _batches(encoded_runs):
                envelopes = [envelope for _, encoded in batch for envelope in encoded.payloads]
                # What is pushed last to the head is taken first.
                if at_head := all(encoded.has_queued for _, encoded in batch):
                    envelopes.reverse()
                targets = self._writer.write(wire, envelopes, targets_of, now_us(), at_head)
                awaited += [(one, batch) for one in targets]
            for target, batch in awaited:
                try:
                    _refusing(wire.read_response)
                except (RefusedError, OutOfMemoryError) as error:
                    unsent |= {
                        index: refusal(message.address, error) if isinstance(error, RefusedError) else _FULL
                        for index, encoded in batch
                        for message in encoded.messages
                        if message.is_task and target in targets_of(message.address, message.priority)
                    }
        return unsent

    def _targets(self, address: Address, priority: int | None) -> list[Target]:
        channel, queues = self._channel, self._queues[address]
        if queues is None:
            topics = redis_channel.topic_keys(channel, address.exchange, address.routing_key)
            return [Target(topic, is_topic=True) for topic in topics]
        return [
            Target(
                redis_channel.list_key(channel, name, priority),
                expiry_commands=redis_channel.expiry_commands(channel, name),
            )
            for name in queues
        ]

    def _open_addresses(self, addresses: Iterable[Address]) -> dict[Address, str]:
        # Workers come and go, so bindings are read again for each batch, once for each exchange.
        self._queues.clear()
        self._bindings.clear()
        return super()._open_addresses(addresses)

    def _open_address(self, address: Address) -> None:
        super()._open_address(address)
        queues = self._look_up(address)
        if queues is not None and address.queue and address.queue not in queues:
            # Redis may have been emptied, while kombu remembers having made the binding.
            self._channel.state.clear()
            self._declared.clear()
            self._bindings.clear()
            super()._open_address(address)
            queues = self._look_up(address)
        if queues == []:
            if not self._channel.deadletter_queue:
                raise RefusedError("no queue is bound to it.")
            queues = [self._channel.deadletter_queue]
        self._queues[address] = queues

    def _look_up(self, address: Address) -> list[str] | None:
        """Return the queues that get a copy, or None for a fanout exchange."""
        exchange = address.exchange
        if not exchange:
            return [address.routing_key] if address.routing_key else []
        if exchange not in self._channel.state.exchanges:
            # Redis does not keep an exchange's type, and Celery declares nothing for a broadcast.
            for queue in list(self._app.amqp.queues.values()):
                if queue.exchange and queue.exchange.name == exchange:
                    self._declare_entity(queue.exchange)
        kind = self._channel.typeof(exchange)
        if kind.type == "fanout":
            return None
        if exchange not in self._bindings:
            self._bindings[exchange] = _refusing(self._channel.get_table, exchange)
        return sorted(kind.lookup(self._bindings[exchange], exchange, address.routing_key, None))

    def _declare_entity(self, entity: Any) -> None:
        _refusing(entity.declare, channel=self._channel)


def _batches(encoded_runs: _Numbered) -> Iterator[_Numbered]:
    start = size_bytes = 0
    for end, (_, encoded) in enumerate(encoded_runs, 1):
        size_bytes += encoded.size_bytes
        if size_bytes >= _BATCH_BYTES or end == len(encoded_runs):
            yield encoded_runs[start:end]
            start, size_bytes = end, 0


def _refusing(request: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Make a request, and raise `RefusedError` for an error that concerns one key and not the whole server."""
    try:
        return request(*args, **kwargs)
    except NotEquivalentError as error:
        raise RefusedError(error) from None
    except ResponseError as error:
        text = str(error)
        if "WRONGTYPE" in text or (isinstance(error, NoPermissionError) and "to access" in text):
            raise RefusedError(text) from None
        raise

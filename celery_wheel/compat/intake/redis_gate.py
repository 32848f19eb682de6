"""Fetches from Redis in batches, and acknowledges without waiting for a reply."""

import json
import logging
import time
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple
from uuid import uuid4

from kombu.transport import virtual
from kombu.utils import json as kombu_json
from kombu.utils import scheduling
from redis import ResponseError

from celery_wheel.compat.intake import redis_scripts
from celery_wheel.compat.intake.gate import Ask
from celery_wheel.compat.intake.redis_pipeline import Pipeline
from celery_wheel.compat.publishing.redis_channel import list_key

logger = logging.getLogger(__name__)

# A fetch ends with the message that takes it past this size.
_BATCH_BYTES = 1 << 20
_FIRST_LIST = 3
_UNINDEX_EVERY_S = 0.05
_PING_EVERY_S = 5.0
# Whether each of kombu's own strategies moves a queue to the back once it has given a message.
_ROTATES = {
    scheduling.round_robin_cycle: True,
    scheduling.priority_cycle: False,
    scheduling.sorted_cycle: False,
}


class _Source(NamedTuple):
    queue: str
    list_key: bytes


def allows_scripts(channel: Any) -> bool:
    """Whether Redis lets this user run Lua."""
    with channel.conn_or_acquire() as client:
        try:
            client.eval("return 1", 0)
        except ResponseError:
            return False
    return True


class RedisGate:
    """Takes what waits with one script, and leaves the waiting for more to kombu's BRPOP.

    An acknowledgement is never saved up: a killed worker would leave a task that had begun to be run again. With
    `flushes_later`, the caller calls `flush` in the turn of its loop in which Celery acknowledged.
    """

    def __init__(
        self,
        task_consumer: Any,
        helped: Collection[str],
        pipeline: Pipeline,
        flushes_later: bool,
        tag_prefix: str = "",
    ) -> None:
        self._consumer, self._helped, self._pipeline = task_consumer, helped, pipeline
        self._flushes_later, self._tag_prefix = flushes_later, tag_prefix
        self._channel = channel = task_consumer.channel
        self._qos, self._cycle, self._transport = channel.qos, channel._queue_cycle, channel.connection
        # Without `ack_emulation`, Redis keeps no record of a message that a worker has taken.
        self.can_fetch_ahead = self._records = bool(channel.ack_emulation)
        self._unacked = (self._key(channel.unacked_key), self._key(channel.unacked_index_key))
        self._sources = lru_cache(maxsize=1024)(self._sources_of)
        self._waiting_on: list[str] = []
        self._acknowledged: list[str] = []
        self._still_indexed: list[str] = []
        self._unindex_at_s = self._ping_at_s = 0.0
        pipeline.connect(channel.pool)

        self._queues_in_turn, self._cycle.consume = self._cycle.consume, lambda _count: self._waiting_on
        self._deliver_plainly, self._transport._deliver = self._transport._deliver, self._on_popped
        self._qos.can_consume = self._can_consume
        self._restore_plainly, self._qos.restore_unacked = self._qos.restore_unacked, self._restore_unacked
        if self._records:
            self._qos.ack = self._ack

    def admit(self, asks: Sequence[Ask]) -> None:
        self._waiting_on = []
        if not asks:
            return
        consumed = self._queues_in_turn(len(self._channel.active_queues))
        own = [queue for queue in consumed if queue not in self._helped]
        queues = [own if ask.queue is None else [q for q in consumed if q == ask.queue] for ask in asks]
        # The order of an application's own strategy is known only for the next message.
        has_known_order = type(self._cycle) in _ROTATES or len(own) < 2
        can_fetch = has_known_order and not self._channel._in_poll and self._pipeline.is_available
        count = self._fetch(asks, queues) if can_fetch else 0
        wanting = (queue for ask, its in zip(asks, queues, strict=True) if ask.up_to > count for queue in its)
        self._waiting_on = list(dict.fromkeys(wanting))
        if count:
            self._keep_alive()

    def queue_of(self, message: Any) -> str | None:
        source = getattr(message, "wheel_source", None)
        return source.queue if source else None

    def give_back(self, messages: Sequence[Any]) -> None:
        if self._records:
            self._queue_give_back((each.delivery_tag, each.wheel_source.list_key) for each in messages)
        else:
            for message in reversed(messages):
                self._pipeline.queue(("RPUSH", message.wheel_source.list_key, kombu_json.dumps(message._raw)))
        for message in messages:
            message._state = "REQUEUED"
            virtual.QoS.ack(self._qos, message.delivery_tag)
        self._pipeline.flush(confirm=True)

    def flush(self) -> None:
        entries, times = self._unacked
        if self._acknowledged:
            tags, self._acknowledged = self._acknowledged, []
            self._pipeline.queue(("HDEL", entries, *tags))
            self._still_indexed += tags
        # A time without an entry restores nothing, so these are removed in batches.
        if self._still_indexed and (now_s := time.monotonic()) >= self._unindex_at_s:
            tags, self._still_indexed, self._unindex_at_s = self._still_indexed, [], now_s + _UNINDEX_EVERY_S
            self._pipeline.queue(("ZREM", times, *tags))
        self._pipeline.flush()

    def close(self) -> None:
        self._waiting_on = []
        self._transport._deliver = self._deliver_plainly
        vars(self._qos).pop("ack", None)
        self._unindex_at_s = 0.0
        self.flush()
        self._pipeline.close()

    def _ack(self, tag: str) -> None:
        virtual.QoS.ack(self._qos, tag)
        self._acknowledged.append(tag)
        if not self._flushes_later:
            self.flush()

    def _restore_unacked(self, *args: Any, **options: Any) -> Any:
        """On losing Redis, Celery 5.7 may close a channel after its transport. Restoring would then end the worker."""
        return None if self._transport.client is None else self._restore_plainly(*args, **options)

    def _can_consume(self) -> bool:
        # A pop under way must be read, since its message exists only in the socket. So must a broadcast.
        return bool(self._waiting_on or self._channel._in_poll or self._channel.active_fanout_queues)

    def _keep_alive(self) -> None:
        """While the queues stay full no BRPOP is sent, and Redis may close its connection for being idle."""
        idle = self._channel.client.connection
        if idle and idle._sock and (now_s := time.monotonic()) >= self._ping_at_s:
            self._ping_at_s = now_s + _PING_EVERY_S
            idle.send_command("PING", check_health=False)
            idle.read_response()

    def _fetch(self, asks: Sequence[Ask], queues: Sequence[Sequence[str]]) -> int:
        sources: list[_Source] = []
        described = {}
        for queue in dict.fromkeys(queue for its in queues for queue in its):
            described[queue] = {"first_list": _FIRST_LIST + len(sources), "json": json.dumps(queue)}
            sources += self._sources(queue)
        batch = self._tag_prefix + uuid4().hex
        plan = {
            "batch": batch,
            "steps": len(self._channel.priority_steps),
            "bytes": _BATCH_BYTES,
            "records": self._records,
            "rotates": _ROTATES.get(type(self._cycle), False),
            "asks": [
                {"up_to": ask.up_to, "queues": [described[queue] for queue in its]}
                for ask, its in zip(asks, queues, strict=True)
            ],
        }
        keys = [*self._unacked, *(source.list_key for source in sources)]
        reply = self._pipeline.call(
            ("EVAL", redis_scripts.FETCH, len(keys), *keys, json.dumps(plan), time.time())
        )
        if reply is None:
            # The script may have run all the same. These are all the tags that it can have made.
            self._queue_give_back(
                (f"{batch}:{number}:{position}", source.list_key)
                for number in range(1, max(ask.up_to for ask in asks) + 1)
                for position, source in enumerate(sources, _FIRST_LIST)
            )
            self._pipeline.flush(confirm=True)
            return 0
        places, messages, start = json.loads(reply[0]), reply[1], 0
        for number, (position, end) in enumerate(places, 1):
            source = sources[position - _FIRST_LIST]
            self._cycle.rotate(source.queue)
            self._deliver(messages[start:end], f"{batch}:{number}:{position}", source)
            start = end
        return len(places)

    def _on_popped(self, payload: Any, queue: str) -> None:
        """Stands in for the transport's delivery, which also carries broadcasts and control commands."""
        if queue not in self._channel.active_queues:
            self._deliver_plainly(payload, queue)
            return
        self._waiting_on = []
        tag, raw = self._tag_prefix + uuid4().hex, kombu_json.dumps(payload).encode()
        if self._records:
            self._pipeline.queue(
                ("EVAL", redis_scripts.RECORD, 2, *self._unacked, tag, time.time(), raw, json.dumps(queue))
            )
            self._pipeline.flush(confirm=True)
        priority = payload.get("properties", {}).get("priority")
        self._deliver(raw, tag, _Source(queue, list_key(self._channel, queue, priority)))

    def _deliver(self, raw: bytes, tag: str, source: _Source) -> None:
        try:
            # kombu's reader differs only in restoring values that it marked with a type, and is much slower.
            payload = kombu_json.loads(raw) if b'"__type__"' in raw else json.loads(raw.decode())
            message = self._channel.Message(payload, channel=self._channel)
        except Exception as error:
            # Left in the record, it would stop every worker that tried to restore it.
            logger.error(
                "Dropped an item of queue %r that is no message (%r): %.200r", source.queue, error, raw
            )
            self._qos.ack(tag)
            return
        message.delivery_tag, message.wheel_source = tag, source
        virtual.QoS.append(self._qos, message, tag)
        self._consumer._receive_callback(message)

    def _queue_give_back(self, tags_and_lists: Iterable[tuple[str, bytes]]) -> None:
        positions: dict[bytes, int] = {}
        pairs: list[str | int] = []
        for tag, key in reversed(list(tags_and_lists)):
            pairs += tag, positions.setdefault(key, _FIRST_LIST + len(positions))
        keys = [*self._unacked, *positions]
        self._pipeline.queue(("EVAL", redis_scripts.GIVE_BACK, len(keys), *keys, *pairs))

    def _sources_of(self, queue: str) -> list[_Source]:
        channel = self._channel
        return [_Source(queue, self._key(channel._q_for_pri(queue, step))) for step in channel.priority_steps]

    def _key(self, name: str) -> bytes:
        return f"{self._channel.global_keyprefix}{name}".encode()

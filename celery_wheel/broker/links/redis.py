"""Publish to Redis with one LPUSH for many messages, writing the bytes that kombu would.

Keys, topics and bindings are asked of kombu's channel, in part through private methods.
tests/integration/broker/test_redis.py compares the outcome with kombu's own.
"""

import json
from binascii import b2a_base64
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, ClassVar, NamedTuple
from uuid import uuid4

from kombu.transport.virtual import NotEquivalentError
from redis.exceptions import NoPermissionError, ResponseError

from celery_wheel.broker.address import Address
from celery_wheel.broker.links.link import Link, Parcel, RefusedError, now_us, refusal
from celery_wheel.broker.message import Message
from celery_wheel.compat.publishing import redis_channel

# Redis stores one batch while the next is put together, and other clients get their turn in between.
_BATCH = 500
# The socket's timeout applies to each write as a whole.
_WRITE_BYTES = 1 << 20
_TAG_AND_END_BYTES = len(f'{uuid4()}"}}}}')

# kombu's JSON envelope, cut where the time to live and the delivery tag go: (message, before, between).
_Envelope = tuple[Message, bytes, bytes]


class _Target(NamedTuple):
    """A list to push to, or a topic to publish on."""

    key: bytes
    is_topic: bool = False
    expiry_commands: tuple[tuple[str, bytes, int], ...] = ()


class RedisLink(Link[_Envelope]):
    # A write that timed out may have happened, so only the caller may repeat it.
    transport_options: ClassVar[dict[str, Any]] = {"retry_on_timeout": False}

    def __init__(self, app: Any, connect: Callable[[], Any]) -> None:
        super().__init__(app, connect)
        self._channel = self._connection.default_channel
        self._queues: dict[Address, list[str] | None] = {}
        self._bindings: dict[str, Any] = {}
        # Tags are given on sending: a worker confuses two copies of a parcel if they share one.
        self._tag_start = str(uuid4())[:24].encode()
        self._tag_numbers = count()

    @staticmethod
    def encode(message: Message) -> _Envelope:
        content, delivery = _shared_parts(
            message.address, message.content_type, message.content_encoding, message.priority
        )
        properties = message.properties_json
        before = b'{"body": "%b", %b, "headers": %b, "properties": %b%b' % (
            b2a_base64(message.body, newline=False),
            content,
            message.headers_json,
            properties[:-1],
            b"" if properties == b"{}" else b", ",
        )
        return message, before, delivery

    def send(self, parcels: Sequence[Parcel]) -> dict[int, str]:
        outgoing, refused = self._admit(parcels)
        targets = lru_cache(maxsize=None)(self._targets)
        with redis_channel.borrowed_connection(self._channel) as wire:
            awaited: list[_Target | None] = []
            for start in range(0, len(outgoing), _BATCH):
                batch = self._sort(outgoing[start : start + _BATCH], targets)
                awaited += _write(wire, batch)
            errors = {number: error for number in range(len(awaited)) if (error := _read(wire))}
        failed = {awaited[number]: error for number, error in errors.items()}
        for index, (message, _, _) in outgoing if failed else ():
            for target in targets(message.address, message.priority):
                if target in failed and message.is_task:
                    refused[index] = refusal(message.address, failed[target])
        return refused

    def ping(self) -> None:
        with self._channel.conn_or_acquire() as client:
            client.ping()

    def _sort(
        self, batch: list[tuple[int, _Envelope]], targets: Callable[[Address, int | None], list[_Target]]
    ) -> dict[_Target, list[bytes]]:
        """Finish each envelope as a bulk string of Redis's protocol, and file it under its targets."""
        values = defaultdict(list)
        sent_us, tag_start, numbers = now_us(), self._tag_start, self._tag_numbers
        for _, (message, before, between) in batch:
            if (ttl_ms := message.ttl_ms_at(sent_us)) is not None:
                between = b'"expiration": "%d", %b' % (ttl_ms, between)
            size = len(before) + len(between) + _TAG_AND_END_BYTES
            for target in targets(message.address, message.priority):
                values[target].append(
                    b'$%d\r\n%b%b%b%012x"}}\r\n' % (size, before, between, tag_start, next(numbers))
                )
        return values

    def _targets(self, address: Address, priority: int | None) -> list[_Target]:
        channel, queues = self._channel, self._queues[address]
        if queues is None:
            topics = redis_channel.topic_keys(channel, address.exchange, address.routing_key)
            return [_Target(topic, is_topic=True) for topic in topics]
        return [
            _Target(
                redis_channel.list_key(channel, name, priority),
                False,
                redis_channel.expiry_commands(channel, name),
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
        """The queues that get a copy, or None for a fanout exchange."""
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


@lru_cache(maxsize=4096)
def _shared_parts(
    address: Address, content_type: str, content_encoding: str | None, priority: int | None
) -> tuple[bytes, bytes]:
    content = {"content-encoding": content_encoding, "content-type": content_type}
    delivery = {
        "delivery_info": {"exchange": address.exchange, "routing_key": address.routing_key},
        "priority": priority or 0,
        "body_encoding": "base64",
        "delivery_tag": "",
    }
    return json.dumps(content)[1:-1].encode(), json.dumps(delivery)[1:-2].encode()


def _write(wire: Any, batch: dict[_Target, list[bytes]]) -> list[_Target | None]:
    """Send the batch, and say for each reply to come which target it is about."""
    pieces: list[bytes] = []
    awaited: list[_Target | None] = []
    for target, values in batch.items():
        key = b"$%d\r\n%b\r\n" % (len(target.key), target.key)
        if target.is_topic:
            pieces += [b"*3\r\n$7\r\nPUBLISH\r\n" + key + value for value in values]
            awaited += [target] * len(values)
        else:
            pieces += [b"*%d\r\n$5\r\nLPUSH\r\n%b" % (len(values) + 2, key), *values]
            pieces += wire.pack_commands(target.expiry_commands)
            awaited += [target] + [None] * len(target.expiry_commands)
    data = memoryview(b"".join(pieces))
    writes = [data[start : start + _WRITE_BYTES] for start in range(0, len(data), _WRITE_BYTES)]
    # A health check would read one of the replies that are still to come.
    wire.send_packed_command(writes, check_health=False)
    return awaited


def _read(wire: Any) -> RefusedError | None:
    try:
        _refusing(wire.read_response)
    except RefusedError as error:
        return error
    return None


def _refusing(request: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tell errors that concern one key from those of the server, such as being full or read-only."""
    try:
        return request(*args, **kwargs)
    except NotEquivalentError as error:
        raise RefusedError(error) from None
    except ResponseError as error:
        text = str(error)
        if "WRONGTYPE" in text or (isinstance(error, NoPermissionError) and "to access" in text):
            raise RefusedError(text) from None
        raise

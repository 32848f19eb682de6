"""Publish to RabbitMQ in a stream, and collect the confirms as they come.

Frames are written straight to py-amqp's socket, on a connection that nothing else uses.
"""

import selectors
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from amqp.exceptions import ChannelError, FrameSyntaxError, InvalidCommand, PreconditionFailed
from kombu import Exchange, Queue

from celery_wheel.broker.address import Address
from celery_wheel.broker.links import amqp_frames as frames
from celery_wheel.broker.links.amqp_frames import Frames
from celery_wheel.broker.links.link import TIMEOUT_S, Link, Parcel, RefusedError, now_us, refusal

_WRITE_BYTES = 1 << 16
# Bounds how long the broker can be busy without answering, and how much a failure leaves in doubt.
_MAX_UNCONFIRMED = 4000
# A body this large may be over the broker's limit, which cannot be asked for.
_LARGE_BYTES = 1 << 20
_UNROUTABLE = "no queue is bound to it."


class _Confirms:
    """What became of the messages of one stream, by their position in it."""

    def __init__(self, stream: Sequence[Frames], first_tag: int) -> None:
        self._stream = stream
        self._first_tag = first_tag
        self._lowest_open = 0
        self._returnable: dict[object, deque[int]] = defaultdict(deque)
        self.settled: set[int] = set()
        self.causes: dict[int, str] = {}

    def on_ack(self, tag: int, multiple: bool) -> None:
        self.settled.update(self._positions(tag, multiple))

    def on_nack(self, tag: int, multiple: bool) -> None:
        for position in self._positions(tag, multiple):
            if position not in self.settled:
                self.settled.add(position)
                self.causes[position] = "the queue is full, or has failed."

    def on_return(self, _error: Exception, exchange: str, routing_key: str, returned: Any) -> None:
        # A return carries no tag. It comes before its ack, and in the order of publishing.
        if not self._returnable:
            for position, each in enumerate(self._stream):
                address = each.message.address
                self._returnable[address.exchange, address.routing_key, each.correlation_id].append(position)
        candidates = self._returnable[exchange, routing_key, returned.properties.get("correlation_id")]
        while (position := candidates.popleft()) in self.settled:
            pass
        self.causes[position] = _UNROUTABLE

    def _positions(self, tag: int, multiple: bool) -> range:
        last = tag - self._first_tag
        if not multiple:
            return range(last, last + 1)
        first, self._lowest_open = self._lowest_open, max(self._lowest_open, last + 1)
        return range(first, last + 1)


class AmqpLink(Link[Frames]):
    transport_options: ClassVar[dict[str, Any]] = {"confirm_publish": False}
    encode = staticmethod(frames.encode)

    def __init__(self, app: Any, connect: Callable[[], Any]) -> None:
        super().__init__(app, connect)
        self._start()

    def _start(self) -> None:
        self._amqp = self._connection.connection
        self._amqp.sock.settimeout(TIMEOUT_S)
        self._channel = self._amqp.channel(frames.CHANNEL)
        # A failed declaration closes its channel, which would restart the numbering of confirms.
        self._declaring = self._amqp.channel(frames.CHANNEL + 1)
        self._exchanges: set[str] = set()
        self._select_confirms()
        self._incoming = selectors.DefaultSelector()
        self._incoming.register(self._amqp.sock, selectors.EVENT_READ)

    def _select_confirms(self) -> None:
        self._channel.confirm_select()
        self._next_tag = 1

    def send(self, parcels: Sequence[Parcel]) -> dict[int, str]:
        outgoing, refused = self._admit(parcels)
        stream = [each for _, each in outgoing]
        causes = self._publish(stream)
        if returned := sorted(position for position, cause in causes.items() if cause == _UNROUTABLE):
            # Their queue may have been deleted, or have expired, since it was declared.
            self._declared.clear()
            self._open_addresses({stream[position].message.address for position in returned})
            again = self._publish([stream[position] for position in returned])
            for position in returned:
                del causes[position]
            causes |= {returned[place]: cause for place, cause in again.items()}
        for position, cause in causes.items():
            index, each = outgoing[position]
            if each.message.is_task:
                refused[index] = refusal(each.message.address, cause)
        return refused

    def ping(self) -> None:
        self._declaring.basic_qos(0, 0, False)

    def is_stale(self) -> bool:
        try:
            self._read_what_has_come()
        except Exception:
            return True
        return False

    def close(self) -> None:
        # Everything was confirmed or given up, and a frozen broker would not answer a goodbye.
        self._incoming.close()
        self._connection.collect()

    def _publish(self, stream: Sequence[Frames]) -> dict[int, str]:
        """Return the cause for each position that was refused.

        RabbitMQ refuses some messages by closing the channel, which leaves those before them in doubt. So one
        that could be refused in that way travels alone.
        """
        causes: dict[int, str] = {}
        start = 0
        for position, each in enumerate(stream):
            oversized = each.header_bytes > self._amqp.frame_max
            if oversized or each.claims_user or len(each.body) > _LARGE_BYTES:
                causes |= self._publish_together(stream, range(start, position))
                if oversized:
                    causes[position] = f"its headers are over {self._amqp.frame_max} bytes."
                else:
                    causes |= self._publish_together(stream, [position])
                start = position + 1
        return causes | self._publish_together(stream, range(start, len(stream)))

    def _publish_together(self, stream: Sequence[Frames], positions: Sequence[int]) -> dict[int, str]:
        chosen = [stream[position] for position in positions]
        confirms = _Confirms(chosen, self._next_tag)
        causes: dict[int, str] = {}
        try:
            self._stream(chosen, confirms)
        except ChannelError as error:
            self._select_confirms()
            if len(positions) == 1:
                return {positions[0]: str(error)}
            # The error does not say which message it was. Any that arrived unconfirmed now arrive twice.
            for place, position in enumerate(positions):
                if place not in confirms.settled and place not in confirms.causes:
                    causes |= self._publish_together(stream, [position])
        return causes | {positions[place]: cause for place, cause in confirms.causes.items()}

    def _stream(self, chosen: Sequence[Frames], confirms: _Confirms) -> None:
        self._channel.events.update(
            basic_ack={confirms.on_ack}, basic_nack={confirms.on_nack}, basic_return={confirms.on_return}
        )
        written = 0
        while written < len(chosen):
            data, sent_us = bytearray(), now_us()
            while written < len(chosen) and len(data) < _WRITE_BYTES:
                data += chosen[written].finish(sent_us)
                written += 1
            self._amqp.transport.write(bytes(data))
            self._read_what_has_come()
            while written - len(confirms.settled) > _MAX_UNCONFIRMED:
                self._amqp.drain_events(TIMEOUT_S)
        while len(confirms.settled) < written:
            self._amqp.drain_events(TIMEOUT_S)
        self._next_tag += written

    def _read_what_has_come(self) -> None:
        while self._incoming.select(0):
            self._amqp.blocking_read(TIMEOUT_S)

    def _open_addresses(self, addresses: Iterable[Address]) -> dict[Address, str]:
        self._exchanges.clear()
        return super()._open_addresses(addresses)

    def _open_address(self, address: Address) -> None:
        super()._open_address(address)
        if not address.exchange or address.exchange in self._exchanges:
            return
        # Publishing to a missing exchange would close the channel, so each batch looks first.
        existing = Exchange(address.exchange, passive=True)
        try:
            self._declare_entity(existing)
        except RefusedError:
            self._declared.discard(address.declare_key)
            super()._open_address(address)
            self._declare_entity(existing)
        self._exchanges.add(address.exchange)

    def _declare_entity(self, entity: Any) -> None:
        try:
            _declare(entity, self._declaring)
        except (ChannelError, FrameSyntaxError) as error:
            raise RefusedError(error) from None
        except InvalidCommand as error:
            # RabbitMQ answers an unknown type of exchange by closing the whole connection.
            self.close()
            self._connection = self._connect()
            self._start()
            raise RefusedError(error) from None


def _declare(entity: Any, channel: Any) -> None:
    try:
        entity.declare(channel=channel)
    except PreconditionFailed as error:
        if not isinstance(entity, Queue) or "x-max-priority" not in str(error):
            raise
        # A queue's priorities are fixed when it is made. It takes messages all the same.
        if entity.exchange and entity.exchange.name:
            entity.queue_bind(channel=channel)
        for binding in entity.bindings:
            binding.declare(channel)
            binding.bind(entity, channel=channel)

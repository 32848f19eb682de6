"""Publishes to RabbitMQ in a stream, and collects the confirms while later messages are still being written."""

import re
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from amqp.exceptions import (
    AccessRefused,
    ChannelError,
    FrameSyntaxError,
    InvalidCommand,
    PreconditionFailed,
)
from kombu import Exchange, Queue

from celery_wheel.broker.address import Address
from celery_wheel.broker.links import amqp_frames as frames
from celery_wheel.broker.links.amqp_frames import Frames
from celery_wheel.broker.links.link import (
    EncodedMessages,
    Link,
    Patience,
    Postponed,
    RefusedError,
    now_us,
    refusal,
)
from celery_wheel.compat.publishing.amqp_connection import BLOCKED, AmqpSocket, BlockedError

_WRITE_BYTES = 1 << 18
# Bounds how long the broker can be busy without answering, and how much a failure leaves in doubt.
_MAX_UNCONFIRMED = 4000
# The broker's limit on a body cannot be asked for, and is taken to be at least this.
_SURELY_ALLOWED_BYTES = 1 << 16
_UNROUTABLE = "no queue is bound to it."
_NACKED = "the queue is full, or has failed."
_OTHER_KIND_OF_QUEUE = re.compile("inequivalent arg 'x-(max-priority|queue-type)'")


class _Confirms:
    """Collects what became of the messages of one stream, by their position in it."""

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
                self.causes[position] = _NACKED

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


class AmqpLink(Link):
    """A link to RabbitMQ. A message counts as sent only once it is confirmed, whatever the app has set."""

    transport_options: ClassVar[dict[str, Any]] = {"confirm_publish": False}
    encode = staticmethod(frames.encode)

    def __init__(self, app: Any, patience: Patience) -> None:
        super().__init__(app, patience)
        self._accepted_rights: set[object] = set()
        self._accepted_bytes = _SURELY_ALLOWED_BYTES
        self._gave_up_in_alarm = False
        self._start()

    def _start(self) -> None:
        self._amqp = self._connection.connection
        self._socket = AmqpSocket(self._amqp, self._patience.timeout_s, self._patience.waits_out_alarms)
        self._channel = self._amqp.channel(frames.CHANNEL)
        # A failed declaration closes its channel, which would restart the numbering of confirms.
        self._declaring = self._amqp.channel(frames.CHANNEL + 1)
        self._exchanges: set[str] = set()
        self._select_confirms()

    def _select_confirms(self) -> None:
        self._channel.confirm_select()
        self._next_tag = 1

    @property
    def blocked_reason(self) -> str | None:
        return BLOCKED if self._socket.is_blocked else None

    @property
    def since_blocked_s(self) -> float:
        return 0.0 if self._socket.is_blocked else time.monotonic() - self._socket.unblocked_at_s

    def send(self, encoded_runs: Sequence[EncodedMessages]) -> dict[int, str]:
        if not self._socket.is_blocked:
            try:
                return self._send(encoded_runs)
            except BlockedError:
                # The connection is kept to hear when the alarm ends. A new one would leave more copies behind.
                self._gave_up_in_alarm = True
        return dict.fromkeys(range(len(encoded_runs)), Postponed(BLOCKED))

    def _send(self, encoded_runs: Sequence[EncodedMessages]) -> dict[int, str]:
        admitted, refused = self._admit(encoded_runs)
        outgoing = [(index, each) for index, encoded in admitted for each in encoded.payloads]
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

    def warm(self, encoded_runs: Sequence[EncodedMessages]) -> None:
        # RabbitMQ reads no request from a connection that it blocks.
        if not self._socket.is_blocked:
            super().warm(encoded_runs)

    def ping(self) -> None:
        if not self._socket.is_blocked:
            self._declaring.basic_qos(0, 0, False)

    def is_stale(self) -> bool:
        try:
            self._socket.read_available()
        except Exception:
            return True
        return self._gave_up_in_alarm and not self._socket.is_blocked

    def close(self) -> None:
        # Everything was confirmed or given up, and a frozen broker would not answer a goodbye.
        self._socket.close()
        self._connection.collect()

    def _publish(self, stream: Sequence[Frames]) -> dict[int, str]:
        """Publish the stream, and return the cause for each position that was refused.

        RabbitMQ refuses some messages by closing the channel, which leaves those before them in doubt. So a
        message travels alone if it is larger, or needs other rights, than any that the broker has accepted.
        """
        causes: dict[int, str] = {}
        start, frame_max = 0, self._amqp.frame_max
        for position, each in enumerate(stream):
            is_usual = each.rights in self._accepted_rights and len(each.body) <= self._accepted_bytes
            if is_usual and each.header_bytes <= frame_max:
                continue
            causes |= self._publish_together(stream, range(start, position))
            start = position + 1
            if each.header_bytes > frame_max:
                causes[position] = f"its headers are over {frame_max} bytes."
                continue
            causes |= self._publish_together(stream, [position])
            if causes.get(position) in (None, _UNROUTABLE, _NACKED):
                self._accepted_rights.add(each.rights)
                self._accepted_bytes = max(self._accepted_bytes, len(each.body))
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
            self._socket.write(bytes(data))
            self._socket.read_available()
            while written - len(confirms.settled) > _MAX_UNCONFIRMED:
                self._socket.read()
        while len(confirms.settled) < written:
            self._socket.read()
        self._next_tag += written

    def _open_addresses(self, addresses: Iterable[Address]) -> dict[Address, str]:
        self._exchanges.clear()
        return super()._open_addresses(addresses)

    def _open_address(self, address: Address) -> None:
        super()._open_address(address)
        if not address.exchange or address.exchange in self._exchanges:
            return
        # Publishing to a missing exchange would close the channel, so each batch looks first.
        if not self._may_exist(address.exchange):
            self._declared.discard(address.declare_key)
            super()._open_address(address)
            self._declare_entity(Exchange(address.exchange, passive=True))
        self._exchanges.add(address.exchange)

    def _may_exist(self, exchange: str) -> bool:
        try:
            self._declaring.exchange_declare(exchange, "direct", passive=True)
        except ChannelError as error:
            # A user may have the right to publish to an exchange, and none to ask after it.
            return isinstance(error, AccessRefused)
        return True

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
        if not isinstance(entity, Queue) or not _OTHER_KIND_OF_QUEUE.search(str(error)):
            raise
        # A queue's type and priorities are fixed when it is made. It takes messages all the same.
        if entity.exchange and entity.exchange.name:
            entity.queue_bind(channel=channel)
        for binding in entity.bindings:
            binding.declare(channel)
            binding.bind(entity, channel=channel)

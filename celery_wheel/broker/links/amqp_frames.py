"""Encodes a message as the AMQP 0-9-1 frames that publish it, ahead of its time.

py-amqp encodes as it sends, and takes longer over it than RabbitMQ takes to store the message.
The benchmark `publishing` times both ways.
"""

from functools import lru_cache
from struct import Struct
from struct import error as StructError
from typing import NamedTuple

from amqp import Message as AmqpMessage
from amqp.exceptions import FrameSyntaxError
from amqp.serialization import dumps

from celery_wheel.base.errors import InvalidError
from celery_wheel.broker.address import Address
from celery_wheel.broker.message import Message

CHANNEL = 1
PROPERTIES = frozenset(name for name, _ in AmqpMessage.PROPERTIES)

_METHOD, _HEADER, _BODY = 1, 2, 3
_BASIC, _PUBLISH = 60, 40
_frame_start = Struct(">BHI").pack
_header_start = Struct(">HHQH").pack
# Frames are made before the connection is, so they keep to the size that every broker has to accept.
_BODY_FRAME_BYTES = 4096 - 8
# RabbitMQ closes the channel over a longer time to live. The worker still checks `expires`.
_MAX_TTL_MS = 2**32 - 1

_FIELDS = [(name, kind, 1 << (15 - place)) for place, (name, kind) in enumerate(AmqpMessage.PROPERTIES)]
_TTL_PLACE = [name for name, _, _ in _FIELDS].index("expiration")
_TTL_FLAG = _FIELDS[_TTL_PLACE][2]


class Frames(NamedTuple):
    """A message's frames, but for the time to live, which is known only on sending."""

    message: Message
    method: bytes
    flags: int
    before_ttl: bytes
    after_ttl: bytes
    body: bytes
    correlation_id: str | None
    rights: tuple[str, str]
    """The exchange, and the properties and headers that RabbitMQ checks before it takes a message."""

    @property
    def header_bytes(self) -> int:
        """An upper bound on the size of the header frame, which cannot be split."""
        return len(self.before_ttl) + len(self.after_ttl) + 40

    def finish(self, now_us: int) -> bytes:
        """Return the bytes that publish the message at this time."""
        message, flags, ttl = self.message, self.flags, b""
        ttl_ms = message.ttl_ms_at(now_us)
        if ttl_ms is not None and ttl_ms <= _MAX_TTL_MS:
            digits = b"%d" % ttl_ms
            flags, ttl = flags | _TTL_FLAG, b"%c%b" % (len(digits), digits)
        header = _header_start(_BASIC, 0, len(message.body), flags) + self.before_ttl + ttl + self.after_ttl
        return self.method + _frame(_HEADER, header) + self.body


def encode(message: Message) -> Frames:
    """Encode the message, or raise `InvalidError` if AMQP cannot carry it."""
    try:
        values = message.properties
        values["content_type"] = message.content_type
        values["content_encoding"] = message.content_encoding
        values["application_headers"] = headers = message.headers
        checked = [values.get("user_id"), headers.get("CC"), headers.get("BCC")]
        values["priority"] = message.priority
        before = [field for field in _FIELDS[:_TTL_PLACE] if values.get(field[0]) is not None]
        after = [field for field in _FIELDS[_TTL_PLACE + 1 :] if values.get(field[0]) is not None]
        body = message.body
        return Frames(
            message,
            # Nobody need be listening for events, but a task that reaches no queue must come back.
            _method(message.address, mandatory=message.is_task),
            sum(flag for _, _, flag in before + after),
            dumps([kind for _, kind, _ in before], [values[name] for name, _, _ in before]),
            dumps([kind for _, kind, _ in after], [values[name] for name, _, _ in after]) if after else b"",
            b"".join(
                _frame(_BODY, body[start : start + _BODY_FRAME_BYTES])
                for start in range(0, len(body), _BODY_FRAME_BYTES)
            ),
            values.get("correlation_id"),
            (message.address.exchange, repr(checked) if checked != [None] * 3 else ""),
        )
    except (FrameSyntaxError, StructError, TypeError, ValueError) as error:
        # amqp's text goes on to quote the value, which may be secret.
        cause = str(error).partition(" [value")[0]
        raise InvalidError(
            f"AMQP cannot carry a header, option or routing key of {message.task_name}: {cause}. Keep names "
            "under 256 bytes and priorities from 0 to 255, and pass UUIDs and dates as text.",
            "headers",
        ) from None


def check(message: Message) -> None:
    """Raise now what `encode` would raise later, taking its time only if the message is unusual."""
    typed = b'"__type__"' in message.headers_json or b'"__type__"' in message.properties_json
    if typed or not 0 <= (message.priority or 0) <= 255 or len(message.address.routing_key) > 63:
        encode(message)


@lru_cache(maxsize=4096)
def _method(address: Address, mandatory: bool) -> bytes:
    arguments = (_BASIC, _PUBLISH, 0, address.exchange, address.routing_key, mandatory, False)
    return _frame(_METHOD, dumps("BBBssbb", arguments))


def _frame(kind: int, payload: bytes) -> bytes:
    return b"%b%b\xce" % (_frame_start(kind, CHANNEL, len(payload)), payload)

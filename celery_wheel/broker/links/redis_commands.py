"""Turns messages into the bytes that kombu would store, and those into commands of Redis's protocol."""

import json
from binascii import b2a_base64
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple
from uuid import uuid4

from celery_wheel.broker.address import Address
from celery_wheel.broker.message import Message

# The socket's timeout applies to each write as a whole.
_WRITE_BYTES = 1 << 20
_TAG_AND_END_BYTES = len(f'{uuid4()}"}}}}')
_PIECES_PER_VALUE = 3


class Envelope(NamedTuple):
    """kombu's JSON envelope, cut where the time to live and the delivery tag go."""

    message: Message
    before_ttl: bytes
    before_tag: bytes


class Target(NamedTuple):
    """A list to push to, or a topic to publish on."""

    key: bytes
    is_topic: bool = False
    expiry_commands: tuple[tuple[str, bytes, int], ...] = ()


TargetsOf = Callable[[Address, int | None], list[Target]]
"""Gives the targets of a message from its address and priority."""


def encode(message: Message) -> Envelope:
    """Build all of the envelope that is known before sending."""
    content, delivery = _shared_parts(
        message.address, message.content_type, message.content_encoding, message.priority
    )
    properties = message.properties_json
    before_ttl = b'{"body": "%b", %b, "headers": %b, "properties": %b%b' % (
        b2a_base64(message.body, newline=False),
        content,
        message.headers_json,
        properties[:-1],
        b"" if properties == b"{}" else b", ",
    )
    return Envelope(message, before_ttl, delivery)


class CommandWriter:
    """Writes batches of envelopes with one LPUSH for each list, copying each body only once.

    It gives the delivery tags, because a worker would confuse two sendings of a message that shared one.
    """

    def __init__(self) -> None:
        self._tag_start = str(uuid4())[:24].encode()
        self._tag_numbers = count()

    def write(
        self,
        wire: Any,
        envelopes: Iterable[Envelope],
        targets_of: TargetsOf,
        now_us: int,
        at_head: bool = False,
    ) -> list[Target | None]:
        """Send the commands, and return the target of each reply to come, or None where it does not matter."""
        pieces: list[bytes] = []
        awaited: list[Target | None] = []
        for target, values in self._values(envelopes, targets_of, now_us).items():
            key = b"$%d\r\n%b\r\n" % (len(target.key), target.key)
            if target.is_topic:
                for start in range(0, len(values), _PIECES_PER_VALUE):
                    pieces += (b"*3\r\n$7\r\nPUBLISH\r\n", key, *values[start : start + _PIECES_PER_VALUE])
                    awaited.append(target)
            else:
                command = b"RPUSH" if at_head else b"LPUSH"
                pieces += (
                    b"*%d\r\n$5\r\n%b\r\n" % (len(values) // _PIECES_PER_VALUE + 2, command),
                    key,
                    *values,
                )
                pieces += wire.pack_commands(target.expiry_commands)
                awaited += [target] + [None] * len(target.expiry_commands)
        data = memoryview(b"".join(pieces))
        writes = [data[start : start + _WRITE_BYTES] for start in range(0, len(data), _WRITE_BYTES)]
        # A health check would read one of the replies that are still to come.
        wire.send_packed_command(writes, check_health=False)
        return awaited

    def _values(
        self, envelopes: Iterable[Envelope], targets_of: TargetsOf, now_us: int
    ) -> dict[Target, list[bytes]]:
        """Finish each envelope as the pieces of a bulk string, and file them under its targets."""
        values: dict[Target, list[bytes]] = defaultdict(list)
        tag_start, numbers = self._tag_start, self._tag_numbers
        for message, before_ttl, middle in envelopes:
            if (ttl_ms := message.ttl_ms_at(now_us)) is not None:
                middle = b'"expiration": "%d", %b' % (ttl_ms, middle)
            size = b"$%d\r\n" % (len(before_ttl) + len(middle) + _TAG_AND_END_BYTES)
            for target in targets_of(message.address, message.priority):
                values[target] += (size, before_ttl, b'%b%b%012x"}}\r\n' % (middle, tag_start, next(numbers)))
        return values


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

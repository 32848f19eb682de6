"""A finished message, and the form in which it is stored.

Headers and properties are kept as the JSON that kombu writes to Redis. Storing a message, adding a header and
relaying it are then joins of bytes, where parsing and writing that JSON would cost more than all the rest.
"""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from functools import cache
from json import JSONDecoder
from json.encoder import encode_basestring_ascii
from operator import attrgetter
from typing import Any, NamedTuple

from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu import compression, serialization
from kombu.utils.json import JSONEncoder, object_hook

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_us
from celery_wheel.broker import delivery as deliveries
from celery_wheel.broker.address import Address, parse_address
from celery_wheel.broker.packing import pack, unpack

# Each transport writes these afresh whenever a message is sent.
_TRANSPORT_PROPERTIES = frozenset(
    ("body_encoding", "delivery_info", "delivery_tag", "expiration", "priority")
)

# The last fields of `Message`, in the order in which they are stored.
_short_fields = attrgetter(
    "content_type", "content_encoding", "priority", "ttl_ms", "task_id", "task_name", "eta_us", "expires_us"
)
_new = tuple.__new__
_encode: Callable[[object], str] = JSONEncoder().encode
_decode = JSONDecoder(object_hook=object_hook).raw_decode


class Message(NamedTuple):
    """A message as a producer hands it to the broker. A named tuple is built faster than a frozen dataclass."""

    address: Address
    headers_json: bytes
    properties_json: bytes
    body: bytes
    """The body, serialized, signed and compressed as the task asked. Sending never decodes it."""
    content_type: str
    content_encoding: str | None
    priority: int | None
    ttl_ms: int | None
    """The broker's time to live as it was built. With `expires_us`, it is worked out again on sending."""
    task_id: str | None
    task_name: str | None
    eta_us: int | None
    expires_us: int | None

    @classmethod
    def build(
        cls,
        address: Address,
        *,
        body: bytes | str,
        content_type: str,
        content_encoding: str | None,
        priority: int | None,
        headers: Mapping[str, Any],
        properties: Mapping[str, Any],
        payload: object = None,
    ) -> "Message":
        """Make a message from kombu's parts, or raise `InvalidError` for one that cannot be stored.

        `payload` is the body before serializing, where protocol 1 keeps what protocol 2 has in headers.
        """
        task: Mapping[str, Any] = headers
        if "task" not in headers:
            task = payload if isinstance(payload, dict) and "task" in payload else {}
        if isinstance(body, str):
            body = body.encode(content_encoding if content_encoding not in (None, "binary") else "utf-8")
        ttl_ms = properties.get("expiration")
        if not _TRANSPORT_PROPERTIES.isdisjoint(properties):
            properties = {k: v for k, v in properties.items() if k not in _TRANSPORT_PROPERTIES}
        return cls(
            address,
            _to_json(headers, "header"),
            _to_json(properties, "option"),
            body,
            content_type,
            content_encoding,
            _checked_priority(priority),
            None if ttl_ms is None else int(ttl_ms),
            str(task.get("id")) if task else None,
            task.get("task"),
            _instant_us(task.get("eta"), "eta"),
            _instant_us(task.get("expires"), "expires"),
        )

    @classmethod
    def from_delivery(cls, delivery: Any, app: Any) -> "Message":
        """Copy a message that a worker received, addressed to the one queue that it came from.

        Raises `InvalidError` if that queue cannot be told, or is a broadcast queue: the worker must keep it.
        """
        body, headers = deliveries.body_as_sent(delivery), deliveries.headers_as_sent(delivery)
        return cls.build(
            deliveries.source_queue(delivery, app.amqp.queues),
            body=body,
            content_type=delivery.content_type,
            content_encoding=delivery.content_encoding,
            priority=delivery.properties.get("priority"),
            headers=headers,
            properties=deliveries.properties_as_sent(delivery),
            payload=None if "task" in headers else delivery.payload,
        )

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Message":
        """Read what `to_bytes` wrote, or raise `InvalidError`."""
        address, fields, headers, properties, body = unpack(stored).split(b"\n", 4)
        return _new(cls, (parse_address(address), headers, properties, body, *_decode(fields.decode())[0]))

    def to_bytes(self) -> bytes:
        """Return the stored form: lines for the address, the short fields, headers, properties and body."""
        fields = _encode(_short_fields(self)).encode()
        return pack(
            b"\n".join((self.address.encoded, fields, self.headers_json, self.properties_json, self.body))
        )

    @property
    def is_task(self) -> bool:
        """Whether it is a task, and not an event such as `task-sent`."""
        return self.task_name is not None

    @property
    def size_bytes(self) -> int:
        """The size of the body, headers and properties together."""
        return len(self.body) + len(self.headers_json) + len(self.properties_json)

    @property
    def queue(self) -> str | None:
        """The queue that the sender had in mind."""
        return self.address.queue

    @property
    def headers(self) -> dict[str, Any]:
        """A copy of the headers, parsed at each call."""
        return _from_json(self.headers_json)

    @property
    def properties(self) -> dict[str, Any]:
        """A copy of the properties, parsed at each call."""
        return _from_json(self.properties_json)

    def arguments(self, accept: Iterable[str]) -> tuple[list[Any], dict[str, Any]]:
        """Decode a task's `args` and `kwargs`. Kombu refuses unless `accept` names the serializer."""
        headers, body = self.headers, self.body
        if "compression" in headers:
            body = compression.decompress(body, headers["compression"])
        accepted = serialization.prepare_accept_content(accept)
        payload = serialization.loads(body, self.content_type, self.content_encoding, accept=accepted)
        args, kwargs = payload[:2] if "task" in headers else (payload["args"], payload["kwargs"])
        return list(args), kwargs

    def with_headers(self, **extra: Any) -> "Message":
        """Add or replace headers, other than the task's own `id`, `task`, `eta` and `expires`."""
        headers, added = self.headers_json, ""
        for name, value in extra.items():
            if type(value) is not str or headers == b"{}" or _key(name) in headers:
                headers = _to_json(self.headers | extra, "header")
                break
            added += f", {encode_basestring_ascii(name)}: {encode_basestring_ascii(value)}"
        else:
            headers = b"%b%b}" % (headers[:-1], added.encode())
        return _new(Message, (self.address, headers, self.properties_json, self.body, *_short_fields(self)))

    def ttl_ms_at(self, now_us: int) -> int | None:
        """Return the time to live, rounded up so that the broker never drops a message before it expires."""
        return self.ttl_ms if self.expires_us is None else max(0, -((now_us - self.expires_us) // 1000))

    @property
    def can_retime(self) -> bool:
        """Whether `retimed` works. Protocol 1 keeps `eta` and `expires` inside the body, where it cannot."""
        return (self.eta_us is None and self.expires_us is None) or "task" in self.headers

    def retimed(self, by_us: int, *, eta: bool = True, expires: bool = True) -> "Message":
        """Move `eta` and `expires` later. Pass False for one that the caller gave as an absolute time."""
        moved: dict[str, Any] = {}
        if eta and self.eta_us is not None:
            moved["eta_us"] = self.eta_us + by_us
        if expires and self.expires_us is not None:
            moved["expires_us"] = self.expires_us + by_us
        if not moved:
            return self
        headers = self.headers
        if "task" not in headers:
            raise InvalidError(
                f"{self.task_name} was built with task_protocol 1, which keeps eta and expires in the body. "
                "Build it when it is due.",
                "task_protocol",
            )
        for field in moved:
            name = field.removesuffix("_us")
            headers[name] = (maybe_iso8601(headers[name]) + timedelta(microseconds=by_us)).isoformat()
        return self._replace(headers_json=_to_json(headers, "header"), **moved)

    def __repr__(self) -> str:
        # Arguments and headers may be secret.
        return f"<Message {self.task_name or 'event'}[{self.task_id or ''}] to {self.address}>"


@cache
def _key(name: str) -> bytes:
    return encode_basestring_ascii(name).encode()


def _to_json(values: Mapping[str, Any], noun: str) -> bytes:
    try:
        return _encode(values).encode()
    except (TypeError, ValueError, RecursionError) as error:
        if len(values) > 1:
            for name, value in values.items():
                _to_json({name: value}, noun)
        name = next(iter(values))
        raise InvalidError(
            f"The {noun} {name!r} cannot be put in a message: {error}. "
            "Use text, numbers, bytes, datetimes, and lists or dicts of them.",
            str(name),
        ) from None


def _from_json(encoded: bytes) -> dict[str, Any]:
    values: dict[str, Any] = _decode(encoded.decode())[0]
    return values


def _checked_priority(priority: Any) -> int | None:
    try:
        return None if priority is None else int(priority)
    except (TypeError, ValueError):
        raise InvalidError(f"The message's priority is {priority!r}. Use an integer.", "priority") from None


def _instant_us(value: str | datetime | None, field: str) -> int | None:
    """Read a time as a worker would, for which one without a zone is in UTC."""
    if not value:
        return None
    try:
        instant = maybe_iso8601(value)
        return to_us(instant if instant.tzinfo else maybe_make_aware(instant))
    except (AttributeError, TypeError, ValueError):
        raise InvalidError(f"{field} is {value!r}. Use a datetime or ISO 8601 text.", field) from None

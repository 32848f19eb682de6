"""Describes where a message goes, and what has to exist in the broker before it does."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from kombu import Exchange, Queue, binding
from kombu.utils import json

from celery_wheel.base.errors import InvalidError


@dataclass(frozen=True, eq=False, slots=True)
class Address:
    """A message's destination. Thousands of messages share one, so it is parsed once and compared by identity."""

    exchange: str
    routing_key: str
    queue: str | None
    """The queue that the sender had in mind. A named exchange may deliver to others as well."""
    declare: tuple[Any, ...]
    """The `Queue` and `Exchange` objects that must be declared first."""
    declare_key: str
    """A text that is equal for addresses that declare the same things."""
    encoded: bytes
    """The stored form, which `parse_address` reads."""

    def __str__(self) -> str:
        if not self.exchange:
            return f"queue {self.routing_key!r}"
        return f"exchange {self.exchange!r} with routing key {self.routing_key!r}"


_MOST_KEPT = 1024
# Queues compare by name alone, so they are told apart by id, and kept so that no id is used again.
_made: dict[tuple[object, ...], tuple[Address, tuple[Any, ...]]] = {}


def make_address(exchange: str | None, routing_key: str | None, declare: Sequence[Any] = ()) -> Address:
    """Return the address for what kombu was asked to publish, or raise `InvalidError` if it cannot be stored."""
    key = (exchange, routing_key, *map(id, declare))
    if (made := _made.get(key)) is None:
        if len(_made) >= _MOST_KEPT:
            _made.clear()
        made = _made[key] = _new_address(exchange, routing_key, declare), tuple(declare)
    return made[0]


def _new_address(exchange: str | None, routing_key: str | None, declare: Sequence[Any]) -> Address:
    try:
        encoded = json.dumps([exchange or "", routing_key or "", [_describe(entity) for entity in declare]])
    except (TypeError, ValueError) as error:
        raise InvalidError(f"The message's queue or exchange cannot be stored: {error}.", "queue") from None
    return parse_address(encoded.encode())


@lru_cache(maxsize=4096)
def parse_address(encoded: bytes) -> Address:
    """Read an address from its stored form."""
    exchange, routing_key, described = json.loads(encoded)
    declare = tuple(_rebuild(description) for description in described)
    queues = (entity.name for entity in declare if isinstance(entity, Queue))
    queue = next(queues, None) if exchange else routing_key
    return Address(exchange, routing_key, queue, declare, repr(described), encoded)


_KINDS = {"queue": Queue, "exchange": Exchange, "binding": binding}


def _describe(entity: Any) -> dict[str, Any]:
    """Return only the attributes that differ from kombu's defaults, since every stored message repeats them."""
    kind = next((name for name, cls in _KINDS.items() if isinstance(entity, cls)), None)
    if kind is None:
        raise TypeError(f"{type(entity).__name__} is neither a Queue nor an Exchange")
    defaults = _KINDS[kind]().as_dict()
    fields = entity.as_dict()
    fields = {name: fields[name] for name in defaults if repr(fields[name]) != repr(defaults[name])}
    if "exchange" in fields:
        fields["exchange"] = entity.exchange and _describe(entity.exchange)
    if "bindings" in fields:
        fields["bindings"] = sorted((_describe(each) for each in entity.bindings), key=repr)
    return {kind: fields}


def _rebuild(description: dict[str, Any]) -> Any:
    ((kind, fields),) = description.items()
    fields = dict(fields)
    if fields.get("exchange"):
        fields["exchange"] = _rebuild(fields["exchange"])
    if "bindings" in fields:
        fields["bindings"] = [_rebuild(each) for each in fields["bindings"]]
    return _KINDS[kind](**fields)

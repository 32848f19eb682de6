"""One open connection to the broker. Each kind of broker has its own subclass."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from kombu import Queue

from celery_wheel.broker.address import Address
from celery_wheel.broker.message import Message

TIMEOUT_S = 5.0
"""How long a broker may stay silent before it counts as failed."""

Encoded = TypeVar("Encoded")


class Parcel(NamedTuple):
    """One firing's messages, ready for the wire. It belongs to no connection, and can be sent again."""

    messages: Sequence[Message]
    encoded: Sequence[Any]
    fault: str | None = None
    """Why it could not be encoded, which `send` reports as a refusal."""


class RefusedError(Exception):
    """The broker is well, but will not take messages for this address."""


class Link(ABC, Generic[Encoded]):
    """Any exception that escapes a link means that the broker failed, and the link is not used again."""

    transport_options: ClassVar[dict[str, Any]] = {}
    """What this link needs, whatever the app has set."""

    def __init__(self, app: Any, connect: Callable[[], Any]) -> None:
        self._app = app
        self._connect = connect
        self._connection = connect()
        self._declared: set[str] = set()

    @staticmethod
    @abstractmethod
    def encode(message: Message) -> Encoded:
        """Do the work that needs no connection, or raise `InvalidError`."""

    @abstractmethod
    def send(self, parcels: Sequence[Parcel]) -> dict[int, str]: ...

    @abstractmethod
    def ping(self) -> None: ...

    @abstractmethod
    def _declare_entity(self, entity: Any) -> None:
        """Declare a queue or an exchange, or raise `RefusedError`."""

    def is_stale(self) -> bool:
        """Whether the broker has hung up since the last call. This must not wait."""
        return False

    def close(self) -> None:
        self._connection.release()

    def warm(self, parcels: Sequence[Parcel]) -> None:
        self._open_addresses(addresses_of(parcels))

    def _open_addresses(self, addresses: Iterable[Address]) -> dict[Address, str]:
        """Make each address ready for messages, and give the reason for each that cannot be."""
        closed = {}
        for address in addresses:
            try:
                self._open_address(address)
            except RefusedError as error:
                closed[address] = refusal(address, error)
        return closed

    def _open_address(self, address: Address) -> None:
        if address.declare_key in self._declared:
            return
        entities = [self._as_configured(entity) for entity in address.declare]
        for entity in entities:
            self._declare_entity(entity)
        if all(entity.can_cache_declaration for entity in entities):
            self._declared.add(address.declare_key)

    def _as_configured(self, entity: Any) -> Any:
        """The app's own object for a queue: it may be a subclass, or be newer than the message."""
        own = self._app.amqp.queues.get(entity.name) if isinstance(entity, Queue) else None
        # kombu too declares a copy, which drops the default exchange of a queue that lists its bindings.
        return copy(own) if own is not None and _bindings(own) >= _bindings(entity) else entity

    def _admit(self, parcels: Sequence[Parcel]) -> tuple[list[tuple[int, Encoded]], dict[int, str]]:
        """Split into the messages to send, each with its parcel's index, and the parcels refused outright.

        A parcel with a task that cannot go is held back whole. An event that cannot go is only left out.
        """
        closed = self._open_addresses(addresses_of(parcels))
        outgoing, refused = [], {}
        for index, (messages, encoded, fault) in enumerate(parcels):
            if closed and not fault:
                fault = next((closed[m.address] for m in messages if m.is_task and m.address in closed), None)
                encoded = [each for each, m in zip(encoded, messages, strict=True) if m.address not in closed]
            if fault:
                refused[index] = fault
            else:
                for each in encoded:
                    outgoing.append((index, each))
        return outgoing, refused


def _bindings(queue: Any) -> set[tuple[str, str]]:
    return {(each.exchange.name, each.routing_key) for each in (queue, *queue.bindings) if each.exchange}


def addresses_of(parcels: Sequence[Parcel]) -> Iterable[Address]:
    return {message.address: None for parcel in parcels for message in parcel.messages}


def refusal(address: Address, cause: object) -> str:
    return f"The broker refused the message for {address}: {cause}"


def now_us() -> int:
    """This host's clock, which is also the one from which Celery worked out `expires`."""
    return time.time_ns() // 1000

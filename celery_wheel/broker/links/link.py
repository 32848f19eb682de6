"""The base of a link, which is one open connection that publishes. Each kind of broker has a subclass."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from kombu import Queue

from celery_wheel.broker.address import Address
from celery_wheel.broker.connections import connect
from celery_wheel.broker.message import Message

TIMEOUT_S = 5.0
"""How long a broker may stay silent before it counts as failed."""


class EncodedMessages(NamedTuple):
    """One run's messages, encoded for the broker. It belongs to no connection, and can be sent again."""

    messages: Sequence[Message]
    payloads: Sequence[Any]
    fault: str | None = None
    """Why it could not be encoded, which `send` reports as a refusal."""
    size_bytes: int = 0
    """The size of the messages before encoding."""
    has_queued: bool = False
    """Whether they have been through their queue once, and so go to its head if the broker can put them there."""


class Postponed(str):
    """The reason for a run's messages that the broker cannot take just now. Offer them again in a moment.

    Nothing is wrong with them. A caller that treats this as any other refusal is only slower.
    """


class RefusedError(Exception):
    """The broker is well, but will not take messages for this address."""


@dataclass(frozen=True)
class Patience:
    """How long a link waits for the broker. `Publisher` explains both fields."""

    timeout_s: float
    waits_out_alarms: bool


class Link(ABC):
    """An open connection. An exception from it means that the broker failed, and it is not used again."""

    transport_options: ClassVar[dict[str, Any]] = {}
    """The options that this link needs, whatever the app has set."""

    def __init__(self, app: Any, patience: Patience) -> None:
        self._app, self._patience = app, patience
        self._connection = self._connect()
        self._declared: set[str] = set()

    @staticmethod
    @abstractmethod
    def encode(message: Message) -> Any:
        """Do the work that needs no connection, or raise `InvalidError`."""

    @abstractmethod
    def send(self, encoded_runs: Sequence[EncodedMessages]) -> dict[int, str]:
        """Publish the messages, and return the reason for each run, by index, that the broker did not take."""

    @abstractmethod
    def ping(self) -> None:
        """Raise unless the broker answers."""

    @abstractmethod
    def _declare_entity(self, entity: Any) -> None:
        """Declare a queue or an exchange, or raise `RefusedError`."""

    @property
    def blocked_reason(self) -> str | None:
        """Why the broker has said that it takes nothing for now, or None."""
        return None

    @property
    def since_blocked_s(self) -> float:
        """The time since `blocked_reason` was last set, which is 0 while it is."""
        return math.inf

    def is_stale(self) -> bool:
        """Whether the link must be replaced before the next call, as when the broker has hung up."""
        return False

    def close(self) -> None:
        """Close the connection."""
        self._connection.release()

    def warm(self, encoded_runs: Sequence[EncodedMessages]) -> None:
        """Declare what these messages will need."""
        self._open_addresses(_addresses_of(encoded_runs))

    def _connect(self) -> Any:
        return connect(self._app, self._patience.timeout_s, self.transport_options)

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
        """Return the app's own object for a queue, which may be a subclass or be newer than the message."""
        own = self._app.amqp.queues.get(entity.name) if isinstance(entity, Queue) else None
        # kombu too declares a copy, which drops the default exchange of a queue that lists its bindings.
        return copy(own) if own is not None and _bindings(own) >= _bindings(entity) else entity

    def _admit(
        self, encoded_runs: Sequence[EncodedMessages]
    ) -> tuple[list[tuple[int, EncodedMessages]], dict[int, str]]:
        """Split the runs into those to send, each with its index, and those refused outright.

        A run with a task that cannot go is refused whole. An event that cannot go is only left out.
        """
        closed = self._open_addresses(_addresses_of(encoded_runs))
        if closed:
            encoded_runs = [_without(closed, encoded) for encoded in encoded_runs]
        refused = {index: encoded.fault for index, encoded in enumerate(encoded_runs) if encoded.fault}
        return [numbered for numbered in enumerate(encoded_runs) if numbered[0] not in refused], refused


def _without(closed: dict[Address, str], encoded: EncodedMessages) -> EncodedMessages:
    for message in encoded.messages:
        if message.is_task and message.address in closed:
            return encoded._replace(fault=closed[message.address])
    kept = [place for place, message in enumerate(encoded.messages) if message.address not in closed]
    return encoded._replace(
        messages=[encoded.messages[place] for place in kept],
        payloads=[encoded.payloads[place] for place in kept],
    )


def _bindings(queue: Any) -> set[tuple[str, str]]:
    return {(each.exchange.name, each.routing_key) for each in (queue, *queue.bindings) if each.exchange}


def _addresses_of(encoded_runs: Sequence[EncodedMessages]) -> Iterable[Address]:
    return {message.address: None for encoded in encoded_runs for message in encoded.messages}


def refusal(address: Address, cause: object) -> str:
    """Word the reason for a message that the broker would not take."""
    return f"The broker refused the message for {address}: {cause}"


def now_us() -> int:
    """Read this host's clock, which is also the one from which Celery worked out `expires`."""
    return time.time_ns() // 1000

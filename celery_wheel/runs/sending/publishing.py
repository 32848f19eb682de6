"""Hands packed runs to the broker, and sorts them by what it answered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from celery_wheel.broker.links.link import EncodedMessages, Postponed


class HasMessages(Protocol):
    """A `PackedRun`, or a caller's own record around one."""

    @property
    def encoded(self) -> EncodedMessages: ...


class MessageSender(Protocol):
    """A `Publisher`, or the timeline's stand-in for one."""

    def send(self, encoded_runs: Sequence[EncodedMessages]) -> dict[int, str]: ...


T = TypeVar("T", bound=HasMessages)


@dataclass
class Published(Generic[T]):
    """What became of some runs."""

    sent: list[T]
    # Each with the broker's reason.
    refused: list[tuple[T, str]]
    # The broker has no room for these just now. Offer them again in a moment.
    postponed: list[T]


def publish(publisher: MessageSender, some: Sequence[T]) -> Published[T]:
    """Publish in order, and wait until the broker has them. After `BrokerError` any of them may have arrived."""
    refusals = publisher.send([one.encoded for one in some])
    reasons = [(some[index], reason) for index, reason in sorted(refusals.items())]
    return Published(
        [one for index, one in enumerate(some) if index not in refusals] if refusals else list(some),
        [(one, reason) for one, reason in reasons if not isinstance(reason, Postponed)],
        [one for one, reason in reasons if isinstance(reason, Postponed)],
    )

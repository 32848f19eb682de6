"""What the gates of Redis and RabbitMQ have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol


class Ask(NamedTuple):
    """One step of a fetch: take from `queue` until the whole fetch has `up_to` messages.

    `queue` names a helped pool's queue, or is None for the worker's own queues.
    """

    queue: str | None
    up_to: int


class Gate(Protocol):
    """Lets a set number of messages in from the broker, on one connection. Only the consumer's thread may call it."""

    @property
    def can_fetch_ahead(self) -> bool:
        """Whether a message can wait in the worker, and go back unused, at no risk of being lost."""

    def admit(self, asks: Sequence[Ask]) -> None:
        """Let in what is asked for and no more, during this call or later. It replaces the previous call."""

    def queue_of(self, message: Any) -> str | None:
        """The queue that a message came from, or None if it came past the gate, as a broadcast does."""

    def give_back(self, messages: Sequence[Any]) -> None:
        """Return messages that came through the gate to the head of their queues, in their order."""

    def flush(self) -> None:
        """Send the acknowledgements that were made since the last call."""

    def close(self) -> None:
        """Let in no more, and leave later acknowledgements to kombu."""

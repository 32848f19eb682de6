"""Publishes one message at a time, through any transport that kombu has, such as SQS."""

import time
from collections.abc import Sequence
from typing import Any

from kombu import Producer, Queue

from celery_wheel.base.text import describe_error
from celery_wheel.broker.links.link import (
    EncodedMessages,
    Link,
    Patience,
    Postponed,
    RefusedError,
    now_us,
    refusal,
)
from celery_wheel.broker.message import Message

# Each message is a request of its own, so a burst could keep a more urgent run waiting for minutes.
_LONGEST_SEND_S = 1.0
_SLOW = Postponed("The broker takes one message at a time, and this one's turn has not come.")
_FAILED = Postponed("The broker failed before it had confirmed this message.")


class KombuLink(Link):
    """A link through kombu's own producer.

    Transports raise errors of their own for a message that they will not take. So an error counts as the
    broker's only if it is one of the transport's connection errors, and the broker then fails a request too.
    """

    def __init__(self, app: Any, patience: Patience) -> None:
        super().__init__(app, patience)
        self._channel = self._connection.default_channel
        self._producer = Producer(self._channel, auto_declare=False)
        self._known_queue: str | None = None
        self._has_failed = False

    @staticmethod
    def encode(message: Message) -> Message:
        return message

    def send(self, encoded_runs: Sequence[EncodedMessages]) -> dict[int, str]:
        admitted, unsent = self._admit(encoded_runs)
        until_s = time.monotonic() + _LONGEST_SEND_S
        for place, (index, encoded) in enumerate(admitted):
            if self._has_failed or (place and time.monotonic() > until_s):
                unsent[index] = _FAILED if self._has_failed else _SLOW
                continue
            try:
                if reason := self._send_run(encoded):
                    unsent[index] = reason
            except self._connection.connection_errors:
                if not place:
                    raise
                # To raise now would have the caller repeat those that were sent. The next call will raise.
                self._has_failed, unsent[index] = True, _FAILED
        return unsent

    def ping(self) -> None:
        """Ask after a queue, or open a channel while none is known. kombu has no request made for this."""
        if self._known_queue is None:
            self._connection.channel().close()
        else:
            self._channel.queue_declare(self._known_queue)

    def is_stale(self) -> bool:
        return self._has_failed

    def _send_run(self, encoded: EncodedMessages) -> str | None:
        """Return why a task was refused, if one was. The run's later messages are then not sent."""
        for message in encoded.messages:
            try:
                self._publish(message)
            except Exception as error:
                if isinstance(error, self._connection.connection_errors):
                    self.ping()
                if message.is_task:
                    return refusal(message.address, describe_error(error))
        return None

    def _declare_entity(self, entity: Any) -> None:
        try:
            entity.declare(channel=self._channel)
        except self._connection.connection_errors:
            raise
        except Exception as error:
            raise RefusedError(describe_error(error)) from None
        if isinstance(entity, Queue):
            self._known_queue = entity.name

    def _publish(self, message: Message) -> None:
        ttl_ms = message.ttl_ms_at(now_us())
        self._producer.publish(
            message.body,
            exchange=message.address.exchange,
            routing_key=message.address.routing_key,
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            priority=message.priority,
            headers=message.headers,
            expiration=None if ttl_ms is None else ttl_ms / 1000,
            **message.properties,
        )

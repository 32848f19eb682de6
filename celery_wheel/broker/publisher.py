"""Sends recorded messages to the app's broker in batches."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from celery_wheel.base.errors import InvalidError
from celery_wheel.broker.connections import broker_error
from celery_wheel.broker.links.amqp import AmqpLink
from celery_wheel.broker.links.generic import KombuLink
from celery_wheel.broker.links.link import TIMEOUT_S, EncodedMessages, Link, Patience
from celery_wheel.broker.message import Message


class Publisher:
    """Publishes on a connection of its own, which it opens when first needed and again after a failure.

    A broker that is silent for `timeout_s` has failed. But when RabbitMQ raises an alarm, `send` waits for as
    long as it lasts, since what was written will arrive and must not be repeated. A thread that has other work
    passes `waits_out_alarms=False`: its messages are postponed after the timeout, and may then arrive twice.

    `prepare` and the properties take no lock. The other methods may be called from any thread, and take turns.
    """

    def __init__(self, app: Any, *, timeout_s: float = TIMEOUT_S, waits_out_alarms: bool = True) -> None:
        self._app = app
        self._patience = Patience(timeout_s, waits_out_alarms)
        self._kind = _kind_of_link(app.connection_for_write())
        self._link: Link | None = None
        self._lock = threading.RLock()

    @property
    def blocked_reason(self) -> str | None:
        """Why the broker has said that it takes nothing for now, or None."""
        link = self._link
        return None if link is None else link.blocked_reason

    @property
    def since_blocked_s(self) -> float:
        """The time since the broker last blocked the connection. Waiting before that was not silence."""
        link = self._link
        return math.inf if link is None else link.since_blocked_s

    def prepare(self, messages: Sequence[Message]) -> EncodedMessages:
        """Do the work for one run's messages that needs no broker. A fault in it is reported by `send`."""
        try:
            payloads = tuple(map(self._kind.encode, messages))
        except InvalidError as error:
            return EncodedMessages((), (), str(error))
        return EncodedMessages(messages, payloads, None, sum([message.size_bytes for message in messages]))

    def warm(self, encoded_runs: Sequence[EncodedMessages]) -> None:
        """Connect and declare ahead of time, so that `send` has only to write."""
        with self._linked() as link:
            link.warm(encoded_runs)

    def send(self, encoded_runs: Sequence[EncodedMessages]) -> dict[int, str]:
        """Publish, keeping the order within each queue, and wait until the broker has it all.

        Returns the reason for each run, by index, of which a task was not taken. A reason that is `Postponed`
        says only that the broker has no room just now. After `BrokerError`, any of the messages may have arrived.
        """
        if not encoded_runs:
            return {}
        with self._linked() as link:
            return link.send(encoded_runs)

    def ping(self) -> None:
        """Raise `BrokerError` unless the broker answers."""
        with self._linked() as link:
            link.ping()

    def close(self) -> None:
        """Close the connection. The next call opens another."""
        with self._lock:
            link, self._link = self._link, None
            if link is not None:
                with suppress(Exception):
                    link.close()

    @contextmanager
    def _linked(self) -> Iterator[Link]:
        with self._lock:
            try:
                if self._link is not None and self._link.is_stale():
                    self.close()
                self._link = self._link or self._kind(self._app, self._patience)
                yield self._link
            except BaseException as error:
                # Replies may be left unread, and would be taken for those of the next call.
                self.close()
                if isinstance(error, Exception):
                    raise broker_error(self._app, error) from None
                raise


def _kind_of_link(connection: Any) -> type[Link]:
    driver = connection.transport.driver_name
    if driver == "redis" and connection.transport_options.get("body_encoding", "base64") == "base64":
        # redis-py is an optional dependency.
        from celery_wheel.broker.links.redis import RedisLink

        return RedisLink
    return AmqpLink if driver == "py-amqp" else KombuLink

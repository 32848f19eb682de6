"""Writes to py-amqp's socket directly, and reads replies without waiting for each.

py-amqp's own writes cannot be resumed after a timeout, and RabbitMQ stops reading for as long as an alarm lasts.
tests/integration/broker/test_rabbitmq.py and test_alarms.py fail when the library changes.
"""

import logging
import math
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger(__name__)

BLOCKED = "RabbitMQ has a memory or disk alarm, and takes no messages until it clears."


class BlockedError(Exception):
    """An alarm outlasted the timeout. A frame may be half written, so nothing more can be sent."""


class AmqpSocket:
    """The socket of a py-amqp connection that nothing else uses.

    Silence for `timeout_s` raises `TimeoutError`, unless RabbitMQ has said that it blocks the connection.
    """

    def __init__(self, connection: Any, timeout_s: float, waits_out_alarms: bool) -> None:
        self.is_blocked, self.unblocked_at_s = False, -math.inf
        self._connection, self._socket = connection, connection.sock
        self._timeout_s, self._waits_out_alarms = timeout_s, waits_out_alarms
        connection.on_blocked, connection.on_unblocked = self._on_blocked, self._on_unblocked
        self._socket.settimeout(timeout_s)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # py-amqp has Linux drop a connection whose peer has not read for one second.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
        self._incoming = selectors.DefaultSelector()
        self._incoming.register(self._socket, selectors.EVENT_READ)

    def write(self, data: bytes) -> None:
        """Write whole frames."""
        rest = memoryview(data)
        while rest:
            with self._tolerating_alarms():
                rest = rest[self._socket.send(rest) :]

    def read(self) -> None:
        """Wait for one method and run its handlers. During an alarm it may return with none."""
        with self._tolerating_alarms():
            self._connection.drain_events(self._timeout_s)

    def read_available(self) -> None:
        """Run the handlers of what has already arrived."""
        while self._incoming.select(0):
            self._connection.blocking_read(self._timeout_s)

    def close(self) -> None:
        """Stop watching the socket, which the connection itself closes."""
        self._incoming.close()

    @contextmanager
    def _tolerating_alarms(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            if not self._incoming.select(0) and not self.is_blocked:
                raise
            self.read_available()
            if self.is_blocked and not self._waits_out_alarms:
                raise BlockedError from None

    def _on_blocked(self, _reason: str) -> None:
        self.is_blocked = True
        logger.warning("%s Let workers drain its queues, or give it more room.", BLOCKED)

    def _on_unblocked(self) -> None:
        self.unblocked_at_s = time.monotonic()
        self.is_blocked = False
        logger.info("RabbitMQ's alarm has cleared.")

"""Gets work onto the thread of Celery's consumer from other threads."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any


class Waker:
    """Has kombu's event loop call a function at its next turn. Before kombu 5.7, `call_soon` lets it sleep on.

    The loop forgets its readers when the broker's connection is lost, so call `register` for each connection.
    """

    def __init__(self, hub: Any, callback: Callable[[], object]) -> None:
        self._hub, self._callback = hub, callback
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._is_pending = False

    def register(self) -> None:
        self._hub.add_reader(self._reader.fileno(), self._on_readable)

    def wake(self) -> None:
        """Wake the loop, from any thread. Several calls before it comes round count as one."""
        if not self._is_pending:
            self._is_pending = True
            with suppress(OSError):
                self._writer.send(b"\0")

    def _on_readable(self) -> None:
        with suppress(OSError):
            self._reader.recv(4096)
        self._is_pending = False
        self._callback()


def settle_soon(consumer: Any, settle: Callable[[], object]) -> None:
    """Acknowledge or reject a message from any thread, in the way that Celery does for a task."""
    getattr(consumer, "call_soon_ack", consumer.call_soon)(settle)

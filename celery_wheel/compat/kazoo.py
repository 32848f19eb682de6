"""What kazoo knows about its connection and does not tell its users."""

import logging
from collections.abc import Callable
from typing import Any

from kazoo.client import KazooClient


class ObservedClient(KazooClient):  # type: ignore[misc]
    """A client that shows the granted session timeout, why it cannot connect, and whether it has given up.

    It logs nothing, since kazoo's debug lines hold the password. `on_change` is called on kazoo's own thread.
    """

    def __init__(self, hosts: str, timeout: float, on_change: Callable[[], object], **options: Any) -> None:
        silent = logging.Logger("kazoo", logging.CRITICAL + 1)
        super().__init__(hosts, timeout=timeout, logger=silent, **options)
        # The timeout that was asked for, until a server has granted one.
        self.granted_timeout_s = timeout
        # Why the last attempt to connect failed. None before the first has ended, and after one that worked.
        self.connect_problem: str | None = None
        # Kazoo tells its listeners nothing if its thread ends before it has ever connected.
        self.has_given_up = False
        self._on_change = on_change
        connection = self._connection
        self._kazoo_loop, connection.zk_loop = connection.zk_loop, self._loop
        self._kazoo_resolve, connection._expand_client_hosts = connection._expand_client_hosts, self._resolve
        self._kazoo_connect, connection._connect = connection._connect, self._connect

    def forget_last_transaction(self) -> None:
        """Let a server accept this client though the server is behind what the client has seen."""
        self.last_zxid = 0

    def _loop(self) -> None:
        try:
            self._kazoo_loop()
        finally:
            self.has_given_up = True
            self._on_change()

    def _resolve(self) -> Any:
        addresses = self._kazoo_resolve()
        if not addresses:
            self._note_problem("cannot resolve any of its hosts")
        return addresses

    def _connect(self, *address: Any) -> tuple[float, float]:
        try:
            read_timeout_ms, connect_timeout_ms = self._kazoo_connect(*address)
        except Exception as error:
            # Kazoo wraps a socket's error in one of its own.
            self._note_problem(getattr(error.__context__, "strerror", None) or str(error) or repr(error))
            raise
        # It reads for two thirds of the session timeout, and keeps no other trace of that.
        self.granted_timeout_s, self.connect_problem = round(read_timeout_ms * 1.5) / 1000, None
        return read_timeout_ms, connect_timeout_ms

    def _note_problem(self, problem: str) -> None:
        is_first, self.connect_problem = self.connect_problem is None, problem
        if is_first:
            self._on_change()

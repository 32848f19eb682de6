"""Lets a PyMySQL connection notice that its server is silent, and go on waiting if it chooses to.

PyMySQL's own `read_timeout` closes the connection, so this puts a wrapper in the place of its socket.
"""

import io
import socket
from collections.abc import Callable
from itertools import count
from typing import Any


def watch(connection: Any, tick_s: float, on_silence: Callable[[int], None]) -> None:
    """Make an open connection call `on_silence` after each `tick_s` in which the server did nothing.

    The argument counts those in a row, from 1. If the call raises `TimeoutError`, the connection is closed.
    """
    connection._rfile.close()
    connection._sock.settimeout(tick_s)
    connection._sock = _WatchedSocket(connection._sock, on_silence)
    connection._rfile = io.BufferedReader(connection._sock)


def fileno(connection: Any) -> int:
    """Return the file descriptor of an open connection's socket."""
    return int(connection._sock.fileno())


class _WatchedSocket(io.RawIOBase):
    def __init__(self, plain: socket.socket, on_silence: Callable[[int], None]) -> None:
        self._plain, self._on_silence = plain, on_silence

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._repeat(self._plain.recv_into, buffer)

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._repeat(self._plain.send, rest) :]

    def settimeout(self, _: float | None) -> None:
        """Keep the short timeout, where PyMySQL would set its own before each read and write."""

    def fileno(self) -> int:
        return self._plain.fileno()

    def close(self) -> None:
        super().close()
        self._plain.close()

    def _repeat(self, transfer: Callable[[Any], int], buffer: Any) -> int:
        for ticks in count(1):
            try:
                return transfer(buffer)
            except TimeoutError as error:
                if error.errno is not None:  # The kernel has given up the connection.
                    raise
            self._on_silence(ticks)
        raise AssertionError

"""Gives psycopg the `read_timeout` that PyMySQL has.

Keepalives notice a lost network, but not a frozen server whose host still acknowledges packets. psycopg has no
setting for that, so this steps into the loop in which it waits for its socket.
"""

import time
from collections.abc import Generator
from typing import Any

import psycopg


class TimedConnection(psycopg.Connection[Any]):
    _timeout_s: float

    @classmethod
    def open(cls, *arguments: Any, read_timeout: float | str, **keywords: Any) -> "TimedConnection":
        timeout_s = float(read_timeout)
        connection = cls.connect(*arguments, **keywords)
        connection._timeout_s = timeout_s
        return connection

    def wait(self, gen: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().wait(self._timed(gen), *arguments, **keywords)

    def _timed(self, operation: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """An operation yields what it waits for, and is resumed several times a second, even if nothing has come."""
        until_s = time.monotonic() + self._timeout_s
        try:
            awaited = next(operation)
            while True:
                awaited = operation.send((yield awaited))
                if time.monotonic() > until_s:
                    self.pgconn.finish()
                    raise psycopg.OperationalError(f"no answer for {self._timeout_s:g} s")
        except StopIteration as end:
            return end.value

"""Lets a psycopg connection notice that its server is silent.

Keepalives notice a lost network, but not a frozen server whose host still acknowledges packets. psycopg has no
setting for that, so this steps into the loop in which it waits for its socket.
"""

import time
from collections.abc import Callable, Generator
from typing import Any

import psycopg

_ALMOST_A_TICK_S = 0.095


class WatchedConnection(psycopg.Connection[Any]):
    """A connection that calls `on_silence` after each tenth of a second in which the server did nothing.

    The argument counts those in a row, from 1. If the call raises `TimeoutError`, the connection is closed.
    """

    on_silence: Callable[[int], None]

    def wait(self, gen: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().wait(self._watched(gen), *arguments, **keywords)

    def _watched(self, operation: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Pass on an operation's waits, and report each silence. A wait ends when it is ready, or after 0.1 s."""
        ticks = 0
        try:
            awaited = next(operation)
            while True:
                began_s = time.monotonic()
                ready = yield awaited
                # `ready` cannot tell: psycopg 3.2 reports the socket as ready even when its wait has timed out.
                ticks = ticks + 1 if time.monotonic() - began_s > _ALMOST_A_TICK_S else 0
                if ticks:
                    self.on_silence(ticks)
                awaited = operation.send(ready)
        except StopIteration as end:
            return end.value
        except TimeoutError as error:
            self.pgconn.finish()
            raise psycopg.OperationalError(str(error)) from None

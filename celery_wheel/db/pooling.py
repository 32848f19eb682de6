"""Keeps dead and outdated connections from being handed out, without a round trip for the healthy ones."""

import selectors
import time
from typing import Any

from sqlalchemy import Engine, event
from sqlalchemy.exc import DisconnectionError

from celery_wheel.db.drivers import driver_of

# A connection that was in use more recently than this is not even looked at.
_BUSY_S = 0.01


class PoolGuard:
    """Checks each connection as it leaves an engine's pool. The pool's own pre-ping would cost every call a trip.

    A server that closes a connection says so on its socket, which can be seen for free. A ping is sent only then,
    or if the connection has idled for so much of `patience_s` that the server may be about to close it.
    """

    def __init__(self, engine: Engine, patience_s: float) -> None:
        self._dialect, self._driver = engine.dialect, driver_of(engine.dialect.name)
        self._ping_after_s = patience_s / 2
        self._generation = 0
        if engine.dialect.name != "sqlite":
            event.listen(engine, "checkin", self._on_checkin)
            event.listen(engine, "checkout", self._on_checkout)

    def discard_all(self) -> None:
        """Replace each connection at its next use, since the address may now lead to another server."""
        self._generation += 1

    def _on_checkin(self, _: Any, record: Any) -> None:
        record.info["used_s"] = time.monotonic()

    def _on_checkout(self, raw: Any, record: Any, _: Any) -> None:
        if record.info.setdefault("generation", self._generation) != self._generation:
            raise DisconnectionError
        now_s = time.monotonic()
        idle_s = now_s - record.info.get("used_s", now_s)
        if idle_s > self._ping_after_s or (idle_s > _BUSY_S and self._has_news(raw)):
            try:
                self._dialect.do_ping(raw)
            except self._dialect.loaded_dbapi.Error as error:
                raise DisconnectionError from error

    def _has_news(self, raw: Any) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._driver.fileno(raw), selectors.EVENT_READ)
            return bool(selector.select(0))

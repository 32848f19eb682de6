"""Send recorded messages to the app's broker in batches."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from celery_wheel.base.errors import BrokerError, ConfigError, InvalidError
from celery_wheel.broker.links.amqp import AmqpLink
from celery_wheel.broker.links.generic import KombuLink
from celery_wheel.broker.links.link import TIMEOUT_S, Link, Parcel
from celery_wheel.broker.message import Message


class Publisher:
    """Connects at the first call that needs to, and again at the next call after a failure.

    `prepare` takes no lock. The other methods may be called from any thread, and take turns.
    """

    def __init__(self, app: Any) -> None:
        self._app = app
        self._unconnected = app.connection_for_write()
        self._kind = _kind_of_link(self._unconnected)
        self._link: Link[Any] | None = None
        self._lock = threading.RLock()

    def prepare(self, messages: Sequence[Message]) -> Parcel:
        """Do the work for one firing that needs no broker. A fault in it is reported by `send`."""
        try:
            return Parcel(messages, tuple(map(self._kind.encode, messages)))
        except InvalidError as error:
            return Parcel((), (), str(error))

    def warm(self, parcels: Sequence[Parcel]) -> None:
        """Connect and declare ahead of time, so that `send` has only to write."""
        with self._linked() as link:
            link.warm(parcels)

    def send(self, parcels: Sequence[Parcel]) -> dict[int, str]:
        """Publish, keeping the order within each queue, and wait until the broker has it all.

        Returns the reason for each parcel, by index, of which a task was refused. After `BrokerError`, any of
        the messages may have arrived.
        """
        if not parcels:
            return {}
        with self._linked() as link:
            return link.send(parcels)

    def ping(self) -> None:
        """Raise `BrokerError` unless the broker answers."""
        with self._linked() as link:
            link.ping()

    def close(self) -> None:
        with self._lock:
            link, self._link = self._link, None
            if link is not None:
                with suppress(Exception):
                    link.close()

    @contextmanager
    def _linked(self) -> Iterator[Link[Any]]:
        with self._lock:
            try:
                if self._link is not None and self._link.is_stale():
                    self.close()
                self._link = self._link or self._kind(self._app, self._connect)
                yield self._link
            except BaseException as error:
                # Replies may be left unread, and would be taken for those of the next call.
                self.close()
                if isinstance(error, Exception):
                    raise BrokerError(self._describe(error)) from None
                raise

    def _connect(self) -> Any:
        configured = self._unconnected
        options = dict(self._kind.transport_options)
        if configured.transport.driver_type == "redis":
            for name in ("socket_timeout", "socket_connect_timeout"):
                options[name] = min(configured.transport_options.get(name) or TIMEOUT_S, TIMEOUT_S)
        connection = self._app.connection_for_write(
            connect_timeout=configured.connect_timeout or TIMEOUT_S, transport_options=options
        )
        # Each failover URL gets one try. Waiting between rounds is the caller's business.
        return connection.ensure_connection(
            max_retries=max(len(connection.alt) - 1, 0),
            interval_start=0,
            interval_step=0,
            reraise_as_library_errors=False,
        )

    def _describe(self, error: Exception) -> str:
        cause = f"{type(error).__name__}: {error}"
        password = self._unconnected.password
        if password and isinstance(password, str):
            cause = cause.replace(password, "**")
        return (
            f"The broker at {self._unconnected.as_uri()} failed ({cause}). "
            "Check that it is running, and that broker_url is right."
        )


def check_installed(app: Any) -> None:
    """Without redis-py, kombu fails with an error that does not name it."""
    if str(app.conf.broker_write_url).startswith(("redis", "sentinel")) and find_spec("redis") is None:
        raise ConfigError("broker_url names Redis, which needs the extra celery-wheel[redis].")


def _kind_of_link(connection: Any) -> type[Link[Any]]:
    driver = connection.transport.driver_name
    if driver == "redis" and connection.transport_options.get("body_encoding", "base64") == "base64":
        # redis-py is an optional dependency.
        from celery_wheel.broker.links.redis import RedisLink

        return RedisLink
    return AmqpLink if driver == "py-amqp" else KombuLink

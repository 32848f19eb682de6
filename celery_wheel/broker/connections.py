"""Opens connections to the app's broker, and tells whether two of them lead to the same one."""

from collections.abc import Mapping
from typing import Any

from kombu import Connection

from celery_wheel.base.errors import BrokerError

_REDIS_TIMEOUTS = ("socket_timeout", "socket_connect_timeout")


def connect(app: Any, timeout_s: float, transport_options: Mapping[str, Any] | None = None) -> Connection:
    """Open a connection on which no request waits longer than the timeout, which kombu's defaults allow.

    Each fail-over URL gets one try. Waiting between rounds is the caller's business.
    """
    configured = app.connection_for_write()
    connection = app.connection_for_write(
        connect_timeout=configured.connect_timeout or timeout_s,
        transport_options={**_timeout_options(configured, timeout_s), **(transport_options or {})},
    )
    return connection.ensure_connection(
        max_retries=max(len(connection.alt) - 1, 0),
        interval_start=0,
        interval_step=0,
        reraise_as_library_errors=False,
    )


def label_of_broker(connection: Connection) -> str:
    """Return a broker's URL as it may be shown. kombu 5.7 would mask a password even where there is none."""
    return str(connection.as_uri(mask="**" if connection.password else ""))


def broker_error(app: Any, error: Exception) -> BrokerError:
    """Describe a failure of the app's broker, with no password."""
    configured, cause = app.connection_for_write(), f"{type(error).__name__}: {error}"
    sentinels = configured.transport_options.get("sentinel_kwargs") or {}
    for password in (configured.password, sentinels.get("password")):
        if password and isinstance(password, str):
            cause = cause.replace(password, "**")
    return BrokerError(
        f"The broker at {label_of_broker(configured)} failed ({cause}). "
        "Check that it is running, and that broker_url is right."
    )


def is_same_broker(one: Connection, other: Connection) -> bool:
    """Whether messages sent on either connection reach the same queues. It opens neither.

    kombu rewrites a connection's address as it connects: it fills in defaults, turns `localhost` into a number,
    and moves on through a list of fail-over URLs.
    """
    if one is other or (one.alt and set(one.alt) == set(other.alt)):
        return True
    return _address(one) == _address(other)


def _timeout_options(configured: Connection, timeout_s: float) -> dict[str, Any]:
    own, driver = configured.transport_options, configured.get_transport_cls().driver_type
    if driver == "amqp":
        return {"read_timeout": timeout_s, "write_timeout": timeout_s}
    if driver == "redis":
        options: dict[str, Any] = {
            name: min(own.get(name) or timeout_s, timeout_s) for name in _REDIS_TIMEOUTS
        }
        # A silent sentinel is soon passed over, since the others know the same.
        for_sentinels = {name: min(limit_s, timeout_s / 5) for name, limit_s in options.items()}
        return options | {"sentinel_kwargs": for_sentinels | (own.get("sentinel_kwargs") or {})}
    if driver == "sqs":
        # botocore would repeat a request that timed out, and with it the message.
        client = {
            "connect_timeout": timeout_s,
            "read_timeout": timeout_s,
            "retries": {"total_max_attempts": 1},
        }
        return {"client-config": client | (own.get("client-config") or {})}
    return {}


def _address(connection: Connection) -> tuple[Any, ...]:
    info = connection.info()
    host = "127.0.0.1" if info["hostname"] in (None, "localhost") else info["hostname"]
    return connection.transport.driver_type, host, info["port"], info["virtual_host"]

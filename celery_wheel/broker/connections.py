"""Opens connections to the app's broker, and tells whether two of them lead to the same one."""

from typing import Any

from kombu import Connection


def is_same_broker(one: Connection, other: Connection) -> bool:
    """Whether messages sent on either connection reach the same queues. It opens neither.

    kombu rewrites a connection's address as it connects: it fills in defaults, turns `localhost` into a number,
    and moves on through a list of fail-over URLs.
    """
    if one is other or (one.alt and set(one.alt) == set(other.alt)):
        return True
    return _address(one) == _address(other)


def _address(connection: Connection) -> tuple[Any, ...]:
    info = connection.info()
    host = "127.0.0.1" if info["hostname"] in (None, "localhost") else info["hostname"]
    return connection.transport.driver_type, host, info["port"], info["virtual_host"]

"""Asks kombu's Redis channel where it would put a message, so that every transport option is honoured.

tests/integration/broker/test_redis.py compares the outcome with what kombu itself writes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def list_key(channel: Any, queue: str, priority: int | None) -> bytes:
    """Return the key of the list that holds a queue's messages of this priority."""
    level = channel._get_message_priority({"properties": {"priority": priority}})
    return _prefixed(channel, channel._q_for_pri(queue, level))


def topic_keys(channel: Any, exchange: str, routing_key: str) -> list[bytes]:
    """Return the topics on which a fanout message is published. Before kombu 5.7 there is always one."""
    if hasattr(channel, "_get_publish_topics"):
        topics = channel._get_publish_topics(exchange, routing_key)
    else:
        topics = [channel._get_publish_topic(exchange, routing_key)]
    return [_prefixed(channel, topic) for topic in topics]


def expiry_commands(channel: Any, queue: str) -> tuple[tuple[str, bytes, int], ...]:
    """Return the commands that follow a push to a queue with `x-expires`, which kombu ignores before 5.7."""
    expires_ms = getattr(channel, "_expires", {}).get(queue)
    if expires_ms is None:
        return ()
    keys = (_prefixed(channel, channel._q_for_pri(queue, step)) for step in channel.priority_steps)
    return tuple(("PEXPIRE", key, expires_ms) for key in keys)


def waiting_count(channel: Any, queue: str) -> int:
    """Count the messages in a queue, at every priority.

    A passive declaration would be the public way, but it overlooks `global_keyprefix` and finds no queue.
    """
    return int(channel._size(queue))


@contextmanager
def borrowed_connection(channel: Any) -> Iterator[Any]:
    """Lend one of redis-py's connections. The pool replaces a closed one, and under Sentinel finds the master."""
    import redis  # An optional dependency, and this module is imported whatever the broker.

    # Before 5.3, redis-py requires a command's name. Since then it warns of one.
    connection = channel.pool.get_connection(*(["LPUSH"] if redis.VERSION < (5, 3) else []))
    try:
        yield connection
    finally:
        channel.pool.release(connection)


def master_has_moved(sentinel_pool: Any) -> bool:
    """Ask Sentinel for the master, and return whether it is another than the pool last heard of."""
    known = sentinel_pool.master_address
    return known is not None and bool(sentinel_pool.get_master_address() != known)


def _prefixed(channel: Any, name: str) -> bytes:
    return f"{channel.global_keyprefix}{name}".encode()

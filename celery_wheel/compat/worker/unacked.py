"""The messages that kombu keeps in Redis until a worker acknowledges them.

Kombu restores those of a dead worker only after the visibility timeout, which is an hour by default.
"""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any

from kombu.utils.json import loads

_SCANNED_AT_ONCE = 200


def tag_prefix(worker_id: str) -> str:
    """Return what the tags of the messages that a worker takes through its gate begin with."""
    return f"{blake2b(worker_id.encode(), digest_size=6).hexdigest()}."


def unacknowledged(channel: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the tag and the headers of each message that any worker holds."""
    cursor = 0
    # Kombu adds `global_keyprefix` only for the commands that it uses itself, and HSCAN is not among them.
    key = f"{channel.global_keyprefix}{channel.unacked_key}"
    while True:
        with channel.conn_or_acquire() as client:
            cursor, entries = client.hscan(key, cursor, count=_SCANNED_AT_ONCE)
        for tag, entry in entries.items():
            with suppress(ValueError, LookupError, TypeError):
                yield tag.decode(), dict(loads(entry)[0]["headers"])
        if not cursor:
            return


def restore(channel: Any, tag: str) -> None:
    """Put a message back at the head of its queue, marked as redelivered."""
    channel.qos.restore_by_tag(tag)

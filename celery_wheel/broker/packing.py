"""Packs a message for storing, as a version byte and then a zlib stream, which has a checksum.

Most of a message is the same words as every other's. Without them a run takes a third of the room, so three times
as many stay in the database's memory.
"""

import zlib

from celery_wheel.base.errors import InvalidError

# Version 1 cannot be read with any other words or window.
_VERSION = b"1"
_WINDOW_BITS = 12
_WORDS = (
    b'["", "celery", [{"queue": {"name": "celery", "exchange": {"exchange": {"name": "celery"}}, '
    b'"routing_key": "celery"}}]]\n["application/json", "utf-8", 0, null, "", "", null, null]\n'
    b'{"lang": "py", "task": "", "id": "", "shadow": null, "eta": null, "expires": null, "group": null, '
    b'"group_index": null, "retries": 0, "timelimit": [null, null], "root_id": "", "parent_id": null, '
    b'"argsrepr": "()", "kwargsrepr": "{}", "origin": "gen", "ignore_result": false, '
    b'"replaced_task_nesting": 0, "stamped_headers": null, "stamps": {}}\n'
    b'{"correlation_id": "", "reply_to": "", "delivery_mode": 2}\n'
    b'[[], {}, {"callbacks": null, "errbacks": null, "chain": null, "chord": null}]'
)
# Limits and a node's memory go by the stored size, so a large message must not look small.
_LARGEST_COMPRESSED_BYTES = 4096


def pack(plain: bytes) -> bytes:
    """Return the stored form of these bytes."""
    level = 1 if len(plain) <= _LARGEST_COMPRESSED_BYTES else 0
    # With zlib's usual memory level, setting up would take ten times as long as the work.
    stream = zlib.compressobj(level, zlib.DEFLATED, _WINDOW_BITS, 4, zlib.Z_FIXED, _WORDS)
    return _VERSION + stream.compress(plain) + stream.flush()


def unpack(stored: bytes) -> bytes:
    """Return the bytes that were packed, or raise `InvalidError` if they are damaged.

    They reach workers unparsed, and malformed JSON in a Redis queue would stop a worker.
    """
    stream = zlib.decompressobj(_WINDOW_BITS, _WORDS)
    try:
        plain = stream.decompress(stored[1:])
    except zlib.error:
        plain = b""
    if stored[:1] != _VERSION or not stream.eof or not plain:
        raise InvalidError(
            "The stored message is damaged, or was written by a newer celery-wheel. "
            "Upgrade this process, or send the task again.",
            "message",
        )
    return plain

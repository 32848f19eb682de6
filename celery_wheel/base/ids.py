"""Partitions and run ids. Both are stored, so these functions can never change."""

import os
import re
from hashlib import blake2b
from zlib import crc32

PARTITIONS = 256
_RUN_ID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-8[0-9a-f]{3}-8[0-9a-f]{3}-[0-9a-f]{12}")


def partition_of(name: str) -> int:
    """Return the partition of a schedule's name or of a key."""
    return crc32(name.encode()) % PARTITIONS


def digest_of(text: str) -> str:
    """Return 32 hexadecimal digits that stand for any text."""
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def run_id(due_us: int, partition: int, seed: str | None = None) -> str:
    """Make a run's id, which is a version 8 UUID: random, or the same for the same seed.

    It begins with the due time, so that inserts land together in the index, and ends with the partition, so
    that the id alone says which database holds the run.
    """
    tail = (os.urandom(7) if seed is None else blake2b(seed.encode(), digest_size=7).digest()).hex()
    due_ms, rest_us = divmod(max(due_us, 0), 1000)
    return f"{due_ms >> 16:08x}-{due_ms & 0xFFFF:04x}-8{rest_us:03x}-8{tail[:3]}-{tail[4:]}{partition:02x}"


def partition_in(id: str) -> int:
    """Return the partition of text that is known to be a run id."""
    return int(id[-2:], 16)


def partition_of_run(id: str) -> int | None:
    """Return the partition that a run id names, or None for any other text."""
    return partition_in(id) if _RUN_ID.fullmatch(id) else None


def due_of_run(id: str) -> int:
    """Return the instant that a run id begins with."""
    return int(id[:8] + id[9:13], 16) * 1000 + int(id[15:18], 16)

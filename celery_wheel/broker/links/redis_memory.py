"""Decides how much may be pushed to a Redis that has a memory limit. It does no I/O.

A full Redis refuses workers too, since they write down each message that they take, and Celery's worker then
exits. So a burst stops short of the limit, and goes on as workers make room.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Bursts stop at this share of the limit.
_HIGH_MARK = 0.8
# What one sender pushes between two measurements. Several may push at once, on the same measurement.
_STEP = 1 / 32
# Above the mark each list may still hold this share, or a Redis that is full of other data would get nothing.
_LIST_SHARE = 0.02


def stored_bytes(size_bytes: int) -> int:
    """Estimate what messages of this size take in Redis, with base64, the envelope and the allocator's slack."""
    return size_bytes * 7 // 4 + 300


@dataclass(frozen=True)
class Memory:
    """One measurement of Redis's memory. A limit of 0 is none."""

    used_bytes: int = 0
    limit_bytes: int = 0
    evicts: bool = False

    @classmethod
    def from_info(cls, info: Mapping[str, Any]) -> "Memory":
        """Read the answer to `INFO memory`. Hosted services leave some fields out."""
        used_bytes = info.get("used_memory", 0) - info.get("mem_not_counted_for_evict", 0)
        evicts = info.get("maxmemory_policy", "noeviction") != "noeviction"
        return cls(used_bytes, info.get("maxmemory", 0), evicts)

    def allowance_bytes(self, first_bytes: int) -> float:
        """Return how much may be pushed before measuring again, when the next message takes `first_bytes`."""
        if not self.limit_bytes:
            return math.inf
        step_bytes = max(self.limit_bytes * _STEP, first_bytes)
        # While Redis receives a message it holds two copies.
        return min(step_bytes, (self.limit_bytes * _HIGH_MARK - self.used_bytes) / 2)

    def can_ever_hold(self, cost_bytes: int) -> bool:
        """Whether a message leaves room for the second copy that a worker makes as it takes it."""
        return cost_bytes <= self.limit_bytes / 2

    def may_top_up(self, length: int, cost_bytes: int, added_bytes: int) -> bool:
        """Whether a list of this length may take a message above the mark, after `added_bytes` to any lists.

        An empty list takes any message that fits, since there is nothing for its workers to drain.
        """
        free_bytes = math.inf if self.evicts else self.limit_bytes - self.used_bytes
        if not length:
            return added_bytes + cost_bytes <= free_bytes
        is_short = (length + 1) * cost_bytes <= self.limit_bytes * _LIST_SHARE
        return is_short and added_bytes + cost_bytes <= free_bytes / 2

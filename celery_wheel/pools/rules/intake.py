"""How many messages a worker takes from the broker ahead of the room that it has for them.

A message in a worker is out of reach of priorities and of idle workers. Fetching one early is worth it only where
tasks are so short that the trip to the broker would dominate, and then it is soon started.
"""

from bisect import bisect_left
from collections.abc import Sequence

# A worker fetches ahead no more than it has just run in this time.
AHEAD_S = 0.03
MOST_AHEAD = 128
# A message that was fetched ahead goes back to the broker when it has waited this long.
HOLD_S = 0.1


def expected_starts(ends_s: Sequence[float], now_s: float) -> int:
    """How many tasks will begin within `AHEAD_S`, judging by when the latest ones ended (oldest first)."""
    return min(len(ends_s) - bisect_left(ends_s, now_s - AHEAD_S), MOST_AHEAD)


def lookahead(expected: int, slots: int, limit: int) -> int:
    """How many messages to fetch ahead. Long tasks that happen to end together are at most one for each slot."""
    return min(expected, limit) if expected > slots else 0


def wanted(room: int, ahead: int, held: int) -> int:
    """How many messages to ask for. Those fetched ahead are topped up in batches, when half are left."""
    spare = held - room
    return ahead - spare if spare <= ahead // 2 else 0

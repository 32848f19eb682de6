"""Counts the firings of each partition."""

from collections import Counter

from celery_wheel.base.instants import SECOND_US

# A whole hour holds the same firings whenever it is read, for every calendar that repeats within one.
WINDOW_S = 3_600
_MINUTE_US = 60 * SECOND_US


class LoadMeter:
    """What one node fired. Guard it with a lock if threads share it."""

    def __init__(self) -> None:
        self._minutes: dict[int, Counter[int]] = {}
        self._totals: Counter[int] = Counter()

    def add(self, partition: int, count: int, now_us: int) -> None:
        minute = now_us // _MINUTE_US
        if minute not in self._minutes:
            self._forget(minute)
            self._minutes[minute] = Counter()
        self._minutes[minute][partition] += count
        self._totals[partition] += count

    def rates(self, now_us: int) -> dict[int, float]:
        """Return firings a second over the last hour, however young the node is.

        Report all of it, with the partitions that have moved away: the leader adds up every node's rates,
        which is how a partition's load outlives a move.
        """
        self._forget(now_us // _MINUTE_US)
        return {partition: count / WINDOW_S for partition, count in self._totals.items()}

    def _forget(self, minute: int) -> None:
        # Minutes far ahead are left over from before the clock was set back.
        for old in [other for other in self._minutes if abs(minute - other) > WINDOW_S // 60]:
            self._totals -= self._minutes.pop(old)

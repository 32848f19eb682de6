"""The database's clock, read without asking the database."""

import time

from celery_wheel.base.instants import SECOND_US

# As in cron, a step back of more than this is taken for the correction of a clock that was wrong.
CORRECTION_US = 3 * 3600 * SECOND_US


class Clock:
    """A monotonic clock plus its offset from the database's. Steps of the host's own clock do not reach it."""

    def __init__(self) -> None:
        self.corrections = 0
        self._offset_us = time.time_ns() // 1000 - self.local_us()
        self._observed_us: int | None = None

    def local_us(self) -> int:
        return time.monotonic_ns() // 1000

    def host_us(self) -> int:
        """Return the time by this host's own clock."""
        return time.time_ns() // 1000

    def now_us(self) -> int:
        return self.local_us() + self._offset_us

    @property
    def age_s(self) -> float:
        """The seconds since the database was last asked."""
        return (
            float("inf") if self._observed_us is None else (self.local_us() - self._observed_us) / SECOND_US
        )

    def observe(self, database_us: int, asked_us: int) -> None:
        """Learn from the database's answer, which has just come. `asked_us` is `local_us` when it was asked."""
        answered_us = self.local_us()
        # The true offset lies between these two. Erring towards the lower one makes a node late, not early.
        lowest_us, highest_us = database_us - answered_us, database_us - asked_us
        if self._observed_us is not None and self._offset_us - highest_us > CORRECTION_US:
            self.corrections += 1
        if self._observed_us is None or not lowest_us <= self._offset_us <= highest_us:
            self._offset_us = lowest_us
        self._observed_us = answered_us

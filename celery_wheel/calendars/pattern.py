"""Which readings of a wall clock match a cron line. Zones play no part here.

A reading is counted in seconds since the wall clock showed the start of 1970. Everything is arithmetic on
sorted fields, so the cost does not grow with the number of matches.
"""

from bisect import bisect_left
from calendar import monthrange
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import MAXYEAR, date
from functools import lru_cache

from cronsim import CronSim

from celery_wheel.calendars.zones import DAY_S, date_of_day, day_of_date

FIELDS = "minute, hour, day of month, month and day of week"
CACHED_LINES, CACHED_FIELDS = 16_384, 4096


# Hashed by identity, which is quick: lines with the same day fields share one.
@dataclass(frozen=True, slots=True, eq=False)
class Days:
    """The day fields, in cronsim's terms: Sunday is 0, and a pair is a weekday and its place in the month."""

    of_month: frozenset[int]
    of_week: frozenset[int | tuple[int, int]]
    need_both: bool

    def within(self, first_weekday: int, length: int) -> tuple[int, ...]:
        """List the days that match in a month of this shape, counted from 0."""
        weekdays = [(first_weekday + index) % 7 for index in range(length)]
        dates = set(self.of_month)
        if CronSim.LAST in dates:
            dates.add(length)
        if CronSim.LAST_WEEKDAY in dates:
            dates.add(length - {6: 1, 0: 2}.get(weekdays[-1], 0))
        by_month = {day - 1 for day in dates if 1 <= day <= length}
        by_week = {
            index
            for index, weekday in enumerate(weekdays)
            if weekday in self.of_week
            or (weekday, index // 7 + 1) in self.of_week
            or (index + 7 >= length and (weekday, CronSim.LAST) in self.of_week)
        }
        return tuple(sorted(by_month & by_week if self.need_both else by_month | by_week))


_days_within = lru_cache(maxsize=16_384)(Days.within)


@dataclass(frozen=True, slots=True)
class Pattern:
    """The values that each field of a line matches, in order."""

    seconds: bytes
    minutes: bytes
    hours: bytes
    months: bytes
    days: Days

    @property
    def per_day(self) -> int:
        return len(self.hours) * len(self.minutes) * len(self.seconds)

    def is_possible(self) -> bool:
        # Within 28 years each month takes every shape that it can have.
        for year in range(2000, 2028):
            for month in self.months:
                if _days_within(self.days, *_month(year, month)[1:]):
                    return True
        return False

    def first_from(self, wall_s: int) -> int:
        """Find the first match at or after a reading."""
        today, second = divmod(wall_s, DAY_S)
        rank = self._rank(second)
        if rank == self.per_day:
            today, rank = today + 1, 0
        day = next(self._days_from(today))
        return day * DAY_S + self._time(rank if day == today else 0)

    def last_between(self, start_s: int, end_s: int) -> tuple[int, int]:
        """Find the last match from `start_s` up to but without `end_s`, if there are any, and their number."""
        last_day = last_rank = count = 0
        per_day = self.per_day
        for day in self._days_from(start_s // DAY_S):
            midnight_s = day * DAY_S
            if midnight_s >= end_s:
                break
            low = self._rank(start_s - midnight_s) if start_s > midnight_s else 0
            high = self._rank(end_s - midnight_s) if end_s < midnight_s + DAY_S else per_day
            if high > low:
                last_day, last_rank, count = day, high - 1, count + high - low
        return last_day * DAY_S + self._time(last_rank), count

    def _days_from(self, day: int) -> Iterator[int]:
        start = date_of_day(day)
        months = self.months[bisect_left(self.months, start.month) :]
        for year in range(start.year, MAXYEAR + 1):
            for month in months:
                first_day, first_weekday, length = _month(year, month)
                matches = _days_within(self.days, first_weekday, length)
                for index in matches[bisect_left(matches, day - first_day) :]:
                    yield first_day + index
            months = self.months

    def _rank(self, second: int) -> int:
        """Count a day's matches that come before this second of it."""
        hour, minute = second // 3600, second // 60 % 60
        rank = bisect_left(self.hours, hour) * len(self.minutes)
        if hour not in self.hours:
            return rank * len(self.seconds)
        rank = (rank + bisect_left(self.minutes, minute)) * len(self.seconds)
        return rank + bisect_left(self.seconds, second % 60) if minute in self.minutes else rank

    def _time(self, rank: int) -> int:
        """Return the second of the day that has this `_rank`."""
        rank, second = divmod(rank, len(self.seconds))
        hour, minute = divmod(rank, len(self.minutes))
        return self.hours[hour] * 3600 + self.minutes[minute] * 60 + self.seconds[second]


@lru_cache(maxsize=2048)
def _month(year: int, month: int) -> tuple[int, int, int]:
    """Return a month's first day since 1970, the weekday of that, and its length."""
    from_monday, length = monthrange(year, month)
    return day_of_date(date(year, month, 1)), (from_monday + 1) % 7, length

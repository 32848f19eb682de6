"""Which readings of a wall clock match a recurrence rule. Zones play no part here.

dateutil walks a rule from its start, one occurrence at a time. Here it only chooses days, and the rule's interval is
arithmetic, so a search costs the same however old the start is.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from datetime import date
from functools import lru_cache
from itertools import groupby

from celery_wheel.calendars.rrules.days import DayFilter, days_of_year
from celery_wheel.calendars.rrules.parts import Parts
from celery_wheel.calendars.wall_clock import NEVER_S
from celery_wheel.calendars.zones import DAY_S, date_of_day, day_of_date

# Rules end with this year, which bounds the search for one that has no occurrence left.
LAST_YEAR = 2199
_PERIODS_S = {"HOURLY": 3600, "MINUTELY": 60, "SECONDLY": 1}

# A day since 1970, and the seconds of it that match, in order.
Match = tuple[int, Sequence[int]]


class RrulePattern:
    """The readings that match, counted as in `Pattern`. The rule's start gives its phase and does not bound it."""

    def __init__(self, parts: Parts, start_s: int) -> None:
        start_day, second = divmod(start_s, DAY_S)
        self._parts, self._start_s = parts, start_s
        self._filter = DayFilter.of(parts, date_of_day(start_day))
        self._period_s = _PERIODS_S.get(parts.frequency, DAY_S)
        self._first_period = self._period_of(start_day)
        # A unit that is shorter than the period multiplies the occurrences, and is the start's unless it is given.
        offsets = [0]
        for unit_s, given in ((3600, parts.hours), (60, parts.minutes), (1, parts.seconds)):
            if unit_s < self._period_s:
                values = given or (second // unit_s % 60,)
                offsets = [offset + value * unit_s for offset in offsets for value in values]
        self._chooses_across_days = bool(parts.positions) and parts.frequency in (
            "YEARLY",
            "MONTHLY",
            "WEEKLY",
        )
        if parts.positions and not self._chooses_across_days:
            offsets = [offsets[index] for index in _chosen(parts.positions, len(offsets))]
        self._offsets = tuple(offsets)

    @property
    def is_shorter_than_daily(self) -> bool:
        return self._period_s < DAY_S

    def first_from(self, wall_s: int) -> int:
        """Find the first match at or after a reading, or `NEVER_S`."""
        return self.nth_from(wall_s, 1)

    def nth_from(self, wall_s: int, number: int) -> int:
        """Find the match of this number, from 1, at or after a reading, or `NEVER_S`."""
        for day, seconds in self._matches_from(wall_s // DAY_S):
            index = bisect_left(seconds, wall_s - day * DAY_S) + number - 1
            if index < len(seconds):
                return day * DAY_S + seconds[index]
            number = index - len(seconds) + 1
        return NEVER_S

    def last_between(self, start_s: int, end_s: int) -> tuple[int, int]:
        """Find the last match from `start_s` up to but without `end_s`, if there are any, and their number."""
        last_s = count = 0
        for day, seconds in self._matches_from(start_s // DAY_S):
            if day * DAY_S >= end_s:
                break
            low, high = (bisect_left(seconds, bound_s - day * DAY_S) for bound_s in (start_s, end_s))
            if high > low:
                last_s, count = day * DAY_S + seconds[high - 1], count + high - low
        return last_s, count

    def _matches_from(self, first_day: int) -> Iterator[Match]:
        if self.is_shorter_than_daily:
            return ((day, self._seconds_of(day)) for day in self._days_from(first_day))
        if not self._chooses_across_days:
            return ((day, self._offsets) for day in self._days_from(first_day))
        return (match for match in self._chosen_from(first_day) if match[0] >= first_day)

    def _days_from(self, first_day: int) -> Iterator[int]:
        interval = 1 if self.is_shorter_than_daily else self._parts.interval
        for year in range(date_of_day(first_day).year, LAST_YEAR + 1):
            new_year, days = day_of_date(date(year, 1, 1)), days_of_year(self._filter, year)
            for index in range(bisect_left(days, first_day - new_year), len(days)):
                day = new_year + days[index]
                if interval == 1 or (self._period_of(day) - self._first_period) % interval == 0:
                    yield day

    def _chosen_from(self, first_day: int) -> Iterator[Match]:
        """Apply BYSETPOS to each period, from the beginning of the one that holds this day."""
        today = date_of_day(first_day)
        back = {"WEEKLY": (today.weekday() - self._parts.week_start) % 7, "MONTHLY": today.day - 1}
        first_day -= back.get(self._parts.frequency, today.timetuple().tm_yday - 1)
        for _, period in groupby(self._days_from(first_day), self._period_of):
            days, per_day = list(period), len(self._offsets)
            for index in _chosen(self._parts.positions, len(days) * per_day):
                yield days[index // per_day], (self._offsets[index % per_day],)

    def _period_of(self, day: int) -> int:
        """Number the year, month, week or day in which a day lies."""
        match self._parts.frequency:
            case "YEARLY":
                return date_of_day(day).year
            case "MONTHLY":
                return date_of_day(day).year * 12 + date_of_day(day).month
            case "WEEKLY":
                # 1970 began on a Thursday.
                return (day + 3 - self._parts.week_start) // 7
        return day

    def _seconds_of(self, day: int) -> Sequence[int]:
        parts, period_s = self._parts, self._period_s
        step_s = period_s * parts.interval
        first_s = (self._start_s // period_s * period_s - day * DAY_S) % step_s
        if first_s >= DAY_S:
            return ()
        minutes, seconds = parts.minutes if period_s <= 60 else (), parts.seconds if period_s == 1 else ()
        return _seconds_of_day(first_s, step_s, parts.hours, minutes, seconds, self._offsets)


@lru_cache(maxsize=1024)
def _seconds_of_day(
    first_s: int,
    step_s: int,
    hours: tuple[int, ...],
    minutes: tuple[int, ...],
    seconds: tuple[int, ...],
    offsets: tuple[int, ...],
) -> Sequence[int]:
    """List a day's matches, for periods shorter than a day. The lists of units narrow the periods, if given."""
    if len(offsets) == 1 and not (hours or minutes or seconds):
        return range(first_s + offsets[0], DAY_S, step_s)
    periods = (
        at_s
        for at_s in range(first_s, DAY_S, step_s)
        if (not hours or at_s // 3600 in hours)
        and (not minutes or at_s // 60 % 60 in minutes)
        and (not seconds or at_s % 60 in seconds)
    )
    return array("I", (at_s + offset for at_s in periods for offset in offsets))


def _chosen(positions: tuple[int, ...], length: int) -> list[int]:
    """Turn BYSETPOS, which counts from 1 or from the end, into indexes."""
    return sorted({place - 1 if place > 0 else length + place for place in positions if abs(place) <= length})

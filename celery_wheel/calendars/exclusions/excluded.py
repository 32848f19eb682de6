"""The times that a list of exclusions covers in one zone."""

from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache

from celery_wheel.calendars.exclusions.periods import HOLIDAYS, WEEKENDS, Period, holidays_of
from celery_wheel.calendars.zones import DAY_US, date_of_day, instant_of_wall_us, wall_of_instant_us

# Parts of a day, each from one time on the wall clock up to another, in microseconds and in order.
Hours = tuple[tuple[int, int], ...]
WHOLE_DAY: Hours = ((0, DAY_US),)


class ExcludedTimes:
    """Whole days that are excluded, and the periods of blackouts. Days are counted from 1970 on the wall clock."""

    def __init__(self, zone: str, names: tuple[str, ...], periods: tuple[Period, ...]) -> None:
        self._zone, self._has_weekends = zone, WEEKENDS in names
        self._places = [name.removeprefix(HOLIDAYS) for name in names if name.startswith(HOLIDAYS)]
        # The start and the end of each period by turns, so a time is inside one if an odd number lie before it.
        self._bounds_us = _merged(period.instants_us(zone) for period in periods)
        self._wall_bounds_us = sorted(wall_of_instant_us(zone, bound_us) for bound_us in self._bounds_us)
        self.hours_of = lru_cache(maxsize=1024)(self._hours_of)
        self._is_day_off = lru_cache(maxsize=1024)(self._find_day_off)

    def end_of(self, at_us: int) -> int | None:
        """Return when the day or period that excludes an instant ends, or None if it is not excluded."""
        if (index := bisect_right(self._bounds_us, at_us)) % 2:
            return self._bounds_us[index]
        day = wall_of_instant_us(self._zone, at_us) // DAY_US
        if self._is_day_off(day):
            return max(instant_of_wall_us(self._zone, (day + 1) * DAY_US), at_us + 1)
        return None

    def _hours_of(self, day: int) -> Hours:
        """List the excluded parts of a day. Near a change of the clocks they may be off by that change."""
        if self._is_day_off(day):
            return WHOLE_DAY
        midnight_us, bounds_us = day * DAY_US, self._wall_bounds_us
        first = bisect_right(bounds_us, midnight_us) // 2 * 2
        last = bisect_right(bounds_us, midnight_us + DAY_US - 1)
        return tuple(
            (max(bounds_us[index] - midnight_us, 0), min(bounds_us[index + 1] - midnight_us, DAY_US))
            for index in range(first, last, 2)
        )

    def _find_day_off(self, day: int) -> bool:
        date = date_of_day(day)
        if self._has_weekends and date.weekday() >= 5:
            return True
        return any(day in holidays_of(place, date.year) for place in self._places)


# Many schedules share one list of exclusions.
excluded_times = lru_cache(maxsize=1024)(ExcludedTimes)


def free_of(hours: Hours) -> Hours:
    """List the parts of a day that are not among these."""
    bounds = [0, *(bound for pair in hours for bound in pair), DAY_US]
    return tuple((start, end) for start, end in zip(bounds[::2], bounds[1::2], strict=True) if start < end)


def shared(some: Hours, others: Hours) -> Hours:
    """List the parts of a day that are in both."""
    overlaps = ((max(one[0], other[0]), min(one[1], other[1])) for one in some for other in others)
    return tuple((start, end) for start, end in overlaps if start < end)


def _merged(periods_us: Iterable[tuple[int, int]]) -> list[int]:
    bounds_us: list[int] = []
    for start_us, end_us in sorted(periods_us):
        if bounds_us and start_us <= bounds_us[-1]:
            bounds_us[-1] = max(bounds_us[-1], end_us)
        else:
            bounds_us += start_us, end_us
    return bounds_us

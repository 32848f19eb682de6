"""The days of a year that a rule's BYDAY, BYMONTH and such parts allow, as dateutil works them out."""

from calendar import isleap
from datetime import date, datetime
from functools import lru_cache
from typing import NamedTuple

from dateutil import rrule

from celery_wheel.calendars.rrules.parts import Parts, Weekday

_EVERY_MONTH = tuple(range(1, 13))
_EVERY_WEEKDAY = tuple(map(Weekday, range(7)))


class DayFilter(NamedTuple):
    """The parts of a rule that choose days, with what its start implies. Many rules share one."""

    months: tuple[int, ...]
    weekdays: tuple[Weekday, ...]
    month_days: tuple[int, ...]
    year_days: tuple[int, ...]
    weeks: tuple[int, ...]
    easter_days: tuple[int, ...]
    week_start: int

    @classmethod
    def of(cls, parts: Parts, start: date) -> "DayFilter":
        months, weekdays, month_days = parts.months, parts.weekdays, parts.month_days
        if not (weekdays or month_days or parts.year_days or parts.weeks or parts.easter_days):
            if parts.frequency == "YEARLY":
                months = months or (start.month,)
            if parts.frequency in ("YEARLY", "MONTHLY"):
                month_days = (start.day,)
            if parts.frequency == "WEEKLY":
                weekdays = (Weekday(start.weekday()),)
        if parts.frequency == "MONTHLY":
            # With months named, dateutil counts "the second Tuesday" within each month.
            months = months or _EVERY_MONTH
        weekdays = weekdays or _EVERY_WEEKDAY
        return cls(
            months, weekdays, month_days, parts.year_days, parts.weeks, parts.easter_days, parts.week_start
        )


def _shape(year: int) -> tuple[int, bool, bool]:
    return date(year, 1, 1).weekday(), isleap(year), isleap(year - 1)


_YEAR_OF_SHAPE = {_shape(year): year for year in range(2001, 2029)}


@lru_cache(maxsize=16_384)
def days_of_year(days: DayFilter, year: int) -> tuple[int, ...]:
    """List the days that match, in order, where 1 January is 0."""
    # Years of one shape match alike, but for Easter, so dateutil is asked about 21 years at most.
    if not days.easter_days and (alike := _YEAR_OF_SHAPE[_shape(year)]) != year:
        return days_of_year(days, alike)
    first, found = datetime(year, 1, 1), set[int]()  # noqa: DTZ001
    # dateutil wants a day to match both kinds of weekday, where the RFC wants either.
    for is_numbered in (False, True):
        if weekdays := [
            rrule.weekday(day, place or None) for day, place in days.weekdays if bool(place) is is_numbered
        ]:
            matches = rrule.rrule(
                rrule.YEARLY,
                first,
                # The next period lies beyond the last year, so a rule that never matches is not searched for.
                interval=10_000,
                wkst=days.week_start,
                byweekday=weekdays,
                bymonth=days.months or None,
                bymonthday=days.month_days or None,
                byyearday=days.year_days or None,
                byweekno=days.weeks or None,
                byeaster=days.easter_days or None,
            )
            found.update((match - first).days for match in matches)
    return tuple(sorted(found))

"""What can be excluded: weekends, the public holidays of a place, and the periods of a blackout."""

import re
from collections.abc import Iterable
from datetime import date, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import read_instant, to_us
from celery_wheel.base.text import check_name
from celery_wheel.calendars.zones import DAY_US, day_of_date, instant_of_wall_us

WEEKENDS = "weekends"
HOLIDAYS = "holidays:"
MOST_EXCLUSIONS = 20
MOST_PERIODS = 200
_YEARS = range(1970, 2200)
# ISO 8601 writes a period as START/END. A slash within a date, as in 24/12/2030, is not that.
_BETWEEN_BOUNDS = re.compile(r"(?: to |/)(?=\s*\d{4}-)")


class Period(NamedTuple):
    """A part of a blackout: dates, both of which it includes, or aware datetimes, of which it leaves out the end."""

    start: date
    end: date

    def instants_us(self, zone: str) -> tuple[int, int]:
        """Return when it begins and ends. Dates are days in the zone."""
        if isinstance(self.start, datetime) and isinstance(self.end, datetime):
            return to_us(self.start), to_us(self.end)
        first, last = map(day_of_date, self)
        return instant_of_wall_us(zone, first * DAY_US), instant_of_wall_us(zone, (last + 1) * DAY_US)

    def to_json(self) -> list[str]:
        return [bound.isoformat() for bound in self]


def read_periods(given: object) -> tuple[Period, ...]:
    """Check a blackout's periods. Each is a pair of dates or of aware datetimes, one date, or such as text."""
    if not isinstance(given, Iterable) or isinstance(given, str | bytes | dict):
        raise InvalidError(
            f"periods is {given!r}, but must be a list of (start, end) pairs or dates.", "periods"
        )
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(one, date | str) for one in given):
        raise InvalidError(
            "periods is one pair, which could mean a period or two days. Write [(start, end)] or [one, other].",
            "periods",
        )
    periods: list[Period] = []
    for one in given:
        if len(periods) == MOST_PERIODS:
            raise InvalidError(
                f"A blackout has at most {MOST_PERIODS} periods. Leave out past ones.", "periods"
            )
        bounds = _BETWEEN_BOUNDS.split(one, maxsplit=1) if isinstance(one, str) else [one]
        pair = one if isinstance(one, list | tuple) else (bounds[0], bounds[-1])
        if len(pair) != 2:
            raise InvalidError(f"A period is {one!r}, but must be a (start, end) pair or a date.", "periods")
        start, end = map(_read_bound, pair)
        if type(start) is not type(end):
            raise InvalidError(
                f"The period from {start} to {end} mixes a date and a time. Use one kind.", "periods"
            )
        if end < start or (end == start and isinstance(end, datetime)):
            raise InvalidError(f"The period from {start} to {end} does not end after it starts.", "periods")
        periods.append(Period(start, end))
    return tuple(periods)


def _read_bound(value: object) -> date:
    if isinstance(value, datetime) or (isinstance(value, str) and ":" in value):
        value = read_instant(value, "periods")
    elif isinstance(value, str):
        try:
            value = date.fromisoformat(value.strip())
        except ValueError:
            raise InvalidError(f"{value!r} is not a date. Write it as 2030-12-24.", "periods") from None
    if not isinstance(value, date) or value.year not in _YEARS:
        raise InvalidError(
            f"{value} is not a date or time in the years {_YEARS[0]} to {_YEARS[-1]}.", "periods"
        )
    return value


def read_exclusions(given: object) -> tuple[str, ...]:
    """Check the names in `exclude`, which is a list or text with commas. Blackouts are looked up elsewhere."""
    names = given.split(",") if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InvalidError(
            f"exclude is {given!r}, but must be a list of names, such as ['weekends', 'holidays:DE-BY'].",
            "exclude",
        )
    if len(names) > MOST_EXCLUSIONS:
        raise InvalidError(f"exclude has {len(names)} names, and the limit is {MOST_EXCLUSIONS}.", "exclude")
    return tuple(dict.fromkeys(_read_exclusion(name.strip()) for name in names if name.strip()))


def _read_exclusion(name: str) -> str:
    if name.lower() == WEEKENDS:
        return WEEKENDS
    if name.lower().partition(":")[0].strip() == "holidays":
        return HOLIDAYS + _checked_place(name.partition(":")[2].strip().upper())
    return check_name(name, "exclude")


def is_blackout(name: str) -> bool:
    """Whether a name in `exclude` stands for a blackout, and not for weekends or holidays."""
    return name.lower().partition(":")[0].strip() not in (WEEKENDS, "holidays")


@lru_cache(maxsize=256)
def _checked_place(place: str) -> str:
    country, _, region = place.partition("-")
    library = _holidays_library()
    try:
        regions = library.country_holidays(country).subdivisions if country.isalpha() else None
    except NotImplementedError:
        regions = None
    if regions is None:
        raise InvalidError(
            f"exclude names the holidays of {country!r}, which is not a known country. "
            "Write its ISO code, as in 'holidays:DE' or 'holidays:US-NY'.",
            "exclude",
        )
    by_spelling = {one.upper(): one for one in regions}
    if region and region not in by_spelling:
        mend = suggest(region, regions) or f" Its regions are: {', '.join(regions) or 'none'}."
        raise InvalidError(f"exclude names {region!r}, which is not a region of {country}.{mend}", "exclude")
    return f"{country}-{by_spelling[region]}" if region else country


@lru_cache(maxsize=4096)
def holidays_of(place: str, year: int) -> frozenset[int]:
    """List the public holidays of a checked place, as days since 1970."""
    country, _, region = place.partition("-")
    found = _holidays_library().country_holidays(country, subdiv=region or None, years=year)
    return frozenset(map(day_of_date, found))


def knows_holidays(names: Iterable[str], year: int) -> bool:
    """Whether the holidays of that year are known, for each place among these exclusions."""
    countries = (name.removeprefix(HOLIDAYS).partition("-")[0] for name in names if name.startswith(HOLIDAYS))
    return all(year <= _last_year_of(country) for country in countries)


@lru_cache(maxsize=256)
def _last_year_of(country: str) -> int:
    return int(_holidays_library().country_holidays(country).end_year)


def _holidays_library() -> Any:
    try:
        import holidays
    except ImportError:
        raise InvalidError(
            "Public holidays need a package. Install celery-wheel[holidays].", "exclude"
        ) from None
    return holidays

"""A recurrence rule in plain words."""

from collections.abc import Iterable
from datetime import datetime

from celery_wheel.calendars.rrules.days import DayFilter
from celery_wheel.calendars.rrules.parts import FREQUENCIES, Parts, Weekday

_UNITS = dict(zip(FREQUENCIES, ("year", "month", "week", "day", "hour", "minute", "second"), strict=True))
# The standard library's names follow the process's locale.
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_MOST_TIMES = 6


def explain(parts: Parts, start: datetime) -> str:
    """Describe a rule that begins at this local time."""
    unit, days = _UNITS[parts.frequency], DayFilter.of(parts, start.date())
    words = [f"Every {unit}" if parts.interval == 1 else f"Every {parts.interval} {unit}s"]
    if len(days.weekdays) < 7 or any(one.place for one in days.weekdays):
        words.append(f"on {listed(map(_weekday, days.weekdays))}")
    for places, noun in ((days.month_days, "day of the month"), (days.year_days, "day of the year")):
        if places:
            words.append(f"on the {listed(map(_place, places))} {noun}")
    if days.easter_days:
        words.append(f"on day {listed(f'{day:+}' for day in days.easter_days)} from Easter Sunday")
    if days.weeks:
        words.append(f"in the {listed(map(_place, days.weeks))} week")
    if 0 < len(days.months) < 12:
        words.append(f"in {listed(_MONTHS[month - 1] for month in days.months)}")
    text = " ".join([*words, *_times(parts, start)])
    if parts.positions:
        text += f", but only the {listed(map(_place, parts.positions))} of those in each {unit}"
    text += f", from {start:%Y-%m-%d}"
    if parts.until:
        text += f" until {parts.until[:4]}-{parts.until[4:6]}-{parts.until[6:8]}"
    return f"{text}, {parts.count} times" if parts.count else text


def listed(items: Iterable[object]) -> str:
    """Join items as "a, b and c"."""
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def _times(parts: Parts, start: datetime) -> list[str]:
    # The units that are shorter than the period are the start's, unless the rule names them.
    rank = FREQUENCIES.index(parts.frequency)
    hours = parts.hours or ((start.hour,) if rank < 4 else ())
    minutes = parts.minutes or ((start.minute,) if rank < 5 else ())
    seconds = parts.seconds or ((start.second,) if rank < 6 else ())
    if 0 < len(hours) * len(minutes) * len(seconds) <= _MOST_TIMES:
        times = (f"{h:02}:{m:02}:{s:02}".removesuffix(":00") for h in hours for m in minutes for s in seconds)
        return [f"at {listed(times)}"]
    units = (
        ("at second", () if seconds == (0,) and rank < 6 else seconds),
        ("at minute", minutes),
        ("in hour", hours),
    )
    return [f"{words} {listed(values)}" for words, values in units if values]


def _weekday(weekday: Weekday) -> str:
    return f"the {_place(weekday.place)} {_DAYS[weekday.day]}" if weekday.place else _DAYS[weekday.day]


def _place(place: int) -> str:
    if place < 0:
        return "last" if place == -1 else f"{_place(-place)} last"
    ending = {1: "st", 2: "nd", 3: "rd"}.get(place % 10, "th")
    return f"{place}{'th' if 11 <= place % 100 <= 13 else ending}"

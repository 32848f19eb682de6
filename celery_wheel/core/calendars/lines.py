"""Reading and writing the two dialects of cron line: Unix's, through cronsim, and Celery's."""

import re
from collections.abc import Collection, Iterable
from datetime import datetime, timezone
from functools import lru_cache
from itertools import groupby
from typing import Any

from cronsim import CronSim, CronSimError

from celery_wheel.core.calendars.pattern import Days, Pattern
from celery_wheel.core.calendars.wall_clock import Rule, Skipped
from celery_wheel.core.errors import InvalidError, suggest

LONGEST_LINE = 1000

_CACHED_LINES = 16_384
_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_FIELDS = "minute, hour, day of month, month and day of week"
_MENDS = {
    "Wrong number of fields": f"Give {_FIELDS}, with seconds in front if you need them",
    "Bad second": "Use 0 to 59",
    "Bad minute": "Use 0 to 59",
    "Bad hour": "Use 0 to 23, with ranges that run upward, such as 22-23,0-2",
    "Bad day-of-month": "Use 1 to 31, L or LW, and a day that the month has",
    "Bad month": "Use 1 to 12 or jan to dec",
    "Bad day-of-week": "Use 0 to 7 or sun to sat, with ranges that run upward, such as fri-7",
}
_RANGES = (range(60), range(24), range(1, 32), range(1, 13), range(7))


def checked_text(line: object, field: str) -> str:
    if not isinstance(line, str):
        raise InvalidError(f"{field} is {line!r}, but must be text such as '0 9 * * mon-fri'.", field)
    if len(line) > LONGEST_LINE:
        raise InvalidError(f"{field} has {len(line)} characters. Shorten it to {LONGEST_LINE}.", field)
    return line


@lru_cache(maxsize=_CACHED_LINES)
def tidy_cron(line: str) -> str:
    """A Unix line with single spaces, in lower case but for L and LW, and with nicknames spelled out."""
    line = " ".join(line.lower().split())
    if line.startswith("@") and line not in _NICKNAMES:
        raise InvalidError(
            f"cron is {line!r}, which is not one of {', '.join(_NICKNAMES)}." + suggest(line, _NICKNAMES),
            "cron",
        )
    return _NICKNAMES.get(line) or re.sub(r"(?<![a-z])lw?\b", lambda last: last[0].upper(), line)


def explain(line: str) -> str:
    text = parse_cron(line).explain()
    # cronsim ends every ordinal above ten in "th".
    for right in ("21st", "22nd", "23rd", "31st"):
        text = text.replace(f"{right[:2]}th", right)
    return text


def parse_cron(line: str) -> CronSim:
    try:
        return CronSim(line, datetime(2000, 1, 1, tzinfo=timezone.utc))
    except CronSimError as error:
        mend = _MENDS.get(str(error), f"Give {_FIELDS}")
        raise InvalidError(f"cron is {line!r}: {str(error).lower()}. {mend}.", "cron") from None


@lru_cache(maxsize=_CACHED_LINES)
def cron_rule(line: str) -> Rule:
    parsed = parse_cron(line)
    weekdays = (day % 7 if isinstance(day, int) else (day[0] % 7, day[1]) for day in parsed.weekdays)
    days = _days(frozenset(parsed.days), frozenset(weekdays), parsed.day_and)
    pattern = _pattern("cron", line, days, parsed.seconds, parsed.minutes, parsed.hours, parsed.months)
    fields = line.split()
    # As in Debian's cron, a line names fixed times of day unless its minute or hour begins with a star.
    if len(fields) == 5 and not fields[0].startswith("*") and not fields[1].startswith("*"):
        return Rule(pattern, Skipped.AT_THE_JUMP, fires_when_repeated=False)
    return Rule(pattern, Skipped.DROPPED, fires_when_repeated=True)


@lru_cache(maxsize=_CACHED_LINES)
def tidy_crontab(line: str) -> str:
    """The one spelling of all the Celery lines that match the same values."""
    return crontab_line(*_crontab_values(line))


@lru_cache(maxsize=_CACHED_LINES)
def crontab_rule(line: str) -> Rule:
    minutes, hours, of_month, months, of_week = _crontab_values(line)
    pattern = _pattern("crontab", line, _days(of_month, of_week, True), [0], minutes, hours, months)
    # Celery is silent through a repeated hour even when all hours are named. That is corrected here.
    return Rule(pattern, Skipped.MOVED_BY_THE_JUMP, fires_when_repeated=len(hours) == 24)


def crontab_line(*fields: Iterable[int]) -> str:
    """Write the values of minute, hour, day of month, month and day of week as Celery reads them."""
    return " ".join(map(_field_text, map(frozenset, fields), _RANGES))


def crontab_values(schedule: Any) -> list[frozenset[int]]:
    """The values of a Celery `crontab`, in the order of a line."""
    fields = (
        schedule.minute,
        schedule.hour,
        schedule.day_of_month,
        schedule.month_of_year,
        schedule.day_of_week,
    )
    return [frozenset(field) for field in fields]


def _crontab_values(line: str) -> list[frozenset[int]]:
    if len(fields := line.split()) != len(_RANGES):
        raise InvalidError(f"crontab is {line!r}: wrong number of fields. Give {_FIELDS}.", "crontab")
    try:
        return list(map(_field_values, fields, _RANGES))
    except ValueError as error:
        raise InvalidError(
            f"crontab is {line!r}: {str(error).rstrip('.')}. Give {_FIELDS} as Celery reads them.", "crontab"
        ) from None


@lru_cache(maxsize=2048)
def _field_values(text: str, whole: range) -> frozenset[int]:
    from celery.schedules import ParseException, crontab_parser

    try:
        return frozenset(crontab_parser(len(whole), whole.start).parse(text))
    except ParseException as error:
        raise ValueError(error) from None


@lru_cache(maxsize=2048)
def _field_text(values: frozenset[int], whole: range) -> str:
    ordered = sorted(map(int, values))
    if not ordered:
        raise InvalidError("crontab has a field with no values, so it never fires. Give it some.", "crontab")
    step = ordered[1] - ordered[0] if len(ordered) > 2 else 0
    if step and ordered == list(whole[::step]):
        return "*" if step == 1 else f"*/{step}"
    runs = [[value for _, value in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)


# Many lines share their day fields, and one copy of those saves kilobytes for each.
_days = lru_cache(maxsize=2048)(Days)


def _pattern(field: str, line: str, days: Days, *values: Collection[int]) -> Pattern:
    seconds, minutes, hours, months = (bytes(sorted(each)) for each in values)
    pattern = Pattern(seconds, minutes, hours, months, days)
    if not pattern.is_possible():
        raise InvalidError(f"{field} is {line!r}, but no date matches it. Name a day that exists.", field)
    return pattern

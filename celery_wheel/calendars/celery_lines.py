"""The fields of Celery's `crontab`, written as a line in Unix order."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import groupby
from typing import Any

from celery_wheel.base.errors import InvalidError
from celery_wheel.calendars.pattern import CACHED_FIELDS, CACHED_LINES, FIELDS, Days, Pattern
from celery_wheel.calendars.wall_clock import Rule, Skipped

_RANGES = (range(60), range(24), range(1, 32), range(1, 13), range(7))
# Many lines share their day fields, and one copy of those saves kilobytes for each.
_days = lru_cache(maxsize=CACHED_FIELDS)(Days)


@lru_cache(maxsize=CACHED_LINES)
def tidy(line: str) -> str:
    """Return the one spelling of all the lines that match the same values."""
    return line_of(*_read(line))


@lru_cache(maxsize=CACHED_LINES)
def rule(line: str) -> Rule[Pattern]:
    """Compile a line, or raise `InvalidError`."""
    minutes, hours, of_month, months, of_week = _read(line)
    days = _days(of_month, of_week, True)
    pattern = Pattern(bytes([0]), bytes(sorted(minutes)), bytes(sorted(hours)), bytes(sorted(months)), days)
    # Celery is silent through a repeated hour even when all hours are named. That is corrected here.
    return Rule(pattern, Skipped.MOVED_BY_THE_JUMP, fires_when_repeated=len(hours) == 24)


def line_of(*fields: Iterable[int]) -> str:
    """Write the values of minute, hour, day of month, month and day of week as Celery reads them."""
    return " ".join(map(_field_text, map(frozenset, fields), _RANGES))


def line_of_crontab(crontab: Any) -> str:
    """Write one of Celery's `crontab` objects as a line."""
    return line_of(
        crontab.minute, crontab.hour, crontab.day_of_month, crontab.month_of_year, crontab.day_of_week
    )


def _read(line: str) -> list[frozenset[int]]:
    if len(fields := line.split()) != len(_RANGES):
        raise InvalidError(f"crontab is {line!r}: wrong number of fields. Give {FIELDS}.", "crontab")
    try:
        return list(map(_field_values, fields, _RANGES))
    except ValueError as error:
        raise InvalidError(
            f"crontab is {line!r}: {str(error).rstrip('.')}. Give {FIELDS} as Celery reads them.", "crontab"
        ) from None


@lru_cache(maxsize=CACHED_FIELDS)
def _field_values(text: str, whole: range) -> frozenset[int]:
    from celery.schedules import ParseException, crontab_parser

    try:
        return frozenset(crontab_parser(len(whole), whole.start).parse(text))
    except ParseException as error:
        raise ValueError(error) from None


@lru_cache(maxsize=CACHED_FIELDS)
def _field_text(values: frozenset[int], whole: range) -> str:
    ordered = sorted(map(int, values))
    if not ordered:
        raise InvalidError("crontab has a field with no values, so it never fires. Give it some.", "crontab")
    step = ordered[1] - ordered[0] if len(ordered) > 2 else 0
    if step and ordered == list(whole[::step]):
        return "*" if step == 1 else f"*/{step}"
    runs = [[value for _, value in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(map(str, run)) for run in runs)

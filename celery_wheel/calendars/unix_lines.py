"""Unix's cron lines, as cronsim reads them.

Lines differ far more than their fields do, so each field is read on its own and remembered.
"""

import re
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any

from cronsim import CronSim, CronSimError
from cronsim.cronsim import Field

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.calendars.pattern import CACHED_FIELDS, CACHED_LINES, FIELDS, Days, Pattern
from celery_wheel.calendars.wall_clock import Rule, Skipped

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_MENDS = {
    "Wrong number of fields": f"Give {FIELDS}, with seconds in front if you need them",
    "Bad second": "Use 0 to 59",
    "Bad minute": "Use 0 to 59",
    "Bad hour": "Use 0 to 23, with ranges that run upward, such as 22-23,0-2",
    "Bad day-of-month": "Use 1 to 31, L or LW",
    "Bad month": "Use 1 to 12 or jan to dec",
    "Bad day-of-week": "Use 0 to 7 or sun to sat, with ranges that run upward, such as fri-7",
}
_LAST = re.compile(r"(?<![a-z])lw?\b")


def tidy(line: str) -> str:
    """Return a line with single spaces, in lower case but for L and LW, and with a nickname spelled out."""
    line = " ".join(line.lower().split())
    if not line.startswith("@"):
        return _LAST.sub(lambda last: last[0].upper(), line) if "l" in line else line
    if line not in _NICKNAMES:
        raise InvalidError(
            f"cron is {line!r}, which is not one of {', '.join(_NICKNAMES)}." + suggest(line, _NICKNAMES),
            "cron",
        )
    return _NICKNAMES[line]


def explain(line: str) -> str:
    """Put a line in plain words."""
    text = CronSim(line, datetime(2000, 1, 1, tzinfo=timezone.utc)).explain()
    # cronsim ends every ordinal above ten in "th".
    for right in ("21st", "22nd", "23rd", "31st"):
        text = text.replace(f"{right[:2]}th", right)
    return text


@lru_cache(maxsize=CACHED_LINES)
def rule(line: str) -> Rule[Pattern]:
    """Compile a line, or raise `InvalidError`."""
    fields = line.upper().split()
    try:
        pattern = _pattern(["0", *fields] if len(fields) == 5 else fields)
    except CronSimError as error:
        raise InvalidError(f"cron is {line!r}: {str(error).lower()}. {_MENDS[str(error)]}.", "cron") from None
    # As in Debian's cron, a line names fixed times of day unless its minute or hour begins with a star.
    if len(fields) == 5 and not fields[0].startswith("*") and not fields[1].startswith("*"):
        return Rule(pattern, Skipped.AT_THE_JUMP, fires_when_repeated=False)
    return Rule(pattern, Skipped.DROPPED, fires_when_repeated=True)


def _pattern(fields: list[str]) -> Pattern:
    if len(fields) != 6:
        raise CronSimError("Wrong number of fields")
    second, minute, hour, of_month, month, of_week = fields
    return Pattern(
        _values(Field.SECOND, second),
        _values(Field.MINUTE, minute),
        _values(Field.HOUR, hour),
        _values(Field.MONTH, month),
        _days(of_month, of_week),
    )


@lru_cache(maxsize=CACHED_FIELDS)
def _values(field: Field, text: str) -> bytes:
    values: set[Any] = field.parse(text)
    return bytes(sorted(values))


@lru_cache(maxsize=CACHED_FIELDS)
def _days(of_month: str, of_week: str) -> Days:
    dates: set[Any] = Field.DAY.parse(of_month)
    weekdays = (day % 7 if isinstance(day, int) else (day[0] % 7, day[1]) for day in Field.DOW.parse(of_week))
    # As in Debian's cron, either field may match unless one of them begins with a star.
    return Days(frozenset(dates), frozenset(weekdays), of_month.startswith("*") or of_week.startswith("*"))

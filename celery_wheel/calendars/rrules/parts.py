"""The text of a recurrence rule, read into its parts."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.calendars.pattern import CACHED_LINES

LONGEST_RULE = 1000
FREQUENCIES = ("YEARLY", "MONTHLY", "WEEKLY", "DAILY", "HOURLY", "MINUTELY", "SECONDLY")
WEEKDAYS = ("MO", "TU", "WE", "TH", "FR", "SA", "SU")

# The field, and the lowest and highest number, of each part that lists numbers. BYEASTER is dateutil's own.
_LISTS = {
    "BYSECOND": ("seconds", 0, 59),
    "BYMINUTE": ("minutes", 0, 59),
    "BYHOUR": ("hours", 0, 23),
    "BYMONTHDAY": ("month_days", -31, 31),
    "BYYEARDAY": ("year_days", -366, 366),
    "BYWEEKNO": ("weeks", -53, 53),
    "BYMONTH": ("months", 1, 12),
    "BYSETPOS": ("positions", -366, 366),
    "BYEASTER": ("easter_days", -80, 249),
}
_NAMES = ("FREQ", "INTERVAL", "COUNT", "UNTIL", "WKST", "BYDAY", *_LISTS)
_NUMBER = re.compile(r"[+-]?[0-9]{1,9}")
_WEEKDAY = re.compile(rf"([+-]?[0-9]{{1,2}})?({'|'.join(WEEKDAYS)})")
_UNTIL = re.compile(r"[0-9]{8}(T[0-9]{6}Z?)?")


class Weekday(NamedTuple):
    """A day of the week, where Monday is 0. With a `place` other than 0, that one of its month or year."""

    day: int
    place: int = 0


@dataclass(frozen=True, slots=True)
class Parts:
    """A rule's parts. An empty list is a part that the rule does not have."""

    frequency: str
    interval: int = 1
    count: int | None = None
    until: str | None = None
    week_start: int = 0
    weekdays: tuple[Weekday, ...] = ()
    seconds: tuple[int, ...] = ()
    minutes: tuple[int, ...] = ()
    hours: tuple[int, ...] = ()
    month_days: tuple[int, ...] = ()
    year_days: tuple[int, ...] = ()
    weeks: tuple[int, ...] = ()
    months: tuple[int, ...] = ()
    positions: tuple[int, ...] = ()
    easter_days: tuple[int, ...] = ()


def tidy(text: object) -> str:
    """Return the rule as it is stored: in capitals, without spaces or the `RRULE:` of an iCalendar file."""
    if not isinstance(text, str):
        raise InvalidError(f"rrule is {text!r}, but must be text such as 'FREQ=WEEKLY;BYDAY=TU'.", "rrule")
    if len(text) > LONGEST_RULE:
        raise InvalidError(f"rrule has {len(text)} characters. Shorten it to {LONGEST_RULE}.", "rrule")
    return "".join(text.upper().split()).removeprefix("RRULE:").strip(";")


@lru_cache(maxsize=CACHED_LINES)
def read_parts(text: str) -> Parts:
    """Read a tidy rule, or refuse it with the name of the part that is wrong."""
    if "DTSTART" in text:
        raise InvalidError("rrule has a DTSTART. Remove it, and give that time as start.", "rrule")
    fields: dict[str, Any] = {}
    for part in filter(None, text.split(";")):
        name, _, value = part.partition("=")
        if name not in _NAMES:
            raise InvalidError(f"rrule has no part {name!r}.{suggest(name, _NAMES)}", "rrule")
        field, read = _read_part(name, value)
        if fields.setdefault(field, read) is not read or text.count(f"{name}=") > 1:
            raise InvalidError(f"rrule has {name} twice. Remove one.", "rrule")
    if "frequency" not in fields:
        raise InvalidError("rrule has no FREQ. Begin it with one, as in 'FREQ=WEEKLY;BYDAY=TU'.", "rrule")
    parts = Parts(**fields)
    if any(one.place for one in parts.weekdays):
        if parts.frequency not in ("YEARLY", "MONTHLY"):
            raise InvalidError(
                "rrule numbers a day in BYDAY, which needs FREQ=MONTHLY or YEARLY. "
                "For every second Tuesday, write FREQ=WEEKLY;INTERVAL=2;BYDAY=TU.",
                "rrule",
            )
        if (parts.frequency == "MONTHLY" or parts.months) and any(
            abs(one.place) > 5 for one in parts.weekdays
        ):
            raise _wrong("BYDAY", "a number over 5", "one from -5 to 5, as no month has more of a weekday")
    return parts


def _read_part(name: str, value: str) -> tuple[str, object]:
    match name:
        case "FREQ":
            return "frequency", FREQUENCIES[_choice(name, value, FREQUENCIES)]
        case "WKST":
            return "week_start", _choice(name, value, WEEKDAYS)
        case "INTERVAL" | "COUNT":
            return name.lower(), _number(name, value, 1, 999_999_999)
        case "UNTIL":
            if not _UNTIL.fullmatch(value):
                raise _wrong(name, value, "a date such as 20301231, or a time such as 20301231T235900Z")
            return "until", value
        case "BYDAY":
            return "weekdays", tuple(sorted(set(map(_weekday, value.split(",")))))
    field, lowest, highest = _LISTS[name]
    return field, tuple(sorted({_number(name, one, lowest, highest) for one in value.split(",")}))


def _choice(name: str, value: str, choices: tuple[str, ...]) -> int:
    if value not in choices:
        raise _wrong(name, value, f"one of {', '.join(choices)}")
    return choices.index(value)


def _number(name: str, value: str, lowest: int, highest: int) -> int:
    # Where a negative number counts from the end, there is no place 0.
    has_zero = lowest >= 0 or name == "BYEASTER"
    if not _NUMBER.fullmatch(value) or not lowest <= int(value) <= highest or not (has_zero or int(value)):
        raise _wrong(name, value, f"a number from {lowest} to {highest}{'' if has_zero else ', and not 0'}")
    return int(value)


def _weekday(value: str) -> Weekday:
    if not (match := _WEEKDAY.fullmatch(value)):
        raise _wrong("BYDAY", value, "a day such as TU, 2TU or -1FR")
    return Weekday(WEEKDAYS.index(match[2]), _number("BYDAY", match[1], -53, 53) if match[1] else 0)


def _wrong(name: str, value: str, wanted: str) -> InvalidError:
    return InvalidError(f"{name} in the rrule is {value!r}, but must be {wanted}.", "rrule")

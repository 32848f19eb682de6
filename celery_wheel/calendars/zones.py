"""Time zones by name, and the spans of time over which a zone's offset holds still."""

import re
from bisect import bisect_left
from datetime import date, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import SECOND_US

DAY_S = 86_400
DAY_US = DAY_S * SECOND_US

_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_CHUNK_S = 360 * DAY_S
_FIXED = re.compile(r"(?:UTC)?([+-])([01][0-9]|2[0-3]):([0-5][0-9])")
# These name a different zone on each host, and nodes must agree.
_HOST_ZONES = ("local", "localtime")


class Span(NamedTuple):
    """A time in which a zone's offset holds. The clocks moved by `jump_s` at `start_s`, and may at `end_s`."""

    start_s: int
    end_s: int
    offset_s: int
    jump_s: int


def checked_zone(name: object) -> str:
    """Return the name under which a zone is stored. An unknown zone is refused."""
    if isinstance(name, tzinfo):
        return zone_name(name)
    if not isinstance(name, str):
        raise InvalidError(f"tz is {name!r}, but must be the name of a zone, such as 'Europe/Paris'.", "tz")
    return str(load_zone(name))


@lru_cache(maxsize=1024)
def load_zone(name: str) -> tzinfo:
    """Return the zone of an IANA name or a fixed offset, or raise `InvalidError`."""
    if fixed := _FIXED.fullmatch(name):
        sign, hours, minutes = fixed.groups()
        return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
    if name in _HOST_ZONES or len(name) > 64:
        raise _unknown(name)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError, TypeError, ImportError):
        raise _unknown(name) from None


def zone_name(zone: tzinfo) -> str:
    """Return a name for a zone that means the same rules on every host."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if isinstance(name, str) and name not in _HOST_ZONES:
        return name
    if (fixed := zone.utcoffset(None) if isinstance(zone, timezone) else None) is not None:
        return checked_zone(str(timezone(fixed)))
    return _name_by_offsets(_daily_offsets(zone))


def span_at(zone: str, instant_s: int) -> Span:
    """Return the span of a zone in which an instant lies."""
    for span in _spans(zone, instant_s // _CHUNK_S):
        if instant_s < span.end_s:
            break
    return span


def day_of_date(day: date) -> int:
    """Count the days from the start of 1970 to a date."""
    return day.toordinal() - _EPOCH_ORDINAL


def date_of_day(day: int) -> date:
    """Return the date that is so many days after the start of 1970."""
    return date.fromordinal(day + _EPOCH_ORDINAL)


def wall_of_instant_us(zone: str, at_us: int) -> int:
    """Read a zone's wall clock at an instant, counted from when it showed the start of 1970."""
    return at_us + span_at(zone, at_us // SECOND_US).offset_s * SECOND_US


def instant_of_wall_us(zone: str, wall_us: int) -> int:
    """Find when a wall clock first shows a reading. One that the clocks skip moves on by the length of the jump."""
    before = span_at(zone, wall_us // SECOND_US - DAY_S)
    after = span_at(zone, wall_us // SECOND_US + DAY_S)
    has_changed = wall_us // SECOND_US >= after.start_s + max(before.offset_s, after.offset_s)
    return wall_us - (after if has_changed else before).offset_s * SECOND_US


def change_near_us(zone: str, day: int) -> int:
    """Return by how much the clocks change on or next to a day."""
    before, after = span_at(zone, (day - 1) * DAY_S), span_at(zone, (day + 2) * DAY_S)
    return abs(after.offset_s - before.offset_s) * SECOND_US


@lru_cache(maxsize=4096)
def _spans(zone: str, chunk: int) -> tuple[Span, ...]:
    """List a zone's spans. `zoneinfo` hides its transitions, so this bisects each day that holds one."""
    rules = load_zone(zone)

    def offset_at(instant_s: int) -> int:
        return int((datetime.fromtimestamp(instant_s, rules).utcoffset() or timedelta()).total_seconds())

    # Begin early, because a change just before the chunk still skips or repeats times within it.
    start_s, end_s = chunk * _CHUNK_S - 2 * DAY_S, (chunk + 1) * _CHUNK_S
    offset_s, jump_s = offset_at(start_s), 0
    spans = []
    for day_s in range(start_s, end_s, DAY_S):
        if (later_s := offset_at(day_s + DAY_S)) != offset_s:
            change_s = day_s + bisect_left(
                range(day_s, day_s + DAY_S), True, key=lambda second: offset_at(second) == later_s
            )
            spans.append(Span(start_s, change_s, offset_s, jump_s))
            start_s, offset_s, jump_s = change_s, later_s, later_s - offset_s
    return (*spans, Span(start_s, end_s, offset_s, jump_s))


def _daily_offsets(zone: tzinfo) -> tuple[timedelta | None, ...]:
    noon = datetime(2026, 1, 1, 12, tzinfo=zone)
    return tuple((noon + timedelta(days=day)).utcoffset() for day in range(3 * 365))


@lru_cache(maxsize=16)
def _name_by_offsets(offsets: tuple[timedelta | None, ...]) -> str:
    """Name a zone that does not know its own name, such as the host's, after one that keeps the same time."""
    if offsets[0] is not None and len(set(offsets)) == 1:
        return zone_name(timezone(offsets[0]))
    for name in _known_zones():
        zone = ZoneInfo(name)
        if (
            datetime(2026, 1, 1, 12, tzinfo=zone).utcoffset() == offsets[0]
            and _daily_offsets(zone) == offsets
        ):
            return name
    raise InvalidError(
        "The time zone has no name and matches no known zone. Give a name, such as 'Europe/Paris'.", "tz"
    )


@lru_cache(maxsize=1)
def _known_zones() -> list[str]:
    return sorted(available_timezones().difference(_HOST_ZONES))


def _unknown(name: str) -> InvalidError:
    by_spelling = {form.lower(): known for known in _known_zones() for form in (known, known.split("/")[-1])}
    meant = by_spelling.get(name.strip().lower().replace(" ", "_"))
    return InvalidError(
        f"tz is {name[:64]!r}, which is not a time zone. Use a name such as 'Europe/Paris', or 'UTC+05:30'."
        + suggest(meant or name[:64], _known_zones()),
        "tz",
    )

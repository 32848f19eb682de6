"""Makes a calendar of whatever a user gives as a schedule, or the store holds as a spec."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Any

from celery_wheel.base.durations import duration_us
from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.calendars.base import Calendar
from celery_wheel.calendars.celery_lines import line_of_crontab
from celery_wheel.calendars.crons import Cron, Crontab
from celery_wheel.calendars.custom import Custom
from celery_wheel.calendars.exclusions.calendar import excluding
from celery_wheel.calendars.intervals import Every
from celery_wheel.calendars.one_off import Once, once
from celery_wheel.calendars.rrules.calendar import rrule
from celery_wheel.calendars.solar import Solar
from celery_wheel.calendars.union import AnyOf
from celery_wheel.calendars.zones import checked_zone, load_zone

_OPTIONS_OF_KIND = {
    "cron": ("tz",),
    "crontab": ("tz",),
    "every": ("relative", "after_finish", "tz"),
    "once": ("tz",),
    "rrule": ("start", "tz"),
    "any_of": ("tz",),
    "solar": (),
    "custom": (),
}
_EXCLUSION_KEYS = ("exclude", "if_excluded")
SPEC_KEYS = frozenset(_OPTIONS_OF_KIND).union(_EXCLUSION_KEYS, *_OPTIONS_OF_KIND.values())


def to_calendar(value: object, default_zone: str, relative: bool = False) -> Calendar:
    """Read a schedule. As in Celery, `relative` applies to a bare duration only."""
    calendar = _read(value, default_zone, relative)
    return calendar if calendar.zone else _in_zone(calendar, default_zone)


def any_of(*calendars: object) -> AnyOf:
    """Make a calendar that fires whenever one of these does. Two that fall on one instant fire once."""
    return AnyOf(tuple(_read(one, None) for one in calendars))


def moved_to_zone(spec: Mapping[str, Any], zone: object) -> dict[str, Any]:
    """Return a stored spec with another `tz`, in which it fires at the same times on the clock."""
    moved = {**spec, "tz": zone}
    if "start" in spec:
        moved["start"] = _read_datetime(spec["start"], "start").replace(tzinfo=None)
    if "any_of" in spec:
        if len({one["tz"] for one in spec["any_of"] if "tz" in one}) > 1:
            raise InvalidError(
                "Its calendars are in different zones. Give any_of anew, with each one's tz.", "tz"
            )
        moved["any_of"] = [moved_to_zone(one, zone) if "tz" in one else one for one in spec["any_of"]]
    return moved


def _read(value: object, default_zone: str | None, relative: bool = False) -> Calendar:
    if isinstance(value, Calendar):
        calendar = value
    elif isinstance(value, Mapping):
        calendar = _from_spec(value, default_zone)
    elif isinstance(value, int | float | timedelta | str):
        calendar = _from_duration(value, bool(relative))
    elif callable(getattr(value, "is_due", None)) and not isinstance(value, type):
        calendar = _from_celery(value)
    else:
        raise InvalidError(
            f"schedule is {value!r}, which is not a schedule. "
            "Give seconds, a timedelta, cron(...), every(...), once(...) or one of Celery's schedules.",
            "schedule",
        )
    return calendar


@lru_cache(maxsize=4096)
def _in_zone(calendar: Calendar, zone: str) -> Calendar:
    return calendar.with_default_zone(zone)


def _from_duration(value: float | timedelta | str, relative: bool) -> Every:
    if isinstance(value, str) and ("*" in value or value.startswith("@")):
        raise InvalidError(
            f"schedule is {value[:100]!r}, which is not a duration. For a cron line, write cron(...).",
            "schedule",
        )
    return Every(duration_us(value, "schedule"), relative)


def _from_celery(schedule: Any) -> Calendar:
    from celery import Celery, schedules

    from celery_wheel.calendars.adapter import CalendarSchedule

    kind = type(schedule)
    if kind is CalendarSchedule:
        calendar: Calendar = schedule.calendar
        return calendar
    if kind not in (schedules.crontab, schedules.schedule, schedules.solar):
        return Custom.of(schedule)
    # Any clock but the app's own may tell a different time, now or later.
    if schedule.nowfun is not None and getattr(schedule.nowfun, "__func__", None) is not Celery.now:
        return Custom.of(schedule)
    if kind is schedules.solar:
        return Solar(schedule.event, schedule.lat, schedule.lon)
    # Reading `tz` plainly would fill it from whichever app is current. Only one already set counts.
    tz = vars(schedule).get("tz")
    zone = None if tz is None else checked_zone(tz)
    if kind is schedules.crontab:
        return Crontab(line_of_crontab(schedule), zone)
    relative = bool(schedule.relative)
    return Every(duration_us(schedule.run_every, "schedule"), relative, zone=zone if relative else None)


def _from_spec(spec: Mapping[Any, Any], default_zone: str | None) -> Calendar:
    exclude, if_excluded = map(spec.get, _EXCLUSION_KEYS)
    if exclude is not None or if_excluded is not None:
        zone = spec.get("tz")
        rest = {key: value for key, value in spec.items() if key not in _EXCLUSION_KEYS}
        if exclude and (spec.get("every") is not None or spec.get("solar") is not None):
            # The zone is there for the excluded days alone.
            rest["tz"] = None
        return excluding(_from_spec(rest, default_zone), exclude, if_excluded, zone and checked_zone(zone))
    kind = _kind_of(spec)
    value, zone = spec[kind], spec.get("tz")
    match kind:
        case "cron":
            return Cron(value, zone)
        case "crontab":
            return Crontab(value, zone)
        case "every":
            flags = {flag: spec[flag] for flag in ("relative", "after_finish") if spec.get(flag) is not None}
            return Every(duration_us(value, "every"), zone=zone, **flags)
        case "once":
            return _once(value, zone)
        case "rrule":
            if spec.get("start") is None:
                raise InvalidError(
                    "rrule needs a start, such as '2030-01-01 09:00', from which it counts.", "start"
                )
            start = _read_datetime(spec["start"], "start")
            if start.tzinfo is None and (local := zone or default_zone):
                start, zone = start.replace(tzinfo=load_zone(checked_zone(local))), local
            return rrule(value, start, zone)
        case "any_of":
            if not isinstance(value, list | tuple) or any(
                isinstance(one, Mapping) and "any_of" in one for one in value
            ):
                raise InvalidError(
                    "any_of must be a flat list of calendars, such as [{'cron': '0 9 * * *'}].", "any_of"
                )
            joined = AnyOf(tuple(_read(one, zone or default_zone) for one in value))
            return joined.with_default_zone(checked_zone(zone)) if zone else joined
        case "solar":
            if not isinstance(value, Mapping) or set(value) != {"event", "lat", "lon"}:
                raise InvalidError(f"solar is {value!r}, but must have just event, lat and lon.", "solar")
            return Solar(**value)
    return Custom(value)


def _kind_of(spec: Mapping[Any, Any]) -> str:
    kinds, options = list[str](), list[str]()
    for key, value in spec.items():
        if key not in SPEC_KEYS:
            raise InvalidError(f"A schedule has no key {key!r}." + suggest(str(key), SPEC_KEYS), str(key))
        if value is not None:
            (kinds if key in _OPTIONS_OF_KIND else options).append(key)
    if len(kinds) != 1:
        raise InvalidError(
            "A schedule needs exactly one of cron, crontab, every, once, rrule, any_of and solar, "
            f"but has {' and '.join(kinds) or 'none'}.",
            "schedule",
        )
    for key in options:
        if key not in _OPTIONS_OF_KIND[kinds[0]] and spec[key] is not False:
            raise InvalidError(f"{key} has no effect on {kinds[0]}. Remove it.", key)
    return kinds[0]


def _once(value: object, zone: object) -> Once:
    at = _read_datetime(value, "once")
    if zone is None:
        return once(at)
    rules = load_zone(checked_zone(zone))
    if at.tzinfo is None:
        return once(at.replace(tzinfo=rules))
    if at.utcoffset() not in [at.replace(tzinfo=rules, fold=fold).utcoffset() for fold in (0, 1)]:
        raise InvalidError(f"once is {at.isoformat()}, whose offset is not that of {zone}. Remove one.", "tz")
    return once(at)


def _read_datetime(value: object, field: str) -> datetime:
    if isinstance(value, datetime):
        return value
    # A date alone is refused, since midnight would be a guess.
    if isinstance(value, str) and ":" in value:
        # Python 3.10 does not read a final Z.
        with suppress(ValueError):
            return datetime.fromisoformat(value.strip().upper().replace("Z", "+00:00"))
    shown = value.isoformat() if isinstance(value, date) else value
    raise InvalidError(
        f"{field} is {shown!r}, but must be a date and time such as '2030-01-31T09:00:00Z'.", field
    )

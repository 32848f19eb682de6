"""From a schedule or a workflow as people write it in a file to the keywords of `put`."""

import re
from collections.abc import Mapping
from datetime import date, datetime, time
from typing import Any

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import read_local_instant
from celery_wheel.calendars import moved_to_zone
from celery_wheel.calendars.zones import checked_zone, load_zone
from celery_wheel.contrib.files.models import (
    CalendarEntry,
    CalendarKinds,
    ScheduleEntry,
    WorkflowEntry,
    keys_of_kind,
)

CALENDAR_KINDS = tuple(CalendarKinds.model_fields)
_CALENDAR_KEYS = frozenset(CalendarEntry.model_fields)
_KEYS = frozenset(ScheduleEntry.model_fields)
_WHOLE = re.compile(r"([0-9]{1,18})(\.0)?")


def keywords_of(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Turn an entry into the keywords of `put`.

    The calendar's keys stand beside the others, and a time without an offset is in the entry's `tz`.
    """
    keywords: dict[str, Any] = {}
    flat: dict[str, Any] = {}
    for key, value in entry.items():
        if key not in _KEYS:
            raise InvalidError(f"there is no keyword {key!r}.{suggest(key.lower(), _KEYS)}", key)
        if value is not None:
            (flat if key in _CALENDAR_KEYS else keywords)[key] = value
    spec = _with_nested(flat, keywords["schedule"]) if "schedule" in keywords else flat
    times = sorted(keys_of_kind("time").intersection(keywords))
    for key in times:
        keywords[key] = _instant(keywords[key], spec.get("tz"), key)
    if times and "every" in spec and not (spec.get("relative") or spec.get("exclude")):
        # The zone has served for those, and means nothing to the interval itself.
        spec.pop("tz", None)
    return _with_whole_counts(keywords) | {"schedule": spec}


def changes_of(old: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Turn some keys of an entry into the keywords of `update`. `old` is the whole entry as it stands."""
    calendar = {key: value for key, value in old.items() if key in _CALENDAR_KEYS}
    if "schedule" in changes:
        calendar = {}
    elif any(kind in changes and kind not in old for kind in CALENDAR_KINDS):
        # Another kind of calendar keeps the excluded days, and the zone if it has a use for one.
        has_zone = changes.keys() & {"cron", "crontab", "rrule", "any_of"} or changes.get(
            "exclude", old.get("exclude")
        )
        calendar = {key: old.get(key) for key in ("exclude", "if_excluded", *(["tz"] if has_zone else []))}
    elif "tz" in changes and "any_of" not in changes:
        calendar = moved_to_zone(calendar, changes["tz"])
    keywords = keywords_of({**calendar, **changes})
    named = {"schedule" if key in _CALENDAR_KEYS else key for key in changes}
    return {key: keywords.get(key) for key in named}


def steps_of(entry: Mapping[str, Any]) -> object:
    """Take the steps out of a workflow's entry."""
    for key in entry.keys() - WorkflowEntry.model_fields.keys():
        raise InvalidError(f"there is no keyword {key!r}. Its steps go under the key steps.", key)
    if not isinstance(steps := entry.get("steps"), dict):
        return steps
    return {name: _with_whole_counts(one) if isinstance(one, dict) else one for name, one in steps.items()}


def _with_whole_counts(keywords: dict[str, Any]) -> dict[str, Any]:
    """Read counts such as "3" and 3.0, which templates and some programs write."""
    counts = {
        key: _WHOLE.fullmatch(str(keywords[key]))
        for key in keys_of_kind("count", "priority").intersection(keywords)
    }
    return keywords | {key: int(whole[1]) for key, whole in counts.items() if whole}


def _with_nested(flat: dict[str, Any], schedule: Any) -> dict[str, Any]:
    if isinstance(schedule, str) and ("*" in schedule or schedule.startswith("@")):
        raise InvalidError(f"schedule is {schedule!r}. A cron line goes under the key cron.", "schedule")
    nested = schedule if isinstance(schedule, dict) else {"every": schedule}
    for key in flat.keys() & nested.keys():
        raise InvalidError(f"{key} is given both in schedule and beside it. Remove one.", key)
    return nested | flat


def _instant(value: object, zone: object, field: str) -> object:
    if isinstance(value, datetime) or (isinstance(value, str) and ":" in value):
        return value if zone is None else read_local_instant(value, load_zone(checked_zone(zone)), field)
    # A date alone could mean the start of that day or its end.
    shown = value.isoformat() if isinstance(value, date | time) else value
    raise InvalidError(
        f"{field} is {shown!r}, but must be a date and time such as '2030-01-31T09:00:00Z'.", field
    )

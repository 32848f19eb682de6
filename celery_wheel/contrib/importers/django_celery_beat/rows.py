"""What the rows of django-celery-beat mean, in our keywords."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from functools import partial
from typing import Any

from celery.schedules import crontab
from kombu.utils import json
from sqlalchemy import Column

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import optional_us, parse_time, to_datetime, to_us
from celery_wheel.base.text import clip
from celery_wheel.calendars import once
from celery_wheel.calendars.zones import checked_zone, load_zone
from celery_wheel.contrib.importers.adoption import Past
from celery_wheel.contrib.importers.importing import UNREADABLE, Foreign, unreadable

# In the order in which django-celery-beat looks for a task's schedule.
KINDS = ("interval", "crontab", "solar", "clocked")

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Conventions:
    """The Django settings that decide what a stored time means."""

    use_tz: bool = True
    # With USE_TZ, the database's own TIME_ZONE. Without, the project's.
    time_zone: str = "UTC"
    # DJANGO_CELERY_BEAT_TZ_AWARE
    tz_aware: bool = True

    @classmethod
    def of_django(cls, alias: str | None) -> "Conventions":
        from django.conf import settings

        own_zone = settings.DATABASES[alias].get("TIME_ZONE") if alias else None
        zone = own_zone if settings.USE_TZ else settings.TIME_ZONE
        return cls(settings.USE_TZ, zone or "UTC", getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True))

    def instant(self, row: Row, column: str) -> datetime | None:
        """Read a time from the text that the database has made of it."""
        if (text := row.get(column)) is None:
            return None
        stored = parse_time(text, column)
        zone: tzinfo = load_zone(checked_zone(self.time_zone))
        stored = stored.astimezone(zone) if stored.tzinfo else stored.replace(tzinfo=zone)
        return stored.replace(tzinfo=timezone.utc) if self._is_naive_utc(column) else stored

    def stored(self, at: datetime, column: Column[Any]) -> datetime:
        """Write a time as `instant` reads it."""
        zone = load_zone(checked_zone(self.time_zone))
        shown = at.astimezone(timezone.utc if self._is_naive_utc(column.name) else zone)
        return shown.replace(tzinfo=zone if getattr(column.type, "timezone", False) else None)

    def _is_naive_utc(self, column: str) -> bool:
        """Whether naive times are UTC. Without USE_TZ the scheduler takes them so, though Django's own are local."""
        is_djangos = column in ("date_changed", "last_update")
        return not self.use_tz and (column == "clocked_time" or not (is_djangos or self.tz_aware))


def read_entry(
    task: Row,
    kind: str | None,
    rule: Row | None,
    conventions: Conventions,
    now_us: int,
    known_start_us: int | None = None,
) -> Foreign:
    """Read a task with its schedule. A start that is known already stays in force, although it has run since."""
    try:
        if kind is None or rule is None:
            raise InvalidError("It has no schedule.")
        return _entry(task, kind, rule, conventions, to_datetime(now_us), known_start_us)
    except UNREADABLE as error:
        return unreadable(task["name"], error)


def _entry(
    task: Row, kind: str, rule: Row, conventions: Conventions, now: datetime, known_start_us: int | None
) -> Foreign:
    last_run, changed, start, end = (
        conventions.instant(task, column)
        for column in ("last_run_at", "date_changed", "start_time", "expires")
    )
    past = Past(not task["enabled"], optional_us(last_run), task["total_run_count"], optional_us(changed))
    has_run = past.run_count > 0 and (task["one_off"] or kind == "clocked")
    keywords: dict[str, Any] = {"end_at": end, "description": clip(task["description"] or "")}
    if at := conventions.instant(rule, "clocked_time"):
        at = max(at, start or at)
        keywords["schedule"] = once(at)
        # A one-off that has run is soon disabled, and its count and last run are then wiped.
        has_run = has_run or (past.paused and at <= now)
        past = (
            Past(last_run_us=max(to_us(at), past.last_run_us or 0), run_count=1)
            if has_run
            else Past(past.paused)
        )
    else:
        keywords["max_runs"] = 1 if task["one_off"] else None
        # Once it has run, an interval counts from its last run and no longer from its start.
        if start and (last_run is None or last_run < start):
            keywords["start_at"] = start
            past = past._replace(since_us=to_us(start) - 1)
        elif start and to_us(start) == known_start_us:
            keywords["start_at"] = start
        has_run = has_run or (task["one_off"] and past.paused and not (start and start > now))
    obsolete = (
        "It has expired." if end and end <= now else "It is a one-off that is over." if has_run else None
    )
    definition = partial(_keywords, task, kind, rule, conventions, keywords)
    return Foreign(task["name"], task["task"], past, definition, obsolete)


def _keywords(task: Row, kind: str, rule: Row, conventions: Conventions, known: Row) -> dict[str, Any]:
    args, kwargs, headers = (_decode(task, column) for column in ("args", "kwargs", "headers"))
    options = {name: task[name] for name in ("queue", "exchange", "routing_key", "priority")}
    options |= {"expires": known["end_at"] or task.get("expire_seconds") or None, "headers": headers or None}
    return {
        **known,
        "schedule": known.get("schedule") or _schedule(kind, rule),
        "args": args,
        "kwargs": kwargs,
        "options": {name: value for name, value in options.items() if value not in (None, "")},
        "tz": rule["timezone"] if kind == "crontab" and conventions.tz_aware else None,
    }


def _schedule(kind: str, rule: Row) -> object:
    if kind == "interval":
        return timedelta(**{rule["period"]: rule["every"]})
    if kind == "solar":
        return {
            "solar": {"event": rule["event"], "lat": float(rule["latitude"]), "lon": float(rule["longitude"])}
        }
    return crontab(
        *(rule[field] for field in ("minute", "hour", "day_of_week", "day_of_month", "month_of_year"))
    )


def _decode(task: Row, column: str) -> Any:
    try:
        return json.loads(task[column] or "null")
    except ValueError as error:
        raise InvalidError(f"{column} is not JSON: {error}.", column) from None

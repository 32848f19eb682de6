"""The tables of django-celery-beat, read by plain SQL so that neither it nor Django need be installed."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from functools import partial
from pathlib import Path
from typing import Any

from celery.schedules import crontab
from kombu.utils import json
from sqlalchemy import MetaData, Table
from sqlalchemy.exc import NoSuchTableError, SQLAlchemyError

from celery_wheel.base.errors import ConfigError, InvalidError, StoreError
from celery_wheel.base.instants import optional_us, to_datetime, to_us
from celery_wheel.base.text import clip
from celery_wheel.calendars import once
from celery_wheel.calendars.zones import checked_zone, load_zone
from celery_wheel.contrib.importers.adoption import Past
from celery_wheel.contrib.importers.importing import UNREADABLE, Foreign, unreadable
from celery_wheel.db.engine import label_of, open_engine, parse_url
from celery_wheel.store.transactions import ANSWER_TIMEOUT_S

# In the order in which django-celery-beat looks for a task's schedule.
_KINDS = ("interval", "crontab", "solar", "clocked")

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
        stored: datetime | None = row.get(column)
        if stored is None:
            return None
        zone: tzinfo = load_zone(checked_zone(self.time_zone))
        stored = stored.astimezone(zone) if stored.tzinfo else stored.replace(tzinfo=zone)
        # Without USE_TZ the scheduler writes and compares naive times as UTC, though Django's own are local.
        is_utc = column == "clocked_time" or (column != "date_changed" and not self.tz_aware)
        return stored.replace(tzinfo=timezone.utc) if is_utc and not self.use_tz else stored


def read(url: str, connect_args: Mapping[str, Any], conventions: Conventions, now_us: int) -> list[Foreign]:
    tasks, *others = _tables(url, connect_args)
    by_id = {kind: {row["id"]: row for row in rows} for kind, rows in zip(_KINDS, others, strict=True)}
    entries = []
    for task in tasks:
        try:
            kind = next((kind for kind in _KINDS if task[f"{kind}_id"] is not None), None)
            if kind is None or (rule := by_id[kind].get(task[f"{kind}_id"])) is None:
                raise InvalidError("It has no schedule.")
            entries.append(_entry(task, kind, rule, conventions, to_datetime(now_us)))
        except UNREADABLE as error:
            entries.append(unreadable(task["name"], error))
    return entries


def _entry(task: Row, kind: str, rule: Row, conventions: Conventions, now: datetime) -> Foreign:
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


def _tables(text: str, connect_args: Mapping[str, Any]) -> list[list[Row]]:
    try:
        url = parse_url(text)
        engine = open_engine(url, {"connect_args": connect_args}, time.time_ns, ANSWER_TIMEOUT_S)
    except ConfigError as error:
        raise ConfigError(str(error).replace("wheel_url", "--url")) from None
    label, metadata = label_of(url), MetaData()
    if url.get_backend_name() == "sqlite" and not Path(str(url.database)).is_file():
        raise ConfigError(f"There is no file {url.database}.")
    names = [
        f"django_celery_beat_{name}" for name in ("periodictask", *(f"{kind}schedule" for kind in _KINDS))
    ]
    try:
        with engine.connect() as connection:
            tables = [Table(name, metadata, autoload_with=connection) for name in names]
            return [[dict(row) for row in connection.execute(table.select()).mappings()] for table in tables]
    except NoSuchTableError as error:
        raise ConfigError(
            f"{label} has no table {error}. Name the right one with --database or --url."
        ) from None
    except (SQLAlchemyError, ValueError) as error:
        raise StoreError(f"The database {label} cannot be read: {getattr(error, 'orig', error)}") from None
    finally:
        engine.dispose()

"""RedBeat's keys."""

import json
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from celery.schedules import crontab

from celery_wheel.base.errors import ConfigError, InvalidError, StoreError
from celery_wheel.base.instants import optional_us
from celery_wheel.calendars import Calendar, rrule
from celery_wheel.calendars.rrules.parts import FREQUENCIES, WEEKDAYS
from celery_wheel.contrib.importers.adoption import Past
from celery_wheel.contrib.importers.importing import UNREADABLE, Foreign, unreadable
from celery_wheel.db.queries import chunks

_TIMEOUT_S = 30


class Keys(NamedTuple):
    """What RedBeat has in Redis."""

    entries: list[Foreign]
    # A RedBeat process holds its lock, or was killed a short while ago.
    is_locked: bool


def read(app: Any, url: str | None = None, prefix: str | None = None) -> Keys:
    """Read RedBeat's entries. What is not given comes from the app's `redbeat_*` settings."""
    client = _client(app, url)
    from redis import RedisError

    prefix = (_setting(app, "redbeat_key_prefix") or "redbeat:") if prefix is None else prefix
    lock = _setting(app, "redbeat_lock_key") or ":lock"
    entries = []
    try:
        statics = client.smembers(f"{prefix}:statics")
        for some in chunks(client.zrange(f"{prefix}:schedule", 0, -1, withscores=True)):
            with client.pipeline(transaction=False) as pipeline:
                for key, _ in some:
                    pipeline.hmget(key, "definition", "meta")
                hashes = pipeline.execute()
            for (key, score), (definition, meta) in zip(some, hashes, strict=True):
                name = key.removeprefix(prefix)
                obsolete = (
                    "It has left the code." if name in statics else "It is over." if score < 0 else None
                )
                # RedBeat too drops a key whose hash is gone.
                if definition:
                    entries.append(_entry(name, definition, meta, obsolete))
        return Keys(entries, bool(client.exists(prefix + lock.removeprefix(prefix))))
    except RedisError as error:
        raise StoreError(f"RedBeat's keys cannot be read: {error}") from None
    finally:
        client.close()


def _client(app: Any, url: str | None) -> Any:
    try:
        if url is not None:
            from redis import Redis

            return Redis.from_url(url, decode_responses=True, socket_timeout=_TIMEOUT_S)
        # RedBeat knows best what its settings for Sentinel, Cluster and TLS mean.
        from redbeat.schedulers import get_redis

        if not (_setting(app, "redbeat_redis_url") or app.conf.broker_url):
            raise ConfigError("redbeat_redis_url is not set. Set it, or give --url.")
        return get_redis(app)
    except ImportError as error:
        raise ConfigError(
            f"The package {error.name} is missing. Install celery-redbeat, or celery-wheel[redis] and give --url."
        ) from None
    except ValueError:
        # The library's message may repeat a part of the password.
        raise ConfigError(f"{'--url' if url else 'redbeat_redis_url'} is not a Redis URL.") from None


def _setting(app: Any, name: str) -> Any:
    return app.conf.first(name, name.upper())


def _entry(name: str, definition_text: str, meta_text: str | None, obsolete: str | None) -> Foreign:
    try:
        definition, meta = (
            json.loads(text or "{}", object_hook=_revive) for text in (definition_text, meta_text)
        )
        last_run_us = optional_us(meta.get("last_run_at"), "last_run_at")
        paused, run_count = not definition.get("enabled", True), int(meta.get("total_run_count") or 0)
        past = Past(paused, last_run_us, run_count, is_due=last_run_us is None)
        return Foreign(name, str(definition["task"]), past, partial(_keywords, definition), obsolete)
    except UNREADABLE as error:
        return unreadable(name, error)


def _revive(fields: dict[str, Any]) -> object:
    if fields.get("__type__") != "datetime":
        return fields
    del fields["__type__"]
    zone = fields.pop("timezone", "UTC")
    return datetime(
        **fields, tzinfo=ZoneInfo(zone) if isinstance(zone, str) else timezone(timedelta(seconds=zone))
    )


def _keywords(definition: Mapping[str, Any]) -> dict[str, Any]:
    call = {name: definition.get(name) for name in ("args", "kwargs", "options")}
    rule = dict(definition["schedule"])
    match kind := rule.pop("__type__"):
        case "interval":
            return {**call, "schedule": rule["every"], "relative": rule["relative"]}
        case "crontab":
            return {**call, "schedule": crontab(**rule)}
        case "rrule":
            return {**call, "schedule": _from_rrule(rule)}
    raise InvalidError(f"Its schedule is of the unknown kind {kind!r}.")


def _from_rrule(rule: Mapping[str, Any]) -> Calendar:
    """Read a rule. RedBeat keeps only the offset of its zone, so it does not follow changes of the clocks."""
    zone = timezone(timedelta(minutes=rule.get("dtstart_tz") or 0))
    parts = {"FREQ": FREQUENCIES[rule["freq"]], "INTERVAL": rule["interval"], "COUNT": rule["count"]}
    if rule.get("until"):
        parts["UNTIL"] = f"{datetime.fromtimestamp(rule['until'], timezone.utc):%Y%m%dT%H%M%SZ}"
    for name, value in rule.items():
        if (name == "wkst" or name.startswith("by")) and value not in (None, []):
            values = value if isinstance(value, list) else [value]
            if name in ("wkst", "byweekday"):
                values = [WEEKDAYS[day["wkday"] if isinstance(day, dict) else day] for day in values]
            parts["BYDAY" if name == "byweekday" else name.upper()] = ",".join(map(str, values))
    text = ";".join(f"{name}={value}" for name, value in parts.items() if value is not None)
    return rrule(text, datetime.fromtimestamp(rule["dtstart"], zone), zone)

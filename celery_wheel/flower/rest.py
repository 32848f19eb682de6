"""What each REST route does. Its parameters come from the path, the query and the JSON body."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from importlib.resources import files
from typing import Annotated, Any

from pydantic import Field

from celery_wheel.api import Wheel
from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import read_instant
from celery_wheel.base.page import Page
from celery_wheel.base.text import check_name
from celery_wheel.base.validation import Instant
from celery_wheel.calendars import surprises
from celery_wheel.contrib.files.entries import keywords_of
from celery_wheel.monitor.status import read_cluster, read_status
from celery_wheel.runs.rules.policy import RunPolicy
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import Call
from celery_wheel.schedules.rules.stored import ScheduleState

Json = dict[str, Any]
Limit = Annotated[int, Field(ge=1, le=1000)]
Batch = Annotated[list[Json], Field(max_length=10_000)]

# One request reads no more names than this, so that its time does not follow what is stored.
MOST_SEARCHED = 100_000
_DELAY_KEYWORDS = frozenset(("after", "at", "key", *RunPolicy.model_fields))


def get_openapi(wheel: Wheel) -> Any:
    return json.loads(files(__package__).joinpath("openapi.json").read_bytes())


def get_status(wheel: Wheel, upcoming: Limit = 10) -> Json:
    return read_status(wheel.context, upcoming)


def get_cluster(wheel: Wheel) -> Json:
    return read_cluster(wheel.context)


def get_trend(wheel: Wheel, span: str = "1h") -> Json:
    return {"items": [asdict(period) for period in wheel.overview.trend(span)]}


def preview(wheel: Wheel, /, after: Instant | None = None, count: Limit = 5, **calendar: Any) -> Json:
    read = Drafter(wheel.context).calendar(keywords_of(calendar)["schedule"])
    upcoming = wheel.upcoming(read, after, count)
    return {"when": read.describe(), "tz": read.zone, "upcoming": upcoming, "notes": surprises(read)}


def list_schedules(
    wheel: Wheel,
    state: ScheduleState | None = None,
    group: str | None = None,
    task: str | None = None,
    prefix: str | None = None,
    contains: str | None = None,
    after: str | None = None,
    limit: Limit = 100,
) -> Json:
    where: Json = {"state": state, "group": group, "task": task, "prefix": prefix, "contains": contains}
    page = wheel.schedules.list(**where, after=after, limit=limit, most_read=MOST_SEARCHED)
    return paged(page, upcoming=1)


def create_schedule(wheel: Wheel, /, name: str, **entry: Any) -> Json:
    return wheel.schedules.create(**keywords_of({"name": name, **entry})).to_json()


def get_schedule(wheel: Wheel, name: str) -> Json:
    return wheel.schedules.get(name).to_json()


def put_schedule(wheel: Wheel, /, name: str, dry_run: bool = False, **entry: Any) -> Json:
    changes = wheel.schedules.put_many([keywords_of({"name": name, **entry})], dry_run=dry_run)
    return changes.stored[0].to_json()


def delete_schedule(wheel: Wheel, name: str) -> Json:
    wheel.schedules.delete(name)
    return {"deleted": name}


def pause_schedule(wheel: Wheel, name: str, note: str = "") -> Json:
    return wheel.schedules.pause(name, note).to_json()


def resume_schedule(wheel: Wheel, name: str) -> Json:
    return wheel.schedules.resume(name).to_json()


def trigger_schedule(wheel: Wheel, name: str) -> Json:
    return wheel.schedules.trigger(name).to_json()


def backfill_schedule(wheel: Wheel, name: str, start: Instant, end: Instant) -> Json:
    return {"added": wheel.schedules.backfill(name, start, end)}


def put_schedules(wheel: Wheel, schedules: Batch, dry_run: bool = False) -> Json:
    return wheel.schedules.put_many(map(keywords_of, schedules), dry_run=dry_run).names()


def sync_group(
    wheel: Wheel, group: str, schedules: Batch, adopt: bool = False, dry_run: bool = False
) -> Json:
    return wheel.schedules.sync(group, map(keywords_of, schedules), adopt=adopt, dry_run=dry_run).names()


def list_runs(
    wheel: Wheel,
    state: str | None = None,
    schedule: str | None = None,
    key: str | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
    oldest_first: bool = False,
    after: str | None = None,
    limit: Limit = 100,
) -> Json:
    where: Json = {"state": state and state.split(","), "schedule": schedule, "key": key}
    page = wheel.runs.list(
        **where, since=since, until=until, oldest_first=oldest_first, after=after, limit=limit
    )
    return paged(page)


def delay(wheel: Wheel, /, replace: bool = False, **item: Any) -> Json:
    return wheel.delay(**_delay_of(wheel, Drafter(wheel.context), item), replace=replace).to_json()


def delay_many(wheel: Wheel, items: Batch, replace: bool = False) -> Json:
    drafter, delays = Drafter(wheel.context), []
    for index, item in enumerate(items):
        try:
            delays.append(_delay_of(wheel, drafter, item))
        except InvalidError as error:
            raise InvalidError(f"Item {index}: {error}", error.field) from None
    return {"added": wheel.delay_many(delays, replace=replace)}


def get_run(wheel: Wheel, id: str) -> Json:
    return wheel.runs.get(id).to_json()


def cancel(wheel: Wheel, id: str | None = None, key: str | None = None, force: bool = False) -> Json:
    return {"cancelled": wheel.cancel(id, key=key, force=force)}


def replay_run(wheel: Wheel, id: str) -> Json:
    return wheel.runs.replay(id).to_json()


def replay_runs(wheel: Wheel, ids: Annotated[list[str], Field(max_length=10_000)]) -> Json:
    return {"replayed": wheel.runs.replay_many(ids)}


def replay_all(
    wheel: Wheel,
    state: Annotated[str, Field(min_length=1)],
    schedule: str | None = None,
    since: Instant | None = None,
    until: Instant | None = None,
) -> Json:
    states: Any = state.split(",")
    return {"replayed": wheel.runs.replay_all(state=states, schedule=schedule, since=since, until=until)}


def paged(page: Page[Any], **options: Any) -> Json:
    return {"items": [one.to_json(**options) for one in page], "next": page.next}


def _delay_of(wheel: Wheel, drafter: Drafter, item: Mapping[str, Any]) -> Json:
    keywords = dict(item)
    task = check_name(keywords.pop("task", None), "task")
    call = Call.of(*(keywords.pop(name, None) for name in Call._fields))
    drafter.check_task(task, call, keywords.pop("external", False) is True)
    for unknown in keywords.keys() - _DELAY_KEYWORDS:
        raise InvalidError(f"A delay has no keyword {unknown!r}.", unknown)
    if keywords.get("at") is not None:
        keywords["at"] = read_instant(keywords["at"], "at")
    # Through text, which applies the limits of size and nesting and reads kombu's markers.
    args, kwargs, options = Call.from_text(call.to_text())
    return {"signature": wheel.app.signature(task, args, kwargs, options), **keywords}

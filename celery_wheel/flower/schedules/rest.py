"""The REST routes of schedules. A schedule has the keys that it has in a file."""

from datetime import datetime
from typing import Annotated, Any

from celery_wheel.api import Wheel
from celery_wheel.base.validation import Instant
from celery_wheel.calendars import surprises
from celery_wheel.contrib.files import file_entry
from celery_wheel.contrib.files.entries import changes_of, keywords_of
from celery_wheel.contrib.files.models import CalendarEntry, ScheduleEntry, file_schema
from celery_wheel.flower.web.openapi import Batch, batch_of, page_of, paged
from celery_wheel.flower.web.redacting import answer_of
from celery_wheel.flower.web.routing import Json, Limit, Routes
from celery_wheel.runs.run import Run
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.history import ScheduleHistory
from celery_wheel.schedules.rules.stored import ScheduleState
from celery_wheel.schedules.schedule import ScheduleJson

routes = Routes()

Entries = Annotated[Batch, batch_of(ScheduleEntry)]

# One request reads no more names than this, so that its time does not follow what is stored.
MOST_SEARCHED = 100_000
_CHANGES = dict.fromkeys(("created", "updated", "unchanged", "deleted"), list[str])
_PREVIEW = {"when": str, "tz": str | None, "upcoming": list[datetime], "notes": list[str]}


@routes.rest("GET", "/schedule-file.schema.json", answer=Json)
def get_file_schema(wheel: Wheel) -> Json:
    """Get the JSON Schema of schedule files."""
    return file_schema()


@routes.rest("POST", "/preview", answer=_PREVIEW, takes=CalendarEntry, changes=False)
def preview(wheel: Wheel, /, after: Instant | None = None, count: Limit = 5, **calendar: Any) -> Json:
    """Put a calendar in words, with its next occurrences. It changes nothing."""
    read = Drafter(wheel.context).calendar(keywords_of(calendar)["schedule"])
    upcoming = wheel.upcoming(read, after, count)
    return {"when": read.describe(), "tz": read.zone, "upcoming": upcoming, "notes": surprises(read)}


@routes.rest("GET", "/schedules", answer=page_of(ScheduleJson))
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
    """List schedules by name."""
    where: Json = {"state": state, "group": group, "task": task, "prefix": prefix, "contains": contains}
    page = wheel.schedules.list(**where, after=after, limit=limit, most_read=MOST_SEARCHED)
    return paged(page, upcoming=1)


@routes.rest("POST", "/schedules", answer=ScheduleJson, takes=ScheduleEntry, status=201)
def create_schedule(wheel: Wheel, /, name: str, **entry: Any) -> Json:
    """Create a schedule, unless its name is taken."""
    return answer_of(wheel.schedules.create(name, **keywords_of(entry)))


@routes.rest("PATCH", "/schedules", answer=_CHANGES)
def put_schedules(wheel: Wheel, schedules: Entries, dry_run: bool = False) -> Json:
    """Create or replace many schedules, all or none."""
    return wheel.schedules.put_many(map(keywords_of, schedules), dry_run=dry_run).names()


@routes.rest("GET", "/schedules/{name}", answer=ScheduleJson)
def get_schedule(wheel: Wheel, name: str) -> Json:
    """Get one schedule."""
    return answer_of(wheel.schedules.get(name))


@routes.rest("GET", "/schedules/{name}/history", answer=ScheduleHistory)
def get_schedule_history(wheel: Wheel, name: str) -> Json:
    """Get when a schedule last succeeded, how long its runs take, and the latest of them."""
    return wheel.schedules.history(name).to_json()


@routes.rest("PUT", "/schedules/{name}", answer=ScheduleJson, takes=ScheduleEntry)
def put_schedule(wheel: Wheel, /, name: str, dry_run: bool = False, **entry: Any) -> Json:
    """Create a schedule, or replace the whole of its definition."""
    changes = wheel.schedules.put_many([keywords_of({"name": name, **entry})], dry_run=dry_run)
    return answer_of(changes.stored[0])


@routes.rest("PATCH", "/schedules/{name}", answer=ScheduleJson, takes=ScheduleEntry)
def update_schedule(wheel: Wheel, /, name: str, if_version: str | None = None, **entry: Any) -> Json:
    """Change only the given keys. Null restores a default. With if_version, it must still have that version."""
    found = wheel.schedules.get(name)
    keywords = changes_of({} if found.stored.corruption() else file_entry(found), entry)
    return answer_of(wheel.schedules.update(name, if_version=if_version, **keywords))


@routes.rest("DELETE", "/schedules/{name}", answer={"deleted": str})
def delete_schedule(wheel: Wheel, name: str, if_version: str | None = None) -> Json:
    """Delete a schedule. With if_version, it must still have that version."""
    wheel.schedules.delete(name, if_version=if_version)
    return {"deleted": name}


@routes.rest("POST", "/schedules/{name}/pause", answer=ScheduleJson)
def pause_schedule(wheel: Wheel, name: str, note: str = "") -> Json:
    """Pause a schedule."""
    return answer_of(wheel.schedules.pause(name, note))


@routes.rest("POST", "/schedules/{name}/resume", answer=ScheduleJson)
def resume_schedule(wheel: Wheel, name: str) -> Json:
    """Resume a schedule."""
    return answer_of(wheel.schedules.resume(name))


@routes.rest("POST", "/schedules/{name}/trigger", answer=Run, status=201)
def trigger_schedule(wheel: Wheel, name: str) -> Json:
    """Run a schedule now."""
    return answer_of(wheel.schedules.trigger(name))


@routes.rest("POST", "/schedules/{name}/backfill", answer={"added": int})
def backfill_schedule(wheel: Wheel, name: str, start: Instant, end: Instant) -> Json:
    """Send past occurrences."""
    return {"added": wheel.schedules.backfill(name, start, end)}


@routes.rest("PUT", "/groups/{group}", answer=_CHANGES)
def sync_group(
    wheel: Wheel, group: str, schedules: Entries, adopt: bool = False, dry_run: bool = False
) -> Json:
    """Make a group equal to these schedules, deleting its others."""
    return wheel.schedules.sync(group, map(keywords_of, schedules), adopt=adopt, dry_run=dry_run).names()

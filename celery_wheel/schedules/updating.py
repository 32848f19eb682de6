"""Changing some keywords of a schedule, and leaving the others as they are."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError, InvalidError
from celery_wheel.calendars import SPEC_KEYS, Excluding, moved_to_zone
from celery_wheel.context import Context
from celery_wheel.db.database import Database
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.applying import ScheduleSync, refuse_if_read_only
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.keywords import check_keywords
from celery_wheel.schedules.rules.stored import Draft
from celery_wheel.schedules.schedule import Schedule


def check_version(schedule: Schedule, if_version: str | None) -> None:
    """Raise `ConflictError` if the schedule is no longer as it was when `if_version` was read."""
    if if_version not in (None, schedule.version):
        raise ConflictError(f"Schedule {schedule.name!r} has been changed since it was read. Read it again.")


def try_update(
    context: Context, schedule: Schedule, keywords: Mapping[str, Any], if_version: str | None
) -> Schedule | None:
    """Change the named keywords of a schedule that was just read. Returns None if another edit came first.

    The definition is checked before the row is locked, since that can import tasks and read other tables.
    """
    check_version(schedule, if_version)
    refuse_if_read_only(schedule.stored)
    draft = Drafter(context).draft(updated_definition(schedule, keywords))
    database = context.store.of_name(schedule.name)
    database.now_us()
    return database.call_in_transaction(_write, draft=draft, version=schedule.version)


def updated_definition(schedule: Schedule, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords of `put` that a schedule has once these are changed. None restores a default."""
    check_keywords(keywords)
    if "name" in keywords:
        raise InvalidError("A schedule cannot be renamed. Create another, and delete this one.", "name")
    # Of a corrupt row only the task is known, and an update that names a calendar mends it.
    old: dict[str, Any] = {"task": schedule.task}
    if not schedule.stored.corruption():
        old = schedule.to_dict(markers=True)
    # Without these keywords a schedule stays in its group, and a pause stays even if it is made or lifted meanwhile.
    old |= {"group": None, "paused": None}
    if "task" in keywords or "workflow" in keywords:
        old |= {"task": None, "workflow": None}
    changes, spec = dict(keywords), old.get("schedule", {})
    if "schedule" not in changes:
        if "tz" in changes and "any_of" not in changes:
            spec = moved_to_zone(spec, changes["tz"])
        old["schedule"] = spec | {key: changes.pop(key) for key in SPEC_KEYS.intersection(keywords)}
    elif not isinstance(changes["schedule"], Mapping | Excluding) and changes.get("exclude", True):
        # These are keywords of their own, unless the new calendar is in a form that says what it excludes.
        old |= {key: spec.get(key) for key in ("exclude", "if_excluded")}
    return old | changes | {"name": schedule.name}


def _write(connection: Connection, database: Database, draft: Draft, version: str) -> Schedule | None:
    locked = schedules.lock(connection, database, [draft.name])
    if [Schedule(stored, 0).version for stored in locked] != [version]:
        return None
    sync = ScheduleSync(connection, database, adopt=True)
    sync.put([draft])
    return sync.changes.stored[0]

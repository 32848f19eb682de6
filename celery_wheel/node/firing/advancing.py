"""Writes how far schedules have come, once a commit has decided what they fire."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, func, update

from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.schedules.rules.stored import ScheduleState
from celery_wheel.schedules.rules.timetable import Progress
from celery_wheel.store.schema import schedules

_COUNTS = ("fired", "missed", "skipped")
_FEWEST_ALIKE = 100


class ScheduleUpdate(NamedTuple):
    """What a commit makes of one locked schedule."""

    name: str
    before: Progress
    after: Progress
    state: ScheduleState
    next_check_us: int | None
    error: str | None = None


class _Step(NamedTuple):
    """The part of an update that many schedules can share. The counts are what is added."""

    due_us: int | None
    last_us: int | None
    fired: int
    missed: int
    skipped: int
    state: ScheduleState
    next_check_us: int | None
    error: str | None


_TAKE_STEP = (
    using(update(schedules), schedules)
    .where(schedules.c.namespace == bindparam("space"), schedules.c.name.in_(bindparam("names")))
    .values({name: bindparam(f"new_{name}") for name in _Step._fields})
    .values({name: schedules.c[name] + bindparam(f"new_{name}") for name in _COUNTS})
    # This frees the room that a first `last_us` takes. Rows that grow make InnoDB rewrite their pages, which logs
    # six times as much, and a large burst then waits for the disk.
    .values(turn_us=func.nullif(schedules.c.turn_us, 0))
)


def advance_schedules(connection: Connection, database: Database, updates: Sequence[ScheduleUpdate]) -> None:
    """Write the updates. Most of a burst's are the same step, which the server takes faster if it is said once."""
    alike = defaultdict(list)
    for one in updates:
        _, before, after, state, next_check_us, error = one
        counts = after.fired - before.fired, after.missed - before.missed, after.skipped - before.skipped
        alike[(after.due_us, after.last_us, *counts, state, next_check_us, error)].append(one)
    rows = []
    for fields, some in alike.items():
        step = _Step(*fields)._asdict()
        if len(some) < _FEWEST_ALIKE:
            rows += [{"name": one.name, **step, **one.after._asdict()} for one in some]
        else:
            values = {f"new_{name}": value for name, value in step.items()}
            names = [one.name for one in some]
            connection.execute(_TAKE_STEP, {"space": database.namespace, "names": names, **values})
    update_rows(connection, schedules, rows, namespace=database.namespace)

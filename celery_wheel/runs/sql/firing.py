"""The writes of a node: committing what is due, and recording that it was sent."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, and_, bindparam, case, func, select, update

from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import chunks, insert_many, update_many, using
from celery_wheel.db.statements.expanded import IS_LISTED, on_ids
from celery_wheel.db.statements.packed import read_packed
from celery_wheel.runs.rules.states import UNFINISHED, RunState, Sendable
from celery_wheel.schedules.rules.stored import ScheduleState
from celery_wheel.schedules.rules.timetable import Previous, Progress
from celery_wheel.store.schema import runs, schedules

_NEW_RUN = (*Sendable._fields, "namespace", "state", "next_check_us", "created_us")
_MESSAGE = case((runs.c.retry_attempt == runs.c.attempt, runs.c.retry_message), else_=runs.c.message).label(
    "message"
)
_DUE_RUNS = (
    using(
        select(runs.c.state, runs.c.next_check_us, *(runs.c[n] for n in Sendable._fields[:-1]), _MESSAGE),
        runs,
    )
    .where(IS_LISTED, runs.c.next_check_us <= bindparam("until_us"))
    .with_for_update(skip_locked=True)
)
_UPDATE = using(update(runs), runs).where(IS_LISTED)
_UPDATE_SENDING = _UPDATE.where(runs.c.state == "sending", runs.c.attempt == bindparam("of_attempt"))
_ADVANCED = (*Progress._fields, "state", "next_check_us", "error")
_FEWEST_ALIKE = 100
_STEP = (
    using(update(schedules), schedules)
    .where(schedules.c.namespace == bindparam("space"), schedules.c.name.in_(bindparam("names")))
    .values({name: bindparam(f"new_{name}") for name in _ADVANCED})
    .values({name: schedules.c[name] + bindparam(f"new_{name}") for name in ("fired", "missed", "skipped")})
)
# The runs of a schedule's last occurrence, and any triggered by hand since.
_SINCE_LAST = and_(
    runs.c.schedule == schedules.c.name,
    runs.c.namespace == schedules.c.namespace,
    runs.c.due_us >= func.coalesce(schedules.c.last_us, 0),
)


class Advance(NamedTuple):
    name: str
    before: Progress
    after: Progress
    state: ScheduleState
    next_check_us: int | None
    error: str | None = None


def advance(connection: Connection, database: Database, advances: Sequence[Advance]) -> None:
    """Most of a burst's schedules make the very same step, which the server takes faster if it is said once."""
    alike = defaultdict(list)
    for one in advances:
        (_, _, fired, missed, skipped), after = one.before, one.after
        counts = (after.fired - fired, after.missed - missed, after.skipped - skipped)
        alike[after[:2] + counts + one[3:]].append(one)
    rows = []
    for step, some in alike.items():
        if len(some) < _FEWEST_ALIKE:
            rows += [(database.namespace, one.name, *one.after, *one[3:]) for one in some]
        else:
            values = {f"new_{name}": value for name, value in zip(_ADVANCED, step, strict=True)}
            connection.execute(
                _STEP, {"space": database.namespace, "names": [one.name for one in some], **values}
            )
    update_many(connection, schedules, _ADVANCED, rows)


def add_sending(
    connection: Connection, database: Database, new: Sequence[Sendable], resend_us: int, now_us: int
) -> None:
    shared = (database.namespace, "sending", resend_us, now_us)
    insert_many(connection, runs, _NEW_RUN, [run + shared for run in sorted(new)])


def add_waiting(
    connection: Connection, database: Database, timed: Sequence[tuple[Sequence[Sendable], int]], now_us: int
) -> int:
    """Add runs, each set with the time to send it. Returns how many were not there already."""
    rows = {
        run.id: (*run, database.namespace, "waiting", at_us, now_us) for some, at_us in timed for run in some
    }
    for ids in chunks(list(rows)):
        for id in connection.scalars(select(runs.c.id).where(runs.c.id.in_(ids))):
            del rows[id]
    insert_many(connection, runs, _NEW_RUN, list(rows.values()))
    return len(rows)


def previous_runs(
    connection: Connection, database: Database, names: Sequence[str]
) -> tuple[dict[str, Previous], dict[str, list[str]]]:
    """For each schedule: how its last runs stand, and the ids of the unfinished ones."""
    finished_us: dict[str, int] = defaultdict(int)
    unfinished: dict[str, list[str]] = defaultdict(list)
    query = select(schedules.c.name, runs.c.id, runs.c.state, runs.c.finished_us).join(runs, _SINCE_LAST)
    query = using(using(query, schedules), runs, "schedule").where(database.holds(schedules))
    for some in chunks(names):
        for name, id, state, at_us in connection.execute(query.where(schedules.c.name.in_(some))):
            finished_us[name] = max(finished_us[name], at_us or 0)
            if state in UNFINISHED:
                unfinished[name].append(id)
    return {
        name: Previous(name in unfinished, at_us or None) for name, at_us in finished_us.items()
    }, unfinished


def lock_due_runs(
    connection: Connection, ids: Sequence[str], until_us: int
) -> list[tuple[RunState, int, Sendable]]:
    """Each with its state and its time. Passes over those that another transaction is changing."""
    rows = read_packed(
        connection, _DUE_RUNS, lambda query: on_ids(connection, query, ids, {"until_us": until_us})
    )
    return [(row[0], row[1], Sendable._make(row[2:])) for row in rows]


def mark_sending(connection: Connection, ids: Sequence[str], resend_us: int) -> None:
    """From here on a run cannot be withdrawn, so its key is free for another."""
    if ids:
        on_ids(connection, _UPDATE, ids, {"state": "sending", "next_check_us": resend_us, "pending": None})


def record(connection: Connection, ids: Sequence[str], attempt: int, **values: object) -> None:
    """Change runs that are still in sending. One that a worker has claimed meanwhile is left alone."""
    for some in chunks(ids):
        on_ids(connection, _UPDATE_SENDING, some, {"of_attempt": attempt, "next_check_us": None, **values})


def record_task_id(connection: Connection, id: str, task_id: str) -> None:
    on_ids(connection, _UPDATE, [id], {"task_id": task_id})

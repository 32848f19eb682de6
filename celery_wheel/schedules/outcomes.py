"""The SQL by which a schedule acts on the ends of its runs, and withdraws those that it has not sent."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from sqlalchemy import Connection, bindparam, select, update

from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.sql import rows
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.schedules import sql, turns
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.schedules.rules.turns import waits_for_runs
from celery_wheel.store.schema import runs, schedules

_READ = using(
    select(*schedules.c["name", "calendar", "policy", "failures", "has_held_runs"]), schedules
).where(sql.IS_NAMED)
_LOCK_IF_FREE = (
    using(select(schedules.c.name), schedules).where(sql.IS_NAMED).with_for_update(skip_locked=True)
)
_CHECK_NOW = (
    using(update(schedules), schedules)
    .where(sql.IS_NAMED, schedules.c.next_check_us > bindparam("now_us"))
    .values(next_check_us=bindparam("now_us"))
)
_WITHDRAW = MoveStatement(Move.CANCEL, *sql.IS_UNSENT, next_check_us=None, held_by=None)


class SchedulesLockedError(Exception):
    """Another transaction has locked schedules that must count an end. Roll back, and end their runs later."""

    def __init__(self, names: set[str]) -> None:
        super().__init__(f"The schedule {min(names)!r} is locked by another transaction.")
        self.names = names


def follow(
    connection: Connection, database: Database, ended: Sequence[Ended], now_us: int, waits: bool = True
) -> None:
    """Count each schedule's failures in a row, and wake whatever waited for one of its runs to end.

    Unless it `waits`, a schedule that it must change and cannot lock raises `SchedulesLockedError`.
    """
    by_name = defaultdict[str, list[Ended]](list)
    for one in sorted(ended, key=lambda one: one.after.finished_us or 0):
        if one.after.schedule is not None:
            by_name[one.after.schedule].append(one)

    def counted(schedule: StoredSchedule) -> StoredSchedule:
        for one in by_name[schedule.name]:
            if one.after.state == "succeeded":
                schedule = schedule.count_success()
            elif _is_new_failure(one):
                schedule = schedule.count_failure(one.after.error, now_us)
        return schedule

    for some in chunks(sorted(by_name)):
        values = {"space": database.namespace, "now_us": now_us}
        # Most ends change nothing, so only the schedules that they do change are locked.
        found = connection.execute(_READ, {"names": some, **values}).all()
        counting = [row.name for row in found if _changes_count(row.failures, by_name[row.name])]
        if not waits and (locked := lock_what_is_free(connection, database, counting)):
            raise SchedulesLockedError(locked)
        sql.change(connection, database, counting, counted, now_us)
        queueing = {row.name for row in found if waits_for_runs(row.calendar, row.policy)}
        holding = {row.name for row in found if row.has_held_runs}
        if queueing or holding:
            # Whatever waits also looks again by itself, so a schedule that is locked is passed over.
            free = set(connection.scalars(_LOCK_IF_FREE, {"names": list(queueing | holding), **values}))
            if queueing & free:
                connection.execute(_CHECK_NOW, {"names": list(queueing & free), **values})
            for name in holding & free:
                turns.wake_next(connection, database, name, now_us)


def lock_what_is_free(connection: Connection, database: Database, names: Collection[str]) -> set[str]:
    """Lock schedules without waiting. Returns the names of those that another transaction has locked."""
    values = {"names": list(names), "space": database.namespace}
    rest = set(names).difference(connection.scalars(_LOCK_IF_FREE, values)) if names else set()
    return {one.name for one in sql.load(connection, database, list(rest))}


def runs_under(connection: Connection, database: Database, ids: Collection[str], names: set[str]) -> set[str]:
    """Return those of these runs that the named schedules have started, directly or through workflows."""
    started_by = _started_by(connection, database, ids) if names else {}
    return {id for id, name in started_by.items() if name in names}


def lock_for_ending(connection: Connection, database: Database, ids: Collection[str]) -> set[str]:
    """Lock the schedules that the ends of these runs may change. Returns the runs for which that would wait."""
    started_by = _started_by(connection, database, ids)
    locked = lock_what_is_free(connection, database, set(started_by.values()))
    return {id for id, name in started_by.items() if name in locked}


def withdraw(connection: Connection, database: Database, names: Sequence[str], now_us: int, why: str) -> None:
    """Cancel the runs that locked schedules have yet to send. One that has begun keeps its retries."""
    for some in chunks(names):
        ids = connection.scalars(sql.unsent_runs(database, now_us).where(runs.c.schedule.in_(some)))
        _WITHDRAW.apply(connection, database, list(ids), finished_us=now_us, error=why)


def _started_by(connection: Connection, database: Database, ids: Collection[str]) -> dict[str, str]:
    """Return the schedule of each of these runs that has one, or else of the workflow run that it is a step of."""
    if not ids:
        return {}
    found = rows.read(connection, database, ids).values()
    above = _started_by(connection, database, {run.workflow_run for run in found if run.workflow_run})
    return {run.id: name for run in found if (name := run.schedule or above.get(run.workflow_run or ""))}


def _changes_count(failures: int, ended: Sequence[Ended]) -> bool:
    return any(_is_new_failure(one) or (failures and one.after.state == "succeeded") for one in ended)


def _is_new_failure(ended: Ended) -> bool:
    return ended.after.state in ("failed", "lost") and ended.before.state != "lost"

"""Ending runs. Whatever follows from an end is done here, in the same transaction."""

from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, exists, or_, select, update

from celery_wheel.base.text import clip
from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import chunks, update_many, using
from celery_wheel.db.statements.expanded import IS_LISTED, on_ids
from celery_wheel.runs.rules.endings import Ending, Standing, after
from celery_wheel.runs.rules.policy import Policy, read_policy
from celery_wheel.runs.rules.states import UNFINISHED, RunState
from celery_wheel.runs.sql.paging import Search, sparser_index
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.rules.stored import CORRUPT_ROW_ERRORS, StoredSchedule
from celery_wheel.store import schema
from celery_wheel.store.schema import CAN_BE_SENT, SMALL_RUN_COLUMNS, runs
from celery_wheel.workflows.sql.advancing import Advance, Outbox

_WRITTEN = ("pending", *Standing._fields)
_read_standing = attrgetter(*Standing._fields)
_BY_ID = (runs.c.id.in_(bindparam("ids")), runs.c.namespace == bindparam("space"))
_LOCK = (
    using(select(*SMALL_RUN_COLUMNS, CAN_BE_SENT.label("can_be_sent")), runs)
    .where(*_BY_ID)
    .order_by(runs.c.id)
    .with_for_update()
)

# Matching a little too much only sends a run the long way.
_HEEDS_SUCCESS = or_(
    schema.schedules.c.failures > 0,
    schema.schedules.c.policy.contains('"overlap":"queue"'),
    schema.schedules.c.calendar.contains('"after_finish":true'),
)
# The runs from whose success nothing follows.
_PLAIN = ~exists().where(
    schema.schedules.c.namespace == runs.c.namespace,
    schema.schedules.c.name == runs.c.schedule,
    _HEEDS_SUCCESS,
)
_SUCCEED = (
    using(update(runs), runs)
    .where(IS_LISTED, runs.c.namespace == bindparam("space"))
    .where(runs.c.attempt == bindparam("of_attempt"), runs.c.worker == bindparam("by"))
    .where(runs.c.state == "running", runs.c.workflow_run.is_(None), _PLAIN)
    .values(state="succeeded", retried=0, error=None, finished_us=bindparam("at_us"))
)


class Ended(NamedTuple):
    """A run that has reached a final state. `row` is as it was before, without its call and messages."""

    row: Row[Any]
    standing: Standing
    ending: Ending


def end(
    connection: Connection,
    database: Database,
    endings: Sequence[Ending],
    now_us: int,
    outbox: Outbox | None = None,
) -> list[Ended]:
    """Every end of a run passes through here. Call it in a transaction. Those that run again are not returned."""
    ended, changed = [], dict[str, Standing]()
    for some in chunks(sorted(endings, key=lambda ending: ending.id)):
        found = connection.execute(_LOCK, {"ids": [one.id for one in some], "space": database.namespace})
        rows = {row.id: row for row in found}
        for ending in some:
            if (row := rows.get(ending.id)) is None:
                continue
            before = changed.get(row.id) or Standing(*_read_standing(row))
            ending = ending._replace(error=ending.error and clip(ending.error))
            if standing := after(before, ending, _policy(row.policy), row.acks_late, row.can_be_sent):
                changed[row.id] = standing
                if standing.state not in UNFINISHED:
                    ended.append(Ended(row, standing, ending))
    _tell_schedules(connection, database, ended, now_us)
    advance = Advance(connection, database, now_us)
    steps = [(id, None, *changed.pop(id), *counted) for id, counted in advance.follow(ended).items()]
    update_many(connection, runs, (*_WRITTEN, "counted", "result"), steps)
    update_many(connection, runs, _WRITTEN, [(id, None, *standing) for id, standing in changed.items()])
    if following := advance.write(outbox):
        ended += end(connection, database, following, now_us)
    return ended


def end_plain_successes(
    connection: Connection, database: Database, endings: Sequence[Ending]
) -> list[Ending]:
    """A short cut for one worker's reports, which needs no transaction. Returns those that `end` must see."""
    rest, alike = [], defaultdict(list)
    for ending in endings:
        if ending.outcome == "succeeded" and ending.result is None:
            alike[ending.attempt].append(ending)
        else:
            rest.append(ending)
    for attempt, some in alike.items():
        values = {"of_attempt": attempt, "by": some[0].worker, "at_us": max(one.at_us for one in some)}
        ids = [one.id for one in some]
        if on_ids(connection, _SUCCEED, ids, {"space": database.namespace, **values}).rowcount < len(ids):
            rest += some
    return rest


def end_runs(
    connection: Connection,
    database: Database,
    ids: Sequence[str],
    state: RunState,
    now_us: int,
    error: str | None = None,
    only_from: Sequence[RunState] | None = None,
) -> list[Ended]:
    """`end`, for runs that all end alike."""
    return end(
        connection, database, [Ending(id, state, now_us, error, only_from=only_from) for id in ids], now_us
    )


def withdraw(connection: Connection, database: Database, names: Sequence[str], now_us: int, why: str) -> None:
    """Cancel the runs that schedules have yet to send. One that has begun keeps its retries."""
    unsent = select(runs.c.id).where(database.holds(runs), runs.c.state == "waiting", runs.c.attempt == 0)
    index = "schedule"
    if len(names) == 1:
        search = Search(["waiting"], {"schedule": names[0]})
        index = sparser_index(connection, database, runs, search, reads_all=True)
    for some in chunks(names):
        waiting = list(connection.scalars(using(unsent, runs, index).where(runs.c.schedule.in_(some))))
        end_runs(connection, database, waiting, "cancelled", now_us, why, only_from=["waiting"])


def _tell_schedules(connection: Connection, database: Database, ended: Sequence[Ended], now_us: int) -> None:
    """Count failures in a row, and wake the schedules that wait for a run to end."""
    by_name = defaultdict(list)
    for one in sorted(ended, key=lambda one: one.ending.at_us):
        if one.row.schedule is not None:
            by_name[one.row.schedule].append(one)

    def counted(schedule: StoredSchedule) -> StoredSchedule:
        limit = _policy(schedule.definition.policy).pause_after_failures
        for row, standing, _ in by_name[schedule.definition.name]:
            if standing.state == "succeeded" and schedule.failures:
                schedule = schedule._replace(failures=0)
            elif standing.state in ("failed", "lost") and row.state != "lost":
                schedule = schedule._replace(failures=schedule.failures + 1)
                if limit is not None and schedule.failures >= limit and schedule.note is None:
                    note = f"It failed {schedule.failures} times in a row. The last error: {standing.error}"
                    schedule = schedule.pause(clip(note), now_us)
        return schedule

    changed = schedules.change(connection, database, list(by_name), counted, now_us)
    if waiting := [one.definition.name for one in changed if _waits_for_runs(one)]:
        schedules.check_again(connection, database, waiting, now_us)


def _waits_for_runs(schedule: StoredSchedule) -> bool:
    try:
        return schedule.timetable.policy.overlap == "queue" or schedule.timetable.rest_us is not None
    except CORRUPT_ROW_ERRORS:
        return False


def _policy(text: str) -> Policy:
    try:
        return read_policy(text)
    except CORRUPT_ROW_ERRORS:
        return Policy()

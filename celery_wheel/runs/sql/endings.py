"""Writes the ends of runs.

Schedules and workflows act on those ends, and this package knows nothing of them. So end runs through
`workflows.sql.lifecycle`, which calls `write` and then tells both, in one transaction.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import NamedTuple

from sqlalchemy import Connection, bindparam, exists, update

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.base.secrets import hide_in_text
from celery_wheel.base.text import clip
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.runs.incidents import log
from celery_wheel.runs.rules import incidents
from celery_wheel.runs.rules.attempts import reported
from celery_wheel.runs.rules.endings import STOPPING_US, Ending, after
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.policy import RunPolicy, read_run_policy
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import UNFINISHED
from celery_wheel.runs.sql import moves, revocations, rows
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.store.schema import CAN_BE_SENT, runs, schedules

_LOCK = (
    using(rows.SELECT_SMALL.add_columns(CAN_BE_SENT.label("can_be_sent")), runs)
    .where(rows.IS_LISTED)
    .order_by(runs.c.id)
    .with_for_update()
)
_HAS_FAILURES_TO_RESET = exists().where(
    schedules.c.namespace == runs.c.namespace, schedules.c.name == runs.c.schedule, schedules.c.failures > 0
)
_SUCCEED_PLAINLY = MoveStatement(
    Move.SUCCEED,
    runs.c.attempt == bindparam("of_attempt"),
    runs.c.worker == bindparam("by"),
    runs.c.workflow_run.is_(None),
    runs.c.exclusive.is_(None),
    ~_HAS_FAILURES_TO_RESET,
    skip_locked=True,
    retried=0,
    error=None,
)
_SET_STOPPING = using(update(runs), runs).where(rows.IS_LISTED)


class Ended(NamedTuple):
    """A run that has reached a final state, without its call and messages."""

    before: RunRecord
    after: RunRecord


# Ends runs and does what follows from that, as `lifecycle.end` does. Its last argument is the time.
End = Callable[[Connection, Database, Sequence[Ending], int], list[Ended]]


def write(connection: Connection, database: Database, endings: Sequence[Ending]) -> list[Ended]:
    """Apply endings to their runs, in a transaction. Those that will run again are not returned."""
    found, sendable = _lock(connection, database, {ending.id for ending in endings})
    ended, reports, changed = [], [], dict[str, RunRecord]()
    for ending in sorted(endings, key=attrgetter("id")):
        if (before := changed.get(ending.id) or found.get(ending.id)) is None:
            continue
        ending = ending._replace(error=clip(hide_in_text(ending.error))) if ending.error else ending
        if run := after(before, ending, _policy(before.policy), ending.id in sendable):
            changed[run.id] = run
            if run.state not in UNFINISHED and run.state != before.state:
                ended.append(Ended(before, run))
        if report := reported(before, run, ending):
            reports.append((before.id, report))
    changes = [(found[id], run) for id, run in changed.items()]
    moves.save(connection, changes, reports)
    log.add(connection, database, incidents.of_ends([one.after for one in ended], database.clock.now_us()))
    # The result of a task's own retry reads RETRY, however its run came to be cancelled, until it is told.
    retries = [new for old, new in ended if new.state == "cancelled" and _holds_own_retry(old)]
    revocations.add(connection, database, retries, "tell")
    stopping = [new for old, new in changes if new.stopping_until_us != old.stopping_until_us]
    for until_us in {run.stopping_until_us for run in stopping}:
        occurrences = _occurrences_of([run for run in stopping if run.stopping_until_us == until_us])
        _set_stopping(connection, database, occurrences, until_us)
    return ended


def end_plain_successes(
    connection: Connection, database: Database, endings: Sequence[Ending]
) -> list[Ending]:
    """End the successes of one worker from which nothing follows, with one statement and no transaction.

    Returns the endings that must still go through `lifecycle.end`.
    """
    rest, alike = [], defaultdict(list)
    for ending in endings:
        if ending.outcome == "succeeded" and ending.result is None:
            alike[ending.attempt].append(ending)
        else:
            rest.append(ending)
    for attempt, some in alike.items():
        ids, at_us = [one.id for one in some], max(one.at_us for one in some)
        values = {"of_attempt": attempt, "by": some[0].worker, "finished_us": at_us}
        if _SUCCEED_PLAINLY.apply(connection, database, ids, **values) < len(ids):
            rest += some
    return rest


def still_stopping(connection: Connection, database: Database, ids: Collection[str], now_us: int) -> None:
    """Note that the tasks of these cancelled runs are still executing, so that no other takes their turn."""
    cancelled = [run for run in rows.read(connection, database, ids).values() if run.state == "cancelled"]
    stopping = {run.id for run in cancelled} | _occurrences_of(cancelled)
    _set_stopping(connection, database, stopping, now_us + STOPPING_US)


def _holds_own_retry(run: RunRecord) -> bool:
    return run.state == "waiting" and run.retry_attempt == run.attempt


def _occurrences_of(steps: Sequence[RunRecord]) -> set[str]:
    """Return the ids that the occurrences which started these steps have, if a schedule did start them."""
    return {run.workflow_run for run in steps if run.workflow_run}


def _set_stopping(connection: Connection, database: Database, ids: set[str], until_us: int | None) -> None:
    statement = _SET_STOPPING.where(runs.c.state == "cancelled").values(stopping_until_us=until_us)
    for some in chunks(sorted(ids)):
        connection.execute(statement, {"ids": some, "space": database.namespace})


def _lock(connection: Connection, database: Database, ids: set[str]) -> tuple[dict[str, RunRecord], set[str]]:
    """Lock and read runs. Also returns the ids of those that have a call or a message."""
    found, sendable = dict[str, RunRecord](), set[str]()
    for some in chunks(sorted(ids)):
        result = connection.execute(_LOCK, {"ids": some, "space": database.namespace}).freeze()
        found.update((run.id, run) for run in rows.records(result()))
        sendable.update(id for id, can_be_sent in result().columns("id", "can_be_sent") if can_be_sent)
    return found, sendable


def _policy(text: str) -> RunPolicy:
    try:
        return read_run_policy(text)
    except CORRUPT_ROW_ERRORS:
        return read_run_policy("{}")

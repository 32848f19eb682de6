"""Ends, replays and launches runs, along with all that follows for schedules and workflows.

It stands here because workflows are the highest feature that acts on a run's end, so every import points down.
Call each function that takes a connection in a transaction.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.call import Call, to_json
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import claims, endings, rows
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.schedules import outcomes
from celery_wheel.workflows.rules.calls import SIGNAL_PREFIX, WAIT_PREFIX
from celery_wheel.workflows.sql import definitions, signals
from celery_wheel.workflows.sql.advancing import Advancer, Outbox, Start
from celery_wheel.workflows.sql.children import ChildStarts


class Launched(NamedTuple):
    """What `launch` has done."""

    # The runs that need no message.
    ids: set[str]
    ended: list[Ended]


def end(
    connection: Connection,
    database: Database,
    reported: Sequence[Ending],
    now_us: int,
    outbox: Outbox | None = None,
    waits: bool = True,
) -> list[Ended]:
    """End runs. Returns those that have reached a final state, including any that ended as a consequence.

    `waits` is as in `outcomes.follow`.
    """
    if not (ended := endings.write(connection, database, reported)):
        return []
    outcomes.follow(connection, database, ended, now_us, waits)
    advancer = Advancer(connection, database, now_us)
    advancer.follow(ended)
    return ended + end(connection, database, advancer.write(outbox), now_us, outbox, waits)


def end_what_is_free(
    database: Database, reported: Sequence[Ending], outbox: Outbox | None = None
) -> tuple[list[Ended], set[str]]:
    """Call `end` in a transaction of its own, which waits for no run or schedule that a user's may have locked.

    Also returns the ids of the runs that are left for later for that reason.
    """
    ids, locked_schedules = {one.id for one in reported}, set[str]()

    def end_the_rest(connection: Connection) -> tuple[list[Ended], set[str]]:
        if outbox:
            outbox.runs.clear()
        locked = claims.lock_what_is_free(connection, database, ids)
        locked |= outcomes.runs_under(connection, database, ids, locked_schedules)
        free = [one for one in reported if one.id not in locked]
        return end(connection, database, free, database.clock.now_us(), outbox, waits=False), locked

    while ids:
        try:
            return database.transact(end_the_rest)
        except outcomes.SchedulesLockedError as error:
            if error.names <= locked_schedules:
                raise
            locked_schedules |= error.names
    return [], set()


def end_runs(
    connection: Connection,
    database: Database,
    ids: Sequence[str],
    state: RunState,
    now_us: int,
    error: str | None = None,
    only_from: Sequence[RunState] | None = None,
) -> list[Ended]:
    """Call `end` for runs that all end alike."""
    alike = [Ending(id, state, now_us, error, only_from=only_from) for id in ids]
    return end(connection, database, alike, now_us)


def replay(
    connection: Connection, database: Database, locked: Sequence[RunRecord], now_us: int, in_bulk: bool
) -> int:
    """Send finished runs again, and return how many. The workflow run of a step goes on from there.

    A replay `in_bulk` passes over the steps of workflow runs that were cancelled.
    """
    advancer = Advancer(connection, database, now_us)
    replayed = advancer.replay(locked, revives=not in_bulk)
    end(connection, database, advancer.write(), now_us)
    return replayed


def reopen(connection: Connection, database: Database, ids: Collection[str], now_us: int) -> None:
    """Take note that these runs, which had finished, have been claimed again."""
    advancer = Advancer(connection, database, now_us)
    advancer.uncount(list(rows.read(connection, database, ids, lock=True).values()))
    end(connection, database, advancer.write(), now_us)


def launch(
    connection: Connection, database: Database, due: Sequence[tuple[RunRecord, int]], now_us: int
) -> Launched:
    """Carry out those of some committed runs that have no message. Each is given with the time at which it fires.

    They are occurrences and steps that start a workflow, signals, and steps whose wait for a signal is up.
    """
    waits = [one for one in due if one[0].is_step and one[0].task.startswith((WAIT_PREFIX, SIGNAL_PREFIX))]
    launched = _start_workflows(connection, database, [one for one in due if one[0].workflow], now_us)
    # Those whose schedule a user is editing stay in sending, and so are offered again in a few seconds.
    locked = outcomes.lock_for_ending(connection, database, {run.id for run, _ in waits})
    for some in signals.when_due(
        connection, database, [one for one in waits if one[0].id not in locked], now_us
    ):
        launched.ended.extend(end(connection, database, some, now_us))
    launched.ids.update(run.id for run, _ in waits)
    return launched


def _start_workflows(
    connection: Connection, database: Database, due: Sequence[tuple[RunRecord, int]], now_us: int
) -> Launched:
    """Start or resume the workflow run of each run. For an occurrence that cannot start, building says why."""
    if not due:
        return Launched(set(), [])
    advancer = Advancer(connection, database, now_us)
    # One that is retried or replayed has its workflow run already.
    advancer.lock([run.id for run, _ in due])
    for flow in list(advancer.flows.values()):
        advancer.restart(flow)
    stored = definitions.load(connection, database, {run.workflow or "" for run, _ in due})
    children, refused = ChildStarts(connection, database, stored), list[Ending]()
    for run, fire_us in due:
        if run.id in advancer.flows:
            continue
        if run.is_step:
            try:
                advancer.start(children.of(run, fire_us))
            except CORRUPT_ROW_ERRORS as error:
                refused.append(Ending(run.id, "failed", now_us, str(error)))
        elif (workflow := stored.get(run.workflow or "")) and (input := _input_of(run)):
            advancer.start(
                Start(
                    workflow, run.id, input, fire_us, schedule=run.schedule, group=run.group, trace=run.trace
                )
            )
    advancer.open_occurrences(list(advancer.flows))
    ended = end(connection, database, refused + advancer.write(), now_us)
    return Launched({*advancer.flows, *(one.id for one in refused)}, ended)


def _input_of(run: RunRecord) -> str | None:
    try:
        return to_json(Call.from_text(run.call or "").kwargs, "kwargs")
    except CORRUPT_ROW_ERRORS:
        return None

"""Ends, replays and launches runs, along with all that follows for schedules and workflows.

It stands here because workflows are the highest feature that acts on a run's end, so every import points down.
Call each function in a transaction.
"""

from collections.abc import Collection, Sequence

from sqlalchemy import Connection

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.call import Call, to_json
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.sql import endings, rows
from celery_wheel.runs.sql.endings import Ended
from celery_wheel.schedules import outcomes
from celery_wheel.workflows.sql import definitions
from celery_wheel.workflows.sql.advancing import Advancer, Outbox, Start


def end(
    connection: Connection,
    database: Database,
    reported: Sequence[Ending],
    now_us: int,
    outbox: Outbox | None = None,
) -> list[Ended]:
    """End runs. Returns those that have reached a final state, including any that ended as a consequence."""
    if not (ended := endings.write(connection, database, reported)):
        return []
    outcomes.follow(connection, database, ended, now_us)
    advancer = Advancer(connection, database, now_us)
    advancer.follow(ended)
    return ended + end(connection, database, advancer.write(outbox), now_us)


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
) -> set[str]:
    """Start the workflow runs of committed occurrences, each given with the time at which it fires.

    Returns the ids of the occurrences that need no message. For one that could not start, building says why.
    """
    if not (mine := [(run, name, fire_us) for run, fire_us in due if (name := run.workflow)]):
        return set()
    advancer = Advancer(connection, database, now_us)
    # An occurrence that is retried or replayed has its workflow run already.
    advancer.lock([run.id for run, _, _ in mine])
    for flow in list(advancer.flows.values()):
        advancer.restart(flow)
    stored = definitions.load(connection, database, {name for _, name, _ in mine})
    for run, name, fire_us in mine:
        if run.id not in advancer.flows and name in stored and (input := _input_of(run)):
            advancer.start(
                Start(stored[name], run.id, input, fire_us, schedule=run.schedule, group=run.group)
            )
    advancer.open_occurrences(list(advancer.flows))
    end(connection, database, advancer.write(), now_us)
    return set(advancer.flows)


def _input_of(run: RunRecord) -> str | None:
    try:
        return to_json(Call.from_text(run.call or "").kwargs, "kwargs")
    except CORRUPT_ROW_ERRORS:
        return None

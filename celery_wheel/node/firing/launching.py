"""Starts the workflow runs of schedules, inside the transaction that commits their occurrences."""

from collections.abc import Sequence

from sqlalchemy import Connection

from celery_wheel.db.database import Database
from celery_wheel.node.firing.firing import Firing
from celery_wheel.runs.sql import endings
from celery_wheel.schedules.rules.definition import Call, to_json
from celery_wheel.schedules.rules.stored import CORRUPT_ROW_ERRORS
from celery_wheel.workflows.rules.graphs import workflow_of
from celery_wheel.workflows.sql import definitions as workflows
from celery_wheel.workflows.sql.advancing import Advance, Start


def launch(
    connection: Connection, database: Database, firings: Sequence[Firing], now_us: int
) -> list[Firing]:
    """Returns the firings that are left to be built. For one that could not start, building says why."""
    mine = {one.run.id: (name, one) for one in firings if (name := workflow_of(one.run.task))}
    if not mine:
        return list(firings)
    advance = Advance(connection, database, now_us)
    # An occurrence that is retried or replayed has its run already.
    advance.lock(mine)
    for flow in list(advance.flows.values()):
        advance.resume(flow)
    stored = workflows.load(connection, database, {name for name, _ in mine.values()})
    starts = [
        Start(stored[name], id, input, one.fire_us, schedule=one.run.schedule)
        for id, (name, one) in mine.items()
        if id not in advance.flows and name in stored and (input := _input_of(one))
    ]
    advance.start(starts)
    advance.hold_open(list(advance.flows))
    endings.end(connection, database, advance.write(), now_us)
    return [one for one in firings if one.run.id not in advance.flows]


def _input_of(firing: Firing) -> str | None:
    try:
        return to_json(Call.from_text(firing.run.call or "").kwargs, "kwargs")
    except CORRUPT_ROW_ERRORS:
        return None

"""Reading runs, and sending finished ones again."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, and_, or_, select, update

from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import Query, chunks, using
from celery_wheel.runs.rules.states import UNFINISHED
from celery_wheel.store.schema import CAN_BE_SENT, SMALL_RUN_COLUMNS, runs
from celery_wheel.workflows.rules.graphs import WORKFLOW_PREFIX

# What has succeeded of a workflow stands, since later steps may have used its results.
_MAY_REPEAT = and_(
    runs.c.counted.is_distinct_from("succeeded"),
    or_(runs.c.state != "succeeded", ~runs.c.task.startswith(WORKFLOW_PREFIX)),
)


def by_id(connection: Connection, database: Database, ids: Sequence[str]) -> list[Row[Any]]:
    query = using(select(*SMALL_RUN_COLUMNS), runs).where(database.holds(runs))
    return [row for some in chunks(ids) for row in connection.execute(query.where(runs.c.id.in_(some)))]


def by_task_id(connection: Connection, database: Database, task_id: str) -> list[Row[Any]]:
    """The latest, of runs whose task id is not their own id."""
    query: Query = select(*SMALL_RUN_COLUMNS).where(database.holds(runs), runs.c.task_id == task_id)
    return list(connection.execute(query.order_by(runs.c.due_us.desc()).limit(1)))


def lock_replayable(connection: Connection, database: Database, ids: Sequence[str]) -> list[str]:
    query = using(select(runs.c.id), runs).where(
        database.holds(runs), runs.c.state.not_in(UNFINISHED), CAN_BE_SENT, _MAY_REPEAT
    )
    query = query.with_for_update()
    return [id for some in chunks(sorted(ids)) for id in connection.scalars(query.where(runs.c.id.in_(some)))]


def replay(connection: Connection, locked: Sequence[str], now_us: int) -> None:
    """As a new attempt, so that no copy of an earlier one can claim it."""
    cleared = dict.fromkeys(("error", "worker", "sent_us", "started_us", "finished_us", "counted"))
    following = runs.c.attempt + 1
    # In this order, since MySQL lets each assignment see those before it.
    changes = {
        "replayed_attempt": following,
        "attempt": following,
        "state": "waiting",
        "next_check_us": now_us,
    }
    statement = using(update(runs), runs).ordered_values(*(changes | cleared).items())
    for some in chunks(locked):
        connection.execute(statement.where(runs.c.id.in_(some)))

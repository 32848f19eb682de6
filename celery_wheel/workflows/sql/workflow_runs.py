"""Reading workflow runs and the results of their steps, and pruning old ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from kombu.utils import json
from sqlalchemy import Connection, Row, bindparam, delete, func, select

from celery_wheel.base.errors import InvalidError
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK, chunks, using
from celery_wheel.runs.sql import rows
from celery_wheel.store.schema import runs, workflow_runs
from celery_wheel.workflows.rules.graphs import LARGEST_HANDOVER_BYTES, LARGEST_RESULT_BYTES, read_graph
from celery_wheel.workflows.rules.progress import read_tallies, step_run_id
from celery_wheel.workflows.workflow import WorkflowRun, first_run_ids

_PRUNED_AT_ONCE = 200
_SUCCEEDED = (runs.c.id.in_(bindparam("ids")), runs.c.counted == "succeeded")
_RESULTS = using(select(runs.c.id, runs.c.result), runs).where(*_SUCCEEDED)
_RESULTS_SIZE = using(select(func.sum(func.length(runs.c.result))), runs).where(*_SUCCEEDED)


def by_id(connection: Connection, database: Database, id: str) -> Row[Any] | None:
    query = select(workflow_runs).where(database.holds(workflow_runs), workflow_runs.c.id == id)
    return connection.execute(query).first()


def by_key(connection: Connection, database: Database, workflow: str, key: str) -> Row[Any] | None:
    query = using(select(workflow_runs), workflow_runs, "key").where(database.holds(workflow_runs))
    query = query.where(workflow_runs.c.key == key, workflow_runs.c.workflow == workflow)
    return connection.execute(query).first()


def with_steps(connection: Connection, database: Database, found: Sequence[Row[Any]]) -> list[WorkflowRun]:
    """Return workflow runs as users see them, which takes reading the first run of each step."""
    first_runs = rows.read(connection, database, [id for row in found for id in first_run_ids(row)])
    return [WorkflowRun.from_row(row, first_runs) for row in found]


def results(connection: Connection, id: str, steps: Mapping[str, int | None]) -> dict[str, Any]:
    """Read the results of succeeded steps, given with their shards. That of a sharded step is a list."""
    ids = {
        step: [step_run_id(id, step, shard) for shard in (range(shards) if shards else (None,))]
        for step, shards in steps.items()
    }
    batches = list(chunks([one for its in ids.values() for one in its]))
    if sum(map(len, batches)) * LARGEST_RESULT_BYTES > LARGEST_HANDOVER_BYTES:
        size = int(sum(connection.scalar(_RESULTS_SIZE, {"ids": some}) or 0 for some in batches))
        if size > LARGEST_HANDOVER_BYTES:
            raise InvalidError(
                f"The results of {', '.join(map(repr, steps))} take {size:,} bytes, and the limit is "
                f"{LARGEST_HANDOVER_BYTES:,}. Store the data elsewhere, and return an id."
            )
    texts = {one: text for some in batches for one, text in connection.execute(_RESULTS, {"ids": some})}
    values = {step: [json.loads(texts.get(one) or "null") for one in its] for step, its in ids.items()}
    return {step: its if steps[step] else its[0] for step, its in values.items()}


def prune(connection: Connection, database: Database, states: Sequence[str], before_us: int) -> bool:
    """Delete one batch of workflow runs with their steps, in a transaction. Returns whether there may be more."""
    columns = workflow_runs.c
    query = using(select(columns.id), workflow_runs, "state").where(database.holds(workflow_runs))
    is_old = columns.finished_us < before_us
    query = query.where(columns.state.in_(states), columns.created_us < before_us, is_old)
    if not (old := list(connection.scalars(query.limit(_PRUNED_AT_ONCE)))):
        return False
    query = using(select(columns.id, columns.graph, columns.tallies), workflow_runs)
    pruned, steps = [], list[str]()
    for id, graph, tallies in connection.execute(
        query.where(columns.id.in_(old), is_old).with_for_update()
    ).all():
        if len(steps) < CHUNK:
            pruned.append(id)
            begun = (read_graph(graph)[name] for name in read_tallies(tallies))
            steps += (step_run_id(id, step.name, shard) for step in begun for shard in step.shard_numbers)
    for some in chunks(steps, 500):
        connection.execute(delete(runs).where(runs.c.id.in_(some)))
    connection.execute(delete(workflow_runs).where(columns.id.in_(pruned)))
    return len(old) == _PRUNED_AT_ONCE or len(pruned) < len(old)

"""Reads and locks workflow runs in the form in which the rules work on them."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, case, func, select

from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.store.schema import partitions, workflow_runs
from celery_wheel.workflows.rules.outcomes import read_tallies
from celery_wheel.workflows.rules.progress import LONGEST_COPIED_INPUT, Flow

_INPUT = workflow_runs.c.input
_SHORT_INPUT = case((func.length(_INPUT) <= LONGEST_COPIED_INPUT, _INPUT))
# Read along with the workflow runs, so that a worker learns of holds without a statement of its own.
_HOLDS_VERSION = select(partitions.c.holds_version).where(
    partitions.c.namespace == workflow_runs.c.namespace, partitions.c.partition == workflow_runs.c.partition
)
_READ = using(
    select(
        *workflow_runs.c["id", "workflow", "schedule", "group", "parent", "trace"],
        *workflow_runs.c["state", "tallies", "finished_us", "error"],
        workflow_runs.c.graph.label("graph_text"),
        _SHORT_INPUT.label("input"),
        _HOLDS_VERSION.scalar_subquery().label("holds_version"),
    ),
    workflow_runs,
).where(workflow_runs.c.id.in_(bindparam("ids")), workflow_runs.c.namespace == bindparam("space"))
_LOCK = _READ.order_by(workflow_runs.c.id).with_for_update()


def read(
    connection: Connection, database: Database, ids: Collection[str], lock: bool = False
) -> dict[str, Flow]:
    """Read workflow runs by id. Those that do not exist are left out."""
    found = {}
    for some in chunks(sorted(ids)):
        result = connection.execute(_LOCK if lock else _READ, {"ids": some, "space": database.namespace})
        names = list(result.keys())
        for row in result.all():
            fields = dict(zip(names, row, strict=True))
            found[fields["id"]] = Flow(tallies=read_tallies(fields.pop("tallies")), **fields)
    return found

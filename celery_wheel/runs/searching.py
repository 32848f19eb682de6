"""Finding and counting runs as a person would: by any part of a name, and with each failure once."""

from collections.abc import Sequence
from functools import partial

from sqlalchemy import ColumnElement, exists, or_, select

from celery_wheel.base.errors import NotFoundError
from celery_wheel.base.ids import partition_of_run
from celery_wheel.base.page import Page
from celery_wheel.base.text import check_name
from celery_wheel.context import Context
from celery_wheel.db.queries import using
from celery_wheel.runs.api import find_run
from celery_wheel.runs.rules.states import RUN_STATES, RunState
from celery_wheel.runs.run import Run
from celery_wheel.runs.sql import history
from celery_wheel.runs.sql.searching import MOST_READ, Scan, contains, count, find_ids
from celery_wheel.store.schema import runs, workflow_runs

FAILURES: tuple[RunState, ...] = ("failed", "lost")
# Each task that a search names is one more part of its statements.
_MOST_TASKS = 10

# The occurrence that starts a workflow run has that run's id, and fails when it does. It then stands for its steps.
_occurrence = runs.alias("occurrence")
IS_OWN_FAILURE = or_(
    runs.c.workflow_run.is_(None),
    ~exists().where(_occurrence.c.id == runs.c.workflow_run, _occurrence.c.state == "failed"),
)


def search_runs(
    context: Context,
    *,
    text: str | None = None,
    state: RunState | None = None,
    schedule: str | None = None,
    after: str | None = None,
    limit: int = 100,
    most_read: int = MOST_READ,
) -> Page[Run]:
    """Find runs by an id, a task id, their group or workflow run's key, or any part of their task, key or schedule.

    An id, a whole key, group or task, and any part of one of the app's own tasks are found from an index. For the
    rest a page reads `most_read` runs of each state, so it may be short and yet have a `next`.
    Waiting runs are searched beside the others, lest many of them hide all history.
    Without `text`, failed steps are left out where their schedule's failed run stands for them.
    """
    scan = partial(Scan, runs, runs.c.due_us, most_read=most_read)
    states: Sequence[str] = [state] if state else RUN_STATES
    where: list[ColumnElement[bool]] = [runs.c.state.in_(states)]
    if schedule is not None:
        where.append(runs.c.schedule == check_name(schedule, "schedule"))
    if text is None:
        scans = [scan("state", states, [*where, IS_OWN_FAILURE])]
        return read_page(context, find_ids(context.store, scans, after, limit))
    if (run := _with_id(context, text)) and run.state in states and schedule in (None, run.schedule):
        return Page([run])
    flows = list(workflow_runs_with_key(context, text))
    matches = [contains(runs.c[name], text) for name in ("task", "key", "schedule")]
    matches += [runs.c.workflow_run.in_(flows)] if flows else []
    known = sorted(name for name in context.app.tasks if text.lower() in name.lower())
    scans = []
    for column, values in (("key", [text]), ("group", [text]), ("task", list({text, *known[:_MOST_TASKS]}))):
        scans.append(scan(column, values, where))
        # So that no run is found twice.
        where = [*where, or_(runs.c[column].is_(None), runs.c[column].not_in(values))]
    partly = [*where, or_(*matches)]
    if schedule is not None:
        scans.append(scan("schedule", [schedule], partly))
    else:
        if "waiting" in states:
            scans.append(scan("state", ["waiting"], partly, oldest_first=True))
        if others := [one for one in states if one != "waiting"]:
            scans.append(scan("state", others, partly))
    return read_page(context, find_ids(context.store, scans, after, limit))


def count_failures(context: Context, most: int) -> dict[str, int]:
    """Count the failed and the lost runs that `search_runs` would list, up to `most` of each."""
    scan = partial(Scan, runs, runs.c.due_us, "state", conditions=[IS_OWN_FAILURE])
    return {state: count(context.store, scan([state]), most) for state in FAILURES}


def workflow_runs_with_key(context: Context, key: str) -> dict[str, str]:
    """Find the workflow runs that have just this key. Returns the workflow's name by each one's id."""
    query = using(select(workflow_runs.c.id, workflow_runs.c.workflow), workflow_runs, "key")
    query = query.where(workflow_runs.c.key == key)
    rows = context.store.gather(
        lambda connection, database: connection.execute(query.where(database.rows_of(workflow_runs))).all()
    )
    return {row.id: row.workflow for row in rows}


def read_page(context: Context, ids: Page[str]) -> Page[Run]:
    """Read the runs of a page of ids, in its order. One that was pruned meanwhile is left out."""
    found: dict[str, Run] = {}
    for database, some in context.store.spread(ids, lambda id: partition_of_run(id) or 0).items():
        rows = database.call(history.by_id, ids=some)
        found |= {row.id: Run.from_row(row) for row in rows}
    page = Page(found[id] for id in ids if id in found)
    page.next = ids.next
    return page


def _with_id(context: Context, text: str) -> Run | None:
    try:
        return Run.from_row(find_run(context, text))
    except NotFoundError:
        return None

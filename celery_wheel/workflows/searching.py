"""Finding workflow runs by any part of a name, and the shards of a step that failed."""

from contextlib import suppress
from functools import partial

from sqlalchemy import or_

from celery_wheel.base.errors import NotFoundError
from celery_wheel.base.instants import to_us
from celery_wheel.base.page import Page
from celery_wheel.base.text import check_name
from celery_wheel.context import Context
from celery_wheel.runs.run import Run
from celery_wheel.runs.searching import read_page
from celery_wheel.runs.sql.searching import Scan, contains, find_ids
from celery_wheel.store.schema import runs, workflow_runs
from celery_wheel.workflows.api import Workflows
from celery_wheel.workflows.rules.progress import WORKFLOW_STATES, WorkflowState
from celery_wheel.workflows.workflow import WorkflowRun


def search_workflow_runs(
    context: Context, text: str, state: WorkflowState | None, name: str | None, after: str | None, limit: int
) -> Page[WorkflowRun]:
    """Find workflow runs by id, or by any part of their workflow, key or schedule, in pages as `search_runs` does."""
    api, columns, states = Workflows(context), workflow_runs.c, [state] if state else WORKFLOW_STATES
    with suppress(NotFoundError):
        run = api.get_run(text)
        return Page([run] if run.state in states and name in (None, run.workflow) else [])
    where = [columns.state.in_(states), *([] if name is None else [columns.workflow == check_name(name)])]
    matches = or_(*(contains(columns[one], text) for one in ("workflow", "key", "schedule")))
    partly = [*where, matches, columns.key.is_distinct_from(text)]
    scan = partial(Scan, workflow_runs, columns.created_us)
    along = scan("state", states, partly) if name is None else scan("workflow", [name], partly)
    ids = find_ids(context.store, [scan("key", [text], where), along], after, limit)
    page = Page[WorkflowRun]()
    for id in ids:
        # It may have been pruned meanwhile.
        with suppress(NotFoundError):
            page.append(api.get_run(id))
    page.next = ids.next
    return page


def failed_shards(context: Context, run: WorkflowRun, step: str, after: str | None, limit: int) -> Page[Run]:
    """Find the runs of a step that count as failed, in pages as `search_runs` does."""
    where = [runs.c.workflow_run == run.id, runs.c.step == step, runs.c.counted == "failed"]
    states = ("failed", "lost", "missed", "untracked")
    scan = Scan(
        runs, runs.c.due_us, "state", states, where, oldest_first=True, since_us=to_us(run.created_at)
    )
    return read_page(context, find_ids(context.store, [scan], after, limit))

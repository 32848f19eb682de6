"""What the buttons of runs do."""

from collections.abc import Sequence
from datetime import timedelta

from celery_wheel.api import Wheel
from celery_wheel.base.instants import to_datetime
from celery_wheel.base.page import Page
from celery_wheel.flower.web.dialogs import search_text
from celery_wheel.flower.web.routing import ROWS, Routes
from celery_wheel.flower.web.sets import Listing, Verb, one_by_one
from celery_wheel.pools.status import live_workers
from celery_wheel.runs.rules.record import workflow_of
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.run import Run
from celery_wheel.runs.searching import FAILURES, search_runs

routes = Routes()

_UNDER_WAY = ("sending", "sent", "running")


def find_runs(
    wheel: Wheel,
    q: str | None = None,
    state: RunState | None = None,
    schedule: str | None = None,
    after: str | None = None,
    limit: int = ROWS,
) -> Page[Run]:
    """Find a page of the list."""
    if (text := search_text(q)) or (state in FAILURES and not schedule):
        return search_runs(wheel.context, text=text, state=state, schedule=schedule, after=after, limit=limit)
    # Otherwise delays that are far off would fill the first pages.
    until = None if state else to_datetime(wheel.context.store.now_us()) + timedelta(seconds=1)
    return wheel.runs.list(
        state=state, schedule=schedule, until=until, oldest_first=state == "waiting", after=after, limit=limit
    )


def workflow_run_of(run: Run) -> str | None:
    """Give the id of the workflow run that a run is a step of, or has started. The two then share an id."""
    return run.id if workflow_of(run.task) and run.started_at else run.workflow_run


def _can_replay(run: Run) -> bool:
    """Tell whether a run can be replayed. What has succeeded of a workflow cannot, since its result is in use."""
    return run.is_finished and not (run.state == "succeeded" and workflow_run_of(run))


def _unstoppable(wheel: Wheel, runs: Sequence[Run]) -> dict[str, str]:
    workers = {worker.id for worker in live_workers(wheel.context) if not worker.status.can_stop}
    why = "the task cannot be stopped, since its worker's pool cannot interrupt it. It runs until it ends."
    return {run.id: why for run in runs if run.state == "running" and run.worker in workers}


_VERBS: list[Verb[Run]] = [
    Verb(
        "Replay",
        "Replayed {}.",
        _can_replay,
        lambda wheel, runs: wheel.runs.replay_many(runs),
        "The task is sent again now, with the same arguments.",
    ),
    Verb(
        "Cancel",
        "Cancelled {}.",
        lambda run: run.state == "waiting",
        one_by_one(lambda wheel, run: wheel.cancel(run.id)),
        "The task will not be sent.",
        "danger",
    ),
    Verb(
        "Stop",
        "Cancelled {}. A task that has begun is stopped when its worker next looks.",
        lambda run: run.state in _UNDER_WAY,
        one_by_one(lambda wheel, run: wheel.cancel(run.id, force=True)),
        "The task is stopped even if it has begun, and its work may be left half done.",
        "danger",
        obstacles=_unstoppable,
    ),
]
RUNS = Listing[Run](
    "run",
    _VERBS,
    id=lambda run: run.id,
    title=lambda run: f"a run of {run.schedule or run.task}",
    # Whoever stops a run that was sent means it just as much once it has begun.
    stamp=lambda run: f"{run.attempt}:{'sent' if run.state in _UNDER_WAY else run.state}",
    get=lambda wheel, id: wheel.runs.get(id),
    find=find_runs,
)
RUNS.add_actions(routes)

"""The list of runs, and the page of one."""

from celery_wheel.api import Wheel
from celery_wheel.flower.runs.actions import RUNS, find_runs
from celery_wheel.flower.web.dialogs import search_text
from celery_wheel.flower.web.routing import ROWS, Json, Routes
from celery_wheel.monitor.rules.concerns import MOST_COUNTED
from celery_wheel.runs.details import RunDetails
from celery_wheel.runs.rules.states import RUN_STATES, RunState
from celery_wheel.runs.searching import count_failures, workflow_runs_with_key

routes = Routes()


@routes.page("/runs")
def runs(
    wheel: Wheel,
    q: str | None = None,
    state: RunState | None = None,
    schedule: str | None = None,
    after: str | None = None,
) -> Json:
    text, counts = search_text(q), {}
    if not text and not schedule:
        counts = wheel.overview.run_counts(("waiting", "sent", "running"))
        counts |= count_failures(wheel.context, MOST_COUNTED)
    return {
        "listing": RUNS,
        "runs": RUNS,
        "page": find_runs(wheel, text, state, schedule, after, ROWS),
        # A run is in sending for only a moment.
        "states": [one for one in RUN_STATES if one != "sending"],
        "counts": counts,
        "workflow_runs": workflow_runs_with_key(wheel.context, text) if text else {},
        "filters": {"q": text, "state": state, "schedule": schedule},
    }


@routes.page("/runs/{id}")
def run(wheel: Wheel, id: str) -> Json:
    details = RunDetails.of(wheel.context, wheel.runs.get(id))
    return {"runs": RUNS, "run": details.run, "run_details": details}

"""The list of schedules, and the page of one."""

from celery_wheel.api import Wheel
from celery_wheel.base.errors import NotFoundError
from celery_wheel.base.page import Page
from celery_wheel.base.text import check_name
from celery_wheel.flower.runs.actions import RUNS
from celery_wheel.flower.schedules.actions import SCHEDULES, find_schedules
from celery_wheel.flower.schedules.editor import entry_of
from celery_wheel.flower.web.routing import ROWS, Json, Routes
from celery_wheel.runs.searching import read_page
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.schedules.rules.stored import ScheduleState

routes = Routes()


@routes.page("/schedules")
def schedules(
    wheel: Wheel, q: str | None = None, state: ScheduleState | None = None, after: str | None = None
) -> Json:
    page = find_schedules(wheel, q, state, after, ROWS)
    return {
        "listing": SCHEDULES,
        "page": page,
        "outcomes": wheel.overview.outcomes([one.name for one in page]),
        "counts": wheel.overview.schedule_counts(),
        "filters": {"q": q, "state": state},
    }


@routes.page("/schedules/{name}")
def schedule(wheel: Wheel, name: str) -> Json:
    """Show a schedule. One that was deleted keeps a page while its runs, which link to it, are in the history."""
    # Unlike a list of runs, this asks only the schedule's own database.
    outcomes = wheel.overview.outcomes([check_name(name)], 10)[name]
    latest = read_page(wheel.context, Page(one.run_id for one in reversed(outcomes)))
    shown = {"name": name, "listing": SCHEDULES, "runs": RUNS, "page": latest}
    try:
        found = wheel.schedules.get(name)
    except NotFoundError:
        if not latest:
            raise
        return shown | {"schedule": None}
    entry = entry_of(found)
    return shown | {
        "schedule": found,
        "history": wheel.schedules.history(name),
        "entry": entry,
        "workflow": found.stored.definition.workflow,
        "policy": {key: entry[key] for key in Policy.model_fields if key in entry and key != "description"},
    }

"""What each page shows. A function gives the values for the template of its name."""

from contextlib import suppress
from datetime import timedelta
from typing import Any, Literal

from celery_wheel.api import Wheel
from celery_wheel.base.errors import ConflictError, NotFoundError
from celery_wheel.base.instants import to_datetime
from celery_wheel.base.page import Page
from celery_wheel.base.text import check_name
from celery_wheel.calendars import zone_name
from celery_wheel.contrib.files import file_entry
from celery_wheel.flower import charts
from celery_wheel.flower.concerns import concerns
from celery_wheel.flower.rest import MOST_SEARCHED
from celery_wheel.flower.view import readable_json
from celery_wheel.monitor.status import WATCHED_STATES, read_cluster, read_status
from celery_wheel.runs.rules.states import RunState
from celery_wheel.runs.run import Run
from celery_wheel.schedules.rules.policy import Policy
from celery_wheel.schedules.rules.stored import ScheduleState
from celery_wheel.schedules.schedule import Schedule
from celery_wheel.workflows.rules.graphs import WORKFLOW_PREFIX, workflow_of

Shown = dict[str, Any]

ROWS = 25
_CALENDAR_KINDS = ("every", "cron", "crontab", "once", "solar")
# The keywords that have a box of their own in the editor.
_BOXES = (
    "task",
    "tz",
    "args",
    "kwargs",
    "description",
    "priority",
    "missed",
    "overlap",
    "retries",
    "timeout",
)


def overview(wheel: Wheel, span: Literal["15m", "1h", "6h", "24h"] | None = None) -> Shown:
    figures, status = wheel.overview, read_status(wheel.context)
    now = to_datetime(wheel.context.store.now_us())
    if span is None:
        is_new = status["nodes"] and now - status["nodes"][0]["started_at"] < timedelta(minutes=15)
        span = "15m" if is_new else "1h"
    periods = figures.trend(span)
    return {
        "status": status,
        "concerns": concerns(status, *figures.run_counts(("failed", "lost"), "1d").values()),
        "due": figures.count_due("1h"),
        "upcoming": [one for one in status["next"] if one["at"] <= now + timedelta(hours=1)],
        "span": span,
        "sent": sum(period.sent for period in periods),
        "lateness": charts.lateness(periods),
        "firings": charts.firings(periods),
    }


def schedules(
    wheel: Wheel, q: str | None = None, state: ScheduleState | None = None, after: str | None = None
) -> Shown:
    text = q and q.strip() and check_name(q, "The search")
    search: Shown = {"prefix": text[:-1]} if text and text.endswith("*") else {"contains": text}
    page = wheel.schedules.list(state=state, after=after, limit=ROWS, most_read=MOST_SEARCHED, **search)
    return {
        "page": page,
        "outcomes": wheel.overview.outcomes([one.name for one in page]),
        "counts": wheel.overview.schedule_counts(),
        "is_cut_short": page.next and len(page) < ROWS,
        "filters": {"q": q, "state": state},
    }


def schedule(wheel: Wheel, name: str) -> Shown:
    found = wheel.schedules.get(name)
    return {
        "schedule": found,
        "entry": _entry(found),
        "workflow": workflow_of(found.task),
        "policy_names": Policy.model_fields.keys() - {"description"},
        "upcoming": found.upcoming(5),
        "page": wheel.runs.list(schedule=name, limit=10),
    }


def editor(wheel: Wheel, name: str | None = None) -> Shown:
    found = None if name is None else wheel.schedules.get(name)
    if found and found.in_code:
        raise ConflictError(f"Schedule {name!r} is defined in code, so only a deploy can change it.")
    entry = _entry(found) if found else {"every": ""}
    kind = next((kind for kind in _CALENDAR_KINDS if kind in entry), "every")
    boxes = {"when": entry.pop(kind, ""), **{key: entry.pop(key, "") for key in _BOXES}}
    return {
        "name": name,
        "kind": kind,
        "boxes": {key: _as_typed(value) for key, value in {**boxes, "more": entry or ""}.items()},
        "tasks": sorted(task for task in wheel.app.tasks if not task.startswith("celery."))
        + [WORKFLOW_PREFIX + one.name for one in wheel.workflows.list()],
        "zone": zone_name(wheel.app.timezone),
    }


def runs(
    wheel: Wheel,
    q: str | None = None,
    state: RunState | None = None,
    schedule: str | None = None,
    after: str | None = None,
) -> Shown:
    q = (q or "").strip() or None
    page: Page[Run] = wheel.runs.list(
        key=q and check_name(q, "The search"),
        state=state,
        schedule=schedule,
        # Otherwise delays that are far off would fill the first pages.
        until=None if q or state else to_datetime(wheel.context.store.now_us()) + timedelta(seconds=1),
        oldest_first=state == "waiting",
        after=after,
        limit=ROWS,
    )
    if q and not page:
        with suppress(NotFoundError):
            page = Page([wheel.runs.get(q)])
    return {
        "page": page,
        "counts": {} if q or schedule else wheel.overview.run_counts(WATCHED_STATES),
        "filters": {"q": q, "state": state, "schedule": schedule},
    }


def run(wheel: Wheel, id: str) -> Shown:
    return {"run": wheel.runs.get(id)}


def cluster(wheel: Wheel) -> Shown:
    return read_cluster(wheel.context)


def _entry(found: Schedule) -> Shown:
    """What a spoiled row still tells, so that an edit can mend it."""
    if found.stored.spoilage():
        return {"task": found.task}
    entry = {key: value for key, value in file_entry(found).items() if key not in ("paused", "workflow")}
    return entry | {"task": found.task}


def _as_typed(value: object) -> str:
    return value if isinstance(value, str) else readable_json(value)

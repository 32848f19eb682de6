"""The overview page."""

from datetime import timedelta
from typing import Literal

from celery_wheel.api import Wheel
from celery_wheel.base.instants import to_datetime
from celery_wheel.flower.overview import charts
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.monitor.status import read_status

routes = Routes()

# The page that shows more of each kind of concern, where that is not the cluster's.
_PAGES = {
    "unsent_schedules": "schedules",
    "unsent_runs": "runs?state=waiting",
    "queue_without_worker": "runs?state=sent",
    "queue_slow": "runs?state=sent",
    "overdue_runs": "runs",
    "failed_runs": "runs?state=failed",
    "lost_runs": "runs?state=lost",
    "missed_firings": "schedules",
    "flagged_schedules": "schedules?state=flagged",
}


@routes.page("", "/overview")
def overview(wheel: Wheel, span: Literal["15m", "1h", "6h", "24h"] | None = None) -> Json:
    figures, status = wheel.overview, read_status(wheel.context)
    now = to_datetime(wheel.context.store.now_us())
    if span is None:
        is_new = status["nodes"] and now - status["nodes"][0]["started_at"] < timedelta(minutes=15)
        span = "15m" if is_new else "1h"
    periods = figures.trend(span)
    return {
        "status": status,
        "concerns": [(one, _PAGES.get(one["kind"], "cluster")) for one in status["concerns"]],
        "due": figures.count_due("1h"),
        "upcoming": [one for one in status["next"] if one["at"] <= now + timedelta(hours=1)],
        "span": span,
        "sent": sum(period.sent for period in periods),
        "lateness": charts.lateness(periods),
        "firings": charts.firings(periods),
    }

"""The overview page."""

from datetime import timedelta
from typing import Literal

from celery_wheel.api import Wheel
from celery_wheel.base.instants import to_datetime
from celery_wheel.flower.overview import charts
from celery_wheel.flower.overview.concerns import concerns
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.monitor.overview import MOST_COUNTED
from celery_wheel.monitor.status import read_status
from celery_wheel.runs.searching import count_failures

routes = Routes()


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
        "concerns": concerns(status, **count_failures(wheel.context, MOST_COUNTED, now - timedelta(days=1))),
        "due": figures.count_due("1h"),
        "upcoming": [one for one in status["next"] if one["at"] <= now + timedelta(hours=1)],
        "span": span,
        "sent": sum(period.sent for period in periods),
        "lateness": charts.lateness(periods),
        "firings": charts.firings(periods),
    }

"""The REST routes that say how everything stands."""

from dataclasses import asdict

from celery_wheel.api import Wheel
from celery_wheel.flower.cluster.rest import Node
from celery_wheel.flower.web.routing import Json, Limit, Routes
from celery_wheel.holds.api import Hold
from celery_wheel.monitor.overview import Period, Upcoming
from celery_wheel.monitor.rules.concerns import Backlog, Concern
from celery_wheel.monitor.status import read_status
from celery_wheel.pools.status import PoolState

routes = Routes()

_STATUS = {
    "concerns": list[Concern],
    "holds": list[Hold],
    "leader": str | None,
    "nodes": list[Node],
    "partitions": dict[str, int],
    "schedules": dict[str, int],
    "runs": dict[str, int],
    "backlog": Backlog,
    "pools": list[PoolState],
    "workers": int,
    "next": list[Upcoming],
}


@routes.rest("GET", "/status", answer=_STATUS)
def get_status(wheel: Wheel, upcoming: Limit = 10) -> Json:
    """Get what needs attention, the holds, the counts, the backlog and what is due next."""
    return read_status(wheel.context, upcoming)


@routes.rest("GET", "/trend", answer={"items": list[Period]})
def get_trend(wheel: Wheel, span: str = "1h") -> Json:
    """Get firings and lateness over a span from a minute to a day."""
    return {"items": [asdict(period) for period in wheel.overview.trend(span)]}

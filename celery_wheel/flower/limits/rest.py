"""The REST routes of limits."""

from dataclasses import asdict

from celery_wheel.api import Wheel
from celery_wheel.flower.web.routing import Json, Limit, Routes
from celery_wheel.limits.api import KeyUse, LimitUse, WaitingTask

routes = Routes()


@routes.rest("GET", "/limits", answer={"items": list[LimitUse]})
def list_limits(wheel: Wheel) -> Json:
    """List the limits, each with its use."""
    return {"items": [asdict(one) for one in wheel.limits.list()]}


@routes.rest("GET", "/limits/{name}", answer=LimitUse)
def get_limit(wheel: Wheel, name: str) -> Json:
    """Get one limit with its use."""
    return asdict(wheel.limits.get(name))


@routes.rest("GET", "/limits/{name}/keys", answer={"items": list[KeyUse]})
def list_limit_keys(wheel: Wheel, name: str, limit: Limit = 20) -> Json:
    """List the keys of a limit that have the most tasks waiting."""
    return {"items": [asdict(one) for one in wheel.limits.keys(name, limit=limit)]}


@routes.rest("GET", "/limits/{name}/waiting", answer={"items": list[WaitingTask]})
def list_limit_waiting(wheel: Wheel, name: str, limit: Limit = 20) -> Json:
    """List the tasks that have waited longest for a limit."""
    return {"items": [asdict(one) for one in wheel.limits.waiting(name, limit=limit)]}

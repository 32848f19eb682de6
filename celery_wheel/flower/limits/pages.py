"""The list of limits, and the page of one."""

from celery_wheel.api import Wheel
from celery_wheel.flower.web.routing import ROWS, Json, Routes

routes = Routes()


@routes.page("/limits")
def limits(wheel: Wheel) -> Json:
    uses = wheel.limits.list()
    return {"uses": uses, "oldest": {use.name: wheel.limits.waiting(use.name, limit=1) for use in uses}}


@routes.page("/limits/{name}")
def limit(wheel: Wheel, name: str) -> Json:
    use, waiting = wheel.limits.get(name), wheel.limits.waiting(name, limit=ROWS)
    keys = wheel.limits.keys(name, limit=ROWS) if use.per else []
    return {"uses": [use], "oldest": {name: waiting[:1]}, "keys": keys, "waiting": waiting}

"""The cluster page."""

from celery_wheel.api import Wheel
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.monitor.status import read_cluster

routes = Routes()


@routes.page("/cluster")
def cluster(wheel: Wheel) -> Json:
    return read_cluster(wheel.context)

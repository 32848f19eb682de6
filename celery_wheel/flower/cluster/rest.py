"""The REST route of the cluster."""

from datetime import datetime

from typing_extensions import TypedDict

from celery_wheel.api import Wheel
from celery_wheel.flower.web.routing import Json, Routes
from celery_wheel.monitor.status import read_cluster
from celery_wheel.pools.status import PoolState

routes = Routes()


class Node(TypedDict):
    """A scheduler that is alive."""

    id: str
    role: str
    partitions: int
    started_at: datetime
    firings_per_s: float
    p99_lateness_s: float
    cpu: float
    rss_bytes: int
    problem: str | None


class Partition(TypedDict):
    """A share of the schedules and runs. Its owner is null unless that node is alive."""

    partition: int
    owner: str | None
    firings_per_s: float


class Worker(TypedDict):
    """A worker that is alive."""

    id: str
    hostname: str
    state: str
    pool: str | None
    queues: list[str]
    slots: int
    busy: int
    overloaded: bool
    started_at: datetime
    cpu: float
    memory: float
    rss_bytes: int


_CLUSTER = {
    "nodes": list[Node],
    "partitions": list[Partition],
    "pools": list[PoolState],
    "workers": list[Worker],
}


@routes.rest("GET", "/cluster", answer=_CLUSTER)
def get_cluster(wheel: Wheel) -> Json:
    """Get the nodes, partitions, pools and workers."""
    return read_cluster(wheel.context)

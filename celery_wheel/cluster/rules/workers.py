"""What workers tell the nodes and their operators through SQL."""

from dataclasses import dataclass, field
from typing import Literal

from celery_wheel.base.resources import Resources

MISSES = 3
# The key under which a worker gives its id in `celery inspect stats`.
STATS_KEY = "wheel_worker"


@dataclass(frozen=True)
class WorkerStatus:
    """A worker's own account of itself, written with each heartbeat."""

    hostname: str = ""
    pid: int = 0
    state: Literal["idle", "busy", "draining"] = "idle"
    pool: str | None = None
    queues: tuple[str, ...] = ()
    slots: int = 0
    busy: int = 0
    overloaded: bool = False
    recent_wait_s: float | None = None
    resources: Resources = field(default_factory=Resources)
    # Runs that it has received and not yet claimed.
    holding: tuple[str, ...] = ()
    # Whether its pool can stop a task that has begun.
    can_stop: bool = True


@dataclass(frozen=True)
class StoredWorker:
    """`id` is new for each process, and is what a run's `worker` names."""

    id: str
    started_us: int
    seen_us: int
    expires_us: int
    status: WorkerStatus

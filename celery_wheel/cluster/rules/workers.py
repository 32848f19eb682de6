"""What workers tell the nodes and their operators through SQL."""

from dataclasses import dataclass, field
from typing import Literal

from celery_wheel.base.resources import Resources

# A worker that has missed this many heartbeats is dead, unless the broker has a sign of it.
MISSES = 3
# One that only keeps its connection to the broker open, as a frozen process does, is dead after this many.
MISSES_WHILE_CONNECTED = 60
# A worker lists no more than this many of the runs that it holds.
MOST_LISTED = 2000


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
    # Runs that it has received and not yet started.
    holding: tuple[str, ...] = ()
    # How many messages it has had from each queue. Those whose queue it cannot tell are under "".
    delivered: dict[str, int] = field(default_factory=dict)
    # Whether its pool can stop a task that has begun.
    can_stop: bool = True
    # Whether it keeps a connection to Redis open under its id, so that the end of its process can be seen.
    is_present: bool = False


@dataclass(frozen=True)
class StoredWorker:
    """A worker's last heartbeat. `id` is new for each process, and is what a run's `worker` names."""

    id: str
    started_us: int
    seen_us: int
    expires_us: int
    status: WorkerStatus

"""When a worker is past its pool's thresholds, and how many slots it may then use."""

from dataclasses import dataclass

from celery_wheel.base.resources import Resources
from celery_wheel.settings.pools import Pool

# How long an overloaded worker leaves waiting work to others.
_PATIENCE_S = 5.0
_RESUME_AT_SHARE_OF_THRESHOLD = 0.95


@dataclass(frozen=True)
class Load:
    """How a worker stands against its thresholds.

    `reason` says which one is passed. `starved` means that no other worker is clearing the queue.
    """

    reason: str | None = None
    backlog_since_s: float | None = None
    starved: bool = False


def overload_reason(pool: Pool, resources: Resources, before: Load) -> str | None:
    """Say which threshold is passed, if any. A worker resumes a little under it, so that it does not flap."""
    margin = _RESUME_AT_SHARE_OF_THRESHOLD if before.reason else 1
    for name, share, threshold in (
        ("CPU", resources.cpu, pool.cpu_threshold),
        ("memory", resources.memory, pool.memory_threshold),
    ):
        if threshold is not None and share * 100 > threshold * margin:
            return f"{name} is {share:.0%} in use, and the threshold is {threshold:g}%"
    return None


def next_load(before: Load, reason: str | None, has_backlog: bool, now_s: float) -> Load:
    """The load after a new sample."""
    if reason is None or not has_backlog:
        return Load(reason)
    since_s = now_s if before.backlog_since_s is None else before.backlog_since_s
    return Load(reason, since_s, starved=now_s - since_s >= _PATIENCE_S)


def usable_slots(slots: int, load: Load) -> int:
    """How many slots may be filled. A starved queue gets one, so that work never stalls for good."""
    return slots if load.reason is None else int(load.starved)

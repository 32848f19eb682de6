"""How much work a pool's worker may take from the broker."""

from dataclasses import dataclass

from celery_wheel.core.pools import Pool
from celery_wheel.core.resources import Resources

# No message waits in a worker for longer than this. Further on, it goes back to the broker.
HOLD_S = 0.05
# Tasks that end within this time set how far a worker fetches ahead. It leaves a margin under `HOLD_S`.
PACE_WINDOW_S = 0.025
# How long an overloaded worker leaves waiting work to others.
PATIENCE_S = 5.0
_RESUME_AT_SHARE_OF_THRESHOLD = 0.95
_TURNS_OF_A_QUICK_SLOT = 2


@dataclass(frozen=True)
class Load:
    """`reason` says which threshold is passed. `starved` means that no other worker is clearing the queue."""

    reason: str | None = None
    backlog_since_s: float | None = None
    starved: bool = False


def overload_reason(pool: Pool, resources: Resources, before: Load) -> str | None:
    """An overloaded worker resumes a little under the threshold, so that it does not flap."""
    margin = _RESUME_AT_SHARE_OF_THRESHOLD if before.reason else 1
    for name, share, threshold in (
        ("CPU", resources.cpu, pool.cpu_threshold),
        ("memory", resources.memory, pool.memory_threshold),
    ):
        if threshold is not None and share * 100 > threshold * margin:
            return f"{name} is {share:.0%} in use, and the threshold is {threshold:g}%"
    return None


def next_load(before: Load, reason: str | None, has_backlog: bool, now_s: float) -> Load:
    if reason is None or not has_backlog:
        return Load(reason)
    since_s = now_s if before.backlog_since_s is None else before.backlog_since_s
    return Load(reason, since_s, starved=now_s - since_s >= PATIENCE_S)


def usable_slots(slots: int, load: Load) -> int:
    """A starved queue gets one slot from each overloaded worker, so that work never stalls for good."""
    return slots if load.reason is None else int(load.starved)


def lookahead(pool: Pool, slots: int, load: Load, just_ended: int) -> int:
    """How many messages to fetch beyond the free slots, given how many tasks ended in `PACE_WINDOW_S`.

    A message in a worker is out of reach of priorities and of idle workers. It is worth fetching only where
    tasks are so short that the trip to the broker would dominate, and then it is soon started.
    """
    if load.reason is not None:
        return 0
    if pool.prefetch is not None:
        return pool.prefetch * slots
    return just_ended if just_ended >= _TURNS_OF_A_QUICK_SLOT * slots else 0


def wanted(free: int, ahead: int, held: int) -> int:
    """How many messages to ask for. The store of held ones is refilled in batches, which cost less."""
    return max(free + ahead - held, 0) if held <= ahead // 4 else 0

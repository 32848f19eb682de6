"""How much work a pool's worker may take from the broker."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from celery_wheel.base.resources import Resources
from celery_wheel.settings.pools import Pool

# Messages in a worker go back to the broker when no quick task has ended for this long.
HOLD_S = 0.05
QUICK_S = 0.005
# A worker fetches ahead no more than it runs in this time.
_AHEAD_S = 0.025
_MOST_AHEAD = 128
# How long an overloaded worker leaves waiting work to others.
PATIENCE_S = 5.0
_RESUME_AT_SHARE_OF_THRESHOLD = 0.95


@dataclass(frozen=True)
class Load:
    """`reason` says which threshold is passed. `starved` means that no other worker is clearing the queue."""

    reason: str | None = None
    backlog_since_s: float | None = None
    starved: bool = False


class Pace(NamedTuple):
    """The latest unbroken run of quick tasks. A named tuple, since one is made for each task."""

    streak: int = 0
    mean_s: float = 0.0
    ended_s: float = -inf


def next_pace(pace: Pace, runtime_s: float, now_s: float) -> Pace:
    if runtime_s > QUICK_S:
        return Pace(0, 0.0, pace.ended_s)
    streak = pace.streak + 1 if now_s - pace.ended_s <= HOLD_S else 1
    return Pace(streak, pace.mean_s + (runtime_s - pace.mean_s) / min(streak, 8), now_s)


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


def lookahead(pool: Pool, slots: int, load: Load, pace: Pace, now_s: float) -> int:
    """How many messages to fetch beyond the free slots.

    A message in a worker is out of reach of priorities and of idle workers. It is worth fetching only where
    tasks are so short that the trip to the broker would dominate, and then it is soon started.
    """
    if load.reason is not None:
        return 0
    if pool.prefetch is not None:
        return pool.prefetch * slots
    if pace.streak <= slots or now_s - pace.ended_s > HOLD_S:
        return 0
    return min(pace.streak, _MOST_AHEAD, int(slots * _AHEAD_S / max(pace.mean_s, 1e-6)))


def must_give_back(pool: Pool, load: Load, pace: Pace, held_since_s: float, now_s: float) -> bool:
    if load.reason is not None:
        return True
    return pool.prefetch is None and now_s - max(held_since_s, pace.ended_s) > HOLD_S


def wanted(free: int, ahead: int, held: int) -> int:
    """How many messages to ask for. The store of held ones is refilled in batches, which cost less."""
    return max(free + ahead - held, 0) if held <= ahead // 4 else 0

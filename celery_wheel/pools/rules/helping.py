"""The order in which a pool's worker serves its own queue and those of the pools that it helps.

Pools of a higher priority come first, then the worker's own, then the rest. One slot is never lost to help: a
higher pool goes first only while a task of the worker's own is running, and a lower one never gets the last free
slot.
"""

from collections.abc import Mapping
from typing import NamedTuple

from celery_wheel.base.priority import Priority, rank_of
from celery_wheel.compat.intake.gate import Ask
from celery_wheel.settings.pools import Pool


class Order(NamedTuple):
    """The helped queues by how their pools' priority compares with the helper's, each the most urgent first."""

    higher: tuple[str, ...]
    equal: tuple[str, ...]
    lower: tuple[str, ...]


class TimeLimits(NamedTuple):
    """A task's limits in seconds, in the order of Celery's `Request.time_limits`."""

    hard: float | None
    soft: float | None


def order_of_help(pool: Pool, helped: Mapping[str, Pool], low_numbers_first: bool) -> Order:
    """Rank the helped pools, which are given by their queues. Numbers have the meaning that the broker gives them."""

    def rank(priority: Priority | None) -> int:
        if isinstance(priority, int):
            return priority if low_numbers_first else -priority
        return rank_of(priority)

    ranks = {queue: rank(other.priority) - rank(pool.priority) for queue, other in helped.items()}
    queues = sorted(ranks, key=ranks.__getitem__)
    return Order(
        higher=tuple(queue for queue in queues if ranks[queue] < 0),
        equal=tuple(queue for queue in queues if ranks[queue] == 0),
        lower=tuple(queue for queue in queues if ranks[queue] > 0),
    )


def asks(order: Order, count: int, free: int, latest: str | None, has_own_task: bool) -> list[Ask]:
    """Share out a fetch of `count` messages, of which `free` have a slot waiting.

    Only the queue that gave the `latest` task is fetched ahead, since the pace says nothing of the others' tasks.
    A queue before it still gets a message into each batch, and so takes its place.
    """
    ranked: list[str | None] = [*order.higher, None, *order.equal]
    before = ranked[: ranked.index(latest)] if latest in ranked else []
    free = min(max(free, 0), count)
    plan = [] if has_own_task or not order.higher else [Ask(None, 1)]
    for queue in ranked:
        plan.append(Ask(queue, count if queue == latest else max(free, 1) if queue in before else free))
    plan += [Ask(queue, free - 1) for queue in order.lower]
    return [ask for ask in plan if ask.up_to > 0]


def time_limits(own: TimeLimits, task: TimeLimits, pool: TimeLimits) -> TimeLimits:
    """The limits that a task would have in its pool: those of the message, else the task's, else the pool's."""
    return TimeLimits(own.hard or task.hard or pool.hard, own.soft or task.soft or pool.soft)

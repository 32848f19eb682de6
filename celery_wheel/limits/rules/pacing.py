"""Spaces starts evenly, by the generic cell rate algorithm. All that it remembers is when the next start is due."""

from functools import cache

from celery_wheel.base.instants import SECOND_US
from celery_wheel.settings.limits import Rate

# A start may come this much before it is due, so that a message's way through the broker costs none of the rate.
TOLERANCE_US = 40_000


@cache
def interval_us(rate: Rate) -> int:
    """Return the time between starts, which is long enough that early ones never overfill a period.

    In a period of one second that would cost 4% of the rate. So there, whole starts up to 4% over are allowed in
    any one second, and the average stays within the rate.
    """
    is_short = rate.period_us == SECOND_US
    most = rate.starts * (SECOND_US + TOLERANCE_US) // SECOND_US if is_short else rate.starts
    return max(-(-rate.period_us // rate.starts), -(-(rate.period_us + TOLERANCE_US) // most))


def starts_allowed(rate: Rate, due_us: int, now_us: int) -> int:
    """Return how many tasks may start at this instant. Time in which none started is not saved up."""
    return max((now_us + TOLERANCE_US - max(due_us, now_us)) // interval_us(rate) + 1, 0)


def due_after_start(rate: Rate, due_us: int, now_us: int) -> int:
    """Return when the next start is due, once a task has started now."""
    return max(due_us, now_us) + interval_us(rate)


def allowed_from_us(rate: Rate, due_us: int, starts: int) -> int | None:
    """Return from when this many tasks may start together, or None if they never may."""
    ahead_us = (starts - 1) * interval_us(rate)
    return due_us + ahead_us - TOLERANCE_US if ahead_us <= TOLERANCE_US else None

"""Named priorities, which mean the same on every broker."""

from typing import Literal, get_args

PriorityName = Literal["critical", "high", "normal", "low"]
Priority = PriorityName | int

PRIORITY_NAMES: tuple[PriorityName, ...] = get_args(PriorityName)
RANKS = range(len(PRIORITY_NAMES))


def rank_of(priority: object) -> int:
    """Rank a priority, with 0 the most urgent. A number counts as "normal", since only its broker can order it."""
    return PRIORITY_NAMES.index(priority if priority in PRIORITY_NAMES else "normal")

"""What a list of runs or of workflow runs is asked for, and the checks of it."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple, TypeVar

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import to_us

S = TypeVar("S", bound=str)


class Position(NamedTuple):
    """A row's place in the order of all rows."""

    at_us: int
    id: str

    @staticmethod
    def text_of(at: datetime, id: str) -> str:
        """Write a position as the `next` of a page."""
        return f"{to_us(at)}_{id}"


class Search(NamedTuple):
    """The filters of a list, and where its page begins."""

    states: Sequence[str]
    # Values by column. Each has an index of its name, and the first is the narrowest.
    equal: Mapping[str, str]
    since_us: int | None = None
    until_us: int | None = None
    after: Position | None = None
    oldest_first: bool = False
    # Whether `states` are all that there are.
    is_of_any_state: bool = False


def states_of(given: S | Sequence[S] | None, every: Sequence[S]) -> list[S]:
    """Check the states that a user asked for. None stands for all."""
    states: Sequence[str] = [given] if isinstance(given, str) else given or every
    for state in states:
        if state not in every:
            known = ", ".join(every)
            raise InvalidError(
                f"state is {state!r}, but must be one of {known}.{suggest(str(state), every)}", "state"
            )
    return [state for state in every if state in states]


def position_of(after: str | None) -> Position | None:
    """Read the `next` of an earlier page."""
    if after is None:
        return None
    if not (found := re.fullmatch(r"(-?\d{1,18})_([0-9a-f-]{36})", str(after))):
        raise InvalidError(f"after is {after!r}, but must be the `next` of an earlier page.", "after")
    return Position(int(found[1]), found[2])

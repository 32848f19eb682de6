"""What a list of runs or of workflow runs is asked for, and the checks of it."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.instants import optional_us, to_us
from celery_wheel.base.page import bad_cursor
from celery_wheel.base.text import check_name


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


def search_of(
    state: str | Sequence[str] | None,
    every: Sequence[str],
    since: datetime | None,
    until: datetime | None,
    **equal: str | None,
) -> Search:
    """Check the filters of a list. No `state` stands for `every` one. Name the columns from the narrowest on."""
    states = [state] if isinstance(state, str) else state or every
    for one in states:
        if one not in every:
            known = ", ".join(every)
            raise InvalidError(
                f"state is {one!r}, but must be one of {known}.{suggest(str(one), every)}", "state"
            )
    named = {name: check_name(value, name) for name, value in equal.items() if value is not None}
    span = optional_us(since, "since"), optional_us(until, "until")
    return Search([one for one in every if one in states], named, *span, is_of_any_state=not state)


def position_of(after: str | None) -> Position | None:
    """Read the `next` of an earlier page."""
    if after is None:
        return None
    if not (found := re.fullmatch(r"(-?\d{1,18})_([0-9a-f-]{36})", str(after))):
        raise bad_cursor(after)
    return Position(int(found[1]), found[2])

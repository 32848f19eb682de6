"""When a pattern fires in a zone whose clocks skip and repeat."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Generic, Protocol, TypeVar

from celery_wheel.base.instants import SECOND_US
from celery_wheel.calendars.pattern import CACHED_LINES
from celery_wheel.calendars.zones import Span, span_at

# What a pattern that has no match left answers. It is later than any instant.
NEVER_S = 2**62


class Readings(Protocol):
    """The readings of a wall clock that match a cron line or a recurrence rule."""

    def first_from(self, wall_s: int) -> int: ...

    def last_between(self, start_s: int, end_s: int) -> tuple[int, int]: ...


P_co = TypeVar("P_co", bound=Readings, covariant=True)


class Skipped(Enum):
    """What becomes of the matches that clocks jump over. At most one firing stands for them all."""

    DROPPED = auto()
    AT_THE_JUMP = auto()
    MOVED_BY_THE_JUMP = auto()


# Hashed by identity, which is quick: there is one for each cached line.
@dataclass(frozen=True, eq=False)
class Rule(Generic[P_co]):
    """A pattern, and what becomes of its matches when the clocks change."""

    pattern: P_co
    skipped: Skipped
    fires_when_repeated: bool


@lru_cache(maxsize=CACHED_LINES)
def first_from(rule: Rule[Readings], zone: str, start_s: int) -> int:
    """Find the first firing at or after an instant, or `NEVER_S`."""
    match_s, searched_s = 0, None
    while True:
        span = span_at(zone, start_s)
        stand_in_s, regular_s = _opening(rule, span, start_s)
        if stand_in_s is not None and stand_in_s < span.end_s:
            return stand_in_s
        wall_s = regular_s + span.offset_s
        # A distant match stays the first while the search crosses the spans before it.
        if searched_s is None or not searched_s <= wall_s <= match_s:
            match_s, searched_s = rule.pattern.first_from(wall_s), wall_s
        if match_s == NEVER_S:
            return NEVER_S
        if match_s - span.offset_s < span.end_s:
            return match_s - span.offset_s
        start_s = span.end_s


def last_until(rule: Rule[Readings], zone: str, first_us: int, until_us: int) -> tuple[int, int]:
    """Answer `Calendar.last_until` for a calendar that fires by this rule."""
    last_s, count = _last_between(rule, zone, first_us // SECOND_US + 1, until_us // SECOND_US + 1)
    return first_us if last_s is None else last_s * SECOND_US, count + 1


@lru_cache(maxsize=4096)
def _last_between(rule: Rule[Readings], zone: str, start_s: int, end_s: int) -> tuple[int | None, int]:
    """Find the last firing from `start_s` up to but without `end_s`, and the number of firings."""
    last_s, total = None, 0
    while start_s < end_s:
        span = span_at(zone, start_s)
        stop_s = min(span.end_s, end_s)
        stand_in_s, regular_s = _opening(rule, span, start_s)
        if stand_in_s is not None and stand_in_s < stop_s:
            last_s, total = stand_in_s, total + 1
        wall_s, count = rule.pattern.last_between(regular_s + span.offset_s, stop_s + span.offset_s)
        if count:
            last_s, total = wall_s - span.offset_s, total + count
        start_s = stop_s
    return last_s, total


def _opening(rule: Rule[Readings], span: Span, start_s: int) -> tuple[int | None, int]:
    """Find the firing from `start_s` on that stands in for skipped matches, and when matching resumes."""
    settled_s = span.start_s + abs(span.jump_s)
    if start_s >= settled_s:
        return None, start_s
    if span.jump_s < 0:
        return None, start_s if rule.fires_when_repeated else settled_s
    old_offset_s = span.offset_s - span.jump_s
    moved_s = rule.pattern.first_from(span.start_s + old_offset_s) - old_offset_s
    stand_in_s = moved_s if rule.skipped is Skipped.MOVED_BY_THE_JUMP else span.start_s
    if rule.skipped is Skipped.DROPPED or moved_s >= settled_s or stand_in_s < start_s:
        return None, start_s
    return stand_in_s, stand_in_s + 1

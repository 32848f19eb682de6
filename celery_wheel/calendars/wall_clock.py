"""When a pattern fires in a zone whose clocks skip and repeat."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from celery_wheel.calendars.pattern import CACHED_LINES, Pattern
from celery_wheel.calendars.zones import Span, span_at


class Skipped(Enum):
    """What becomes of the matches that clocks jump over. At most one firing stands for them all."""

    DROPPED = auto()
    AT_THE_JUMP = auto()
    MOVED_BY_THE_JUMP = auto()


# Hashed by identity, which is quick: there is one for each cached line.
@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    pattern: Pattern
    skipped: Skipped
    fires_when_repeated: bool


@lru_cache(maxsize=CACHED_LINES)
def first_from(rule: Rule, zone: str, start_s: int) -> int:
    """The first firing at or after an instant."""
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
        if match_s - span.offset_s < span.end_s:
            return match_s - span.offset_s
        start_s = span.end_s


@lru_cache(maxsize=4096)
def last_between(rule: Rule, zone: str, start_s: int, end_s: int) -> tuple[int | None, int]:
    """The last firing from `start_s` up to but without `end_s`, and the number of firings."""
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


def _opening(rule: Rule, span: Span, start_s: int) -> tuple[int | None, int]:
    """From `start_s` on: the firing that stands in for skipped matches, and when plain matching resumes."""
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

"""`celery wheel import --compare`: where the coming firings by Celery's own rules would differ from ours."""

from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import islice, takewhile, zip_longest
from typing import Any, NamedTuple

from celery_wheel.base.instants import DAY_US, SECOND_US, optional_datetime, to_datetime, to_us
from celery_wheel.calendars import Calendar, Crontab, Every, Solar
from celery_wheel.calendars.base import occurrences_after
from celery_wheel.calendars.zones import Span, load_zone, span_at
from celery_wheel.schedules.rules.stored import StoredSchedule

# The rules can part only at the beginning and where the clocks change, so this many firings are compared at each.
_COMPARED = 400
_BEFORE_A_CHANGE_US = 2 * 3600 * SECOND_US


class Difference(NamedTuple):
    """The first firing at which the two schedulers part, as each would make it, and why."""

    name: str
    theirs: datetime | None
    ours: datetime | None
    why: str


def compare(
    app: Any, schedules: Iterable[StoredSchedule], now_us: int, until_us: int, *, starts_at_once: bool = False
) -> Iterator[Difference]:
    """Find the schedules that Celery's rules would fire differently up to a time.

    With `starts_at_once` the other scheduler sends an entry that has never run as soon as its start has come.
    """
    of_calendar = lru_cache(maxsize=None)(
        lambda calendar, until_us: _first_difference(app, calendar, now_us, until_us)
    )
    for stored in schedules:
        timetable, name, due_us = stored.timetable, stored.name, stored.progress.due_us
        if stored.is_paused or due_us is None:
            continue
        calendar, start_us = timetable.calendar, timetable.start_us
        if starts_at_once and start_us and now_us < start_us < min(due_us, until_us):
            why = "The old scheduler sends it at its start time. Here it waits for its first occurrence after that."
            yield Difference(name, to_datetime(start_us), to_datetime(due_us), why)
            continue
        is_celerys = isinstance(calendar, Crontab | Solar) or (
            isinstance(calendar, Every) and calendar.relative
        )
        if is_celerys and (found := of_calendar(calendar, min(until_us, timetable.end_us or until_us))):
            yield found._replace(name=name)


def _first_difference(app: Any, calendar: Calendar, now_us: int, until_us: int) -> Difference | None:
    changes = list(_clock_changes(calendar.zone or "UTC", now_us, until_us))
    for from_us in (
        now_us,
        *(max(now_us, span.start_s * SECOND_US - _BEFORE_A_CHANGE_US) for span in changes),
    ):
        both = (_by_celery(app, calendar, from_us), occurrences_after(calendar, from_us, from_us))
        theirs, ours = (islice(takewhile(lambda at_us: at_us <= until_us, one), _COMPARED) for one in both)
        for their_us, our_us in zip_longest(theirs, ours):
            # Celery's solar events are not rounded to the second.
            if their_us is None or our_us is None or abs(their_us - our_us) >= SECOND_US:
                at_us = min(one for one in (their_us, our_us) if one is not None)
                their_at, our_at = map(optional_datetime, (their_us, our_us))
                return Difference("", their_at, our_at, _why(changes, at_us))
    return None


def _by_celery(app: Any, calendar: Calendar, last_us: int) -> Iterator[int]:
    """Yield the firings of Celery's own schedule, if it ran at this time and beat is never late."""
    schedule, zone = calendar.to_celery(app), load_zone(calendar.zone or "UTC")
    schedule.nowfun = lambda: to_datetime(last_us).astimezone(zone)
    while (wait := schedule.remaining_estimate(schedule.nowfun())) > timedelta(0):
        last_us = to_us(to_datetime(last_us) + wait)
        yield last_us


def _clock_changes(zone: str, from_us: int, until_us: int) -> Iterator[Span]:
    at_s = from_us // SECOND_US
    while (at_s := span_at(zone, at_s).end_s) * SECOND_US <= until_us:
        if (span := span_at(zone, at_s)).start_s == at_s and span.jump_s:
            yield span


def _why(changes: list[Span], at_us: int) -> str:
    for span in changes:
        if abs(span.start_s * SECOND_US - at_us) <= DAY_US:
            if span.jump_s < 0:
                return "The clocks go back. Celery sends nothing in the repeated hour, and here it goes on firing."
            return "The clocks go forward. Here a time that they skip always fires, moved on by the jump."
    return "Celery's rule gives another time."

"""The calendar of a recurrence rule, which follows the wall clock of its zone."""

from dataclasses import dataclass, replace
from datetime import datetime, timezone, tzinfo
from functools import cached_property
from typing import Any

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import SECOND_US, to_us
from celery_wheel.calendars import wall_clock
from celery_wheel.calendars.base import Calendar
from celery_wheel.calendars.rrules.parts import read_parts, tidy
from celery_wheel.calendars.rrules.pattern import LAST_YEAR, RrulePattern
from celery_wheel.calendars.rrules.words import explain
from celery_wheel.calendars.wall_clock import NEVER_S, Rule, Skipped
from celery_wheel.calendars.zones import checked_zone, instant_of_wall_us, load_zone, wall_of_instant_us

_FIRST_YEAR = 1900
_END_S = int(datetime(LAST_YEAR + 1, 1, 1, tzinfo=timezone.utc).timestamp())


@dataclass(frozen=True)
class Rrule(Calendar):
    """An RFC 5545 rule. Without a zone it counts in UTC, until `to_calendar` gives it the app's."""

    text: str
    start_s: int
    zone: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", tidy(self.text))
        if self.zone is not None:
            object.__setattr__(self, "zone", checked_zone(self.zone))
        self._until_s()

    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        from_s = max(after_us // SECOND_US + 1, self.start_s)
        if from_s > self._last_s:
            return None
        found_s = wall_clock.first_from(self._rule, self.zone or "UTC", from_s)
        return found_s * SECOND_US if found_s <= self._last_s else None

    def last_until(self, first_us: int, until_us: int) -> tuple[int, int]:
        return wall_clock.last_until(
            self._rule, self.zone or "UTC", first_us, min(until_us, self._last_s * SECOND_US)
        )

    def check(self, now_us: int) -> None:
        if self.next_after(self.start_s * SECOND_US - 1, 0) is None:
            raise InvalidError(
                f"rrule is {self.text!r}, but no time matches it from its start on, {self._start.isoformat()}.",
                "rrule",
            )

    def describe(self) -> str:
        return explain(read_parts(self.text), self._start)

    def to_spec(self) -> dict[str, Any]:
        spec = {"rrule": self.text, "start": self._start.isoformat()}
        return spec | {"tz": self.zone} if self.zone else spec

    def with_default_zone(self, zone: str) -> Calendar:
        return self if self.zone else replace(self, zone=zone)

    @property
    def _start(self) -> datetime:
        return datetime.fromtimestamp(self.start_s, load_zone(self.zone or "UTC"))

    @cached_property
    def _wall_start_s(self) -> int:
        return wall_of_instant_us(self.zone or "UTC", self.start_s * SECOND_US) // SECOND_US

    @cached_property
    def _pattern(self) -> RrulePattern:
        return RrulePattern(read_parts(self.text), self._wall_start_s)

    @cached_property
    def _rule(self) -> Rule[RrulePattern]:
        # As in cron, a rule that runs through the day keeps its pace when the clocks change.
        if self._pattern.is_shorter_than_daily:
            return Rule(self._pattern, Skipped.DROPPED, fires_when_repeated=True)
        return Rule(self._pattern, Skipped.MOVED_BY_THE_JUMP, fires_when_repeated=False)

    @cached_property
    def _last_s(self) -> int:
        """The last instant at which it may fire, by UNTIL and COUNT."""
        count = read_parts(self.text).count
        wall_s = self._pattern.nth_from(self._wall_start_s, count) if count else NEVER_S
        if wall_s == NEVER_S:
            return self._until_s()
        counted_s = instant_of_wall_us(self.zone or "UTC", wall_s * SECOND_US) // SECOND_US
        return min(self._until_s(), max(counted_s, self.start_s))

    def _until_s(self) -> int:
        if (until := read_parts(self.text).until) is None:
            return _END_S
        zone = timezone.utc if until.endswith("Z") else load_zone(self.zone or "UTC")
        try:
            # A date alone stands for the whole of that day.
            last = datetime.strptime(f"{until}T235959"[:15], "%Y%m%dT%H%M%S").replace(tzinfo=zone)
            return min(int(last.timestamp()), _END_S)
        except (ValueError, OverflowError):
            raise InvalidError(f"UNTIL in the rrule is {until!r}, which is not a date.", "rrule") from None


def rrule(rule: str, start: datetime, tz: str | tzinfo | None = None) -> Rrule:
    """Make a calendar of an RFC 5545 rule, such as "FREQ=WEEKLY;INTERVAL=2;BYDAY=TU".

    `start` is an aware datetime. The rule counts from it, and takes from it the time of day and whatever else the
    rule does not name. The zone is `tz`, or else the one that `start` is in, if that has a name, or else the app's.
    """
    start_us = to_us(start, "start")
    if not _FIRST_YEAR <= start.year <= LAST_YEAR:
        raise InvalidError(f"start must lie between the years {_FIRST_YEAR} and {LAST_YEAR}.", "start")
    if tz is None and not isinstance(start.tzinfo, timezone):
        tz = start.tzinfo
    return Rrule(rule, start_us // SECOND_US, None if tz is None else checked_zone(tz))

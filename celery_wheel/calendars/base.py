"""What every calendar can do."""

from abc import ABC, abstractmethod
from datetime import datetime, timezone
from typing import Any

from celery_wheel.base.instants import to_us

# Recurring calendars end here, so that looking ahead never overflows `datetime`.
END_US = to_us(datetime(9890, 1, 1, tzinfo=timezone.utc))


class Calendar(ABC):
    """A set of instants, its occurrences. Calendars are immutable, hashable and equal by value."""

    zone: str | None = None

    @abstractmethod
    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        """The first occurrence strictly later, if any. The anchor is an interval's first occurrence."""

    def last_until(self, first_us: int, until_us: int) -> tuple[int, int]:
        """The latest occurrence up to `until_us`, and the count from the occurrence `first_us` to it."""
        last_us, count = first_us, 1
        while (next_us := self.next_after(last_us, first_us)) is not None and next_us <= until_us:
            last_us, count = next_us, count + 1
        return last_us, count

    @abstractmethod
    def describe(self) -> str:
        """The rule in plain words, without its zone."""

    @abstractmethod
    def to_spec(self) -> dict[str, Any]:
        """Plain JSON that `to_calendar` reads back. Equal calendars give equal specs."""

    def with_default_zone(self, zone: str) -> "Calendar":
        """This calendar in `zone`, if it needs a zone and has none."""
        return self

    def to_celery(self, app: Any) -> Any:
        """A schedule object for Celery's `ScheduleEntry`: a built-in one where there is an equivalent."""
        from celery_wheel.calendars.adapter import CalendarSchedule

        return CalendarSchedule(self, app)


def upcoming(calendar: Calendar, after_us: int, count: int, anchor_us: int | None = None) -> list[int]:
    """Up to `count` occurrences, strictly later. An interval with no anchor starts one period on."""
    anchor_us = after_us if anchor_us is None else anchor_us
    found: list[int] = []
    while len(found) < count and (next_us := calendar.next_after(after_us, anchor_us)) is not None:
        found.append(next_us)
        after_us = anchor_us = next_us
    return found

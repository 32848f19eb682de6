"""What every calendar can do."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime, timezone
from itertools import islice
from typing import Any

from celery_wheel.base.instants import to_us

# Recurring calendars end here, so that looking ahead never overflows `datetime`.
END_US = to_us(datetime(9890, 1, 1, tzinfo=timezone.utc))
MOST_COUNTED = 5000


class Calendar(ABC):
    """A set of instants, its occurrences. Calendars are immutable, hashable and equal by value."""

    zone: str | None = None

    @abstractmethod
    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        """Return the first occurrence strictly later, if any. The anchor is an interval's first occurrence."""

    def last_until(self, first_us: int, until_us: int) -> tuple[int, int]:
        """Find the latest occurrence up to `until_us`, and the count from the occurrence `first_us` to it.

        A calendar that has no quicker way counts `MOST_COUNTED` one by one, and estimates the rest from their pace.
        """

        def is_last(at_us: int) -> bool:
            next_us = self.next_after(at_us, first_us)
            return next_us is None or next_us > until_us

        last_us = first_us
        for count in range(1, MOST_COUNTED + 1):
            if (next_us := self.next_after(last_us, first_us)) is None or next_us > until_us:
                return last_us, count
            last_us = next_us
        latest_us = last_us + bisect_left(range(last_us, until_us + 1), True, key=is_last)
        return latest_us, 1 + MOST_COUNTED * (latest_us - first_us) // (last_us - first_us)

    @property
    def base(self) -> "Calendar":
        """This calendar without its exclusions."""
        return self

    def destination(self, at_us: int) -> int | None:
        """Return when an occurrence of `base` fires, which is never if it is excluded and not moved."""
        return at_us

    def origins(self, at_us: int) -> list[int]:
        """List the occurrences of `base` that fire at this occurrence."""
        return [at_us]

    def check(self, now_us: int) -> None:  # noqa: B027
        """Refuse a calendar that can never fire, where finding that out takes a search. Saving calls this."""

    def describe_with_zone(self) -> str:
        return self.describe() + (f" ({self.zone})" if self.zone else "")

    @abstractmethod
    def describe(self) -> str:
        """Put the rule in plain words, without its zone."""

    @abstractmethod
    def to_spec(self) -> dict[str, Any]:
        """Return plain JSON that `to_calendar` reads back. Equal calendars give equal specs."""

    def with_default_zone(self, zone: str) -> "Calendar":
        """Return this calendar in `zone`, if it needs a zone and has none."""
        return self

    def to_celery(self, app: Any) -> Any:
        """Make a schedule for Celery's `ScheduleEntry`, which is a built-in one if there is an equivalent."""
        from celery_wheel.calendars.adapter import CalendarSchedule

        return CalendarSchedule(self, app)


def upcoming(calendar: Calendar, after_us: int, count: int, anchor_us: int | None = None) -> list[int]:
    """List up to `count` occurrences, strictly later. An interval with no anchor starts one period on."""
    return list(
        islice(occurrences_after(calendar, after_us, after_us if anchor_us is None else anchor_us), count)
    )


def occurrences_after(calendar: Calendar, after_us: int, anchor_us: int) -> Iterator[int]:
    """Yield each occurrence that is strictly later."""
    while (next_us := calendar.next_after(after_us, anchor_us)) is not None:
        yield next_us
        after_us = anchor_us = next_us

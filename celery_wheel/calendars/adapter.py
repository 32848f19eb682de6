"""Wraps a calendar as a Celery schedule, for code that expects one."""

from datetime import datetime, timedelta
from typing import Any

from celery.schedules import BaseSchedule, schedstate

from celery_wheel.base.instants import to_us
from celery_wheel.calendars.base import Calendar

_NEVER = timedelta(days=36_500)


class CalendarSchedule(BaseSchedule):  # type: ignore[misc]
    """A Celery schedule that is due when its calendar is."""

    def __init__(self, calendar: Calendar, app: Any = None) -> None:
        super().__init__(app=app)
        self.calendar = calendar

    def remaining_estimate(self, last_run_at: datetime) -> timedelta:
        last_us = to_us(self.maybe_make_aware(last_run_at))
        next_us = self.calendar.next_after(last_us, last_us)
        if next_us is None:
            return _NEVER
        return timedelta(microseconds=next_us - to_us(self.maybe_make_aware(self.now())))

    def is_due(self, last_run_at: datetime) -> Any:
        remaining = self.remaining_estimate(last_run_at)
        due = remaining <= timedelta(0)
        if due:
            remaining = self.remaining_estimate(self.now())
        return schedstate(due, max(remaining.total_seconds(), 0))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CalendarSchedule) and other.calendar == self.calendar

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.calendar,)

    def __repr__(self) -> str:
        return f"<{self.calendar.describe()}>"

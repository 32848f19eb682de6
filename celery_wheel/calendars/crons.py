"""Calendars that match the wall clock of a zone: Unix's `cron` and Celery's `crontab`."""

from abc import abstractmethod
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, ClassVar

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.calendars import celery_lines, unix_lines, wall_clock
from celery_wheel.calendars.base import END_US, Calendar
from celery_wheel.calendars.pattern import Pattern
from celery_wheel.calendars.wall_clock import Rule
from celery_wheel.calendars.zones import checked_zone, load_zone, zone_name

LONGEST_LINE = 1000


@dataclass(frozen=True)
class LineCalendar(Calendar):
    """A calendar given by a line. Without a zone it counts in UTC, until `to_calendar` gives it the app's."""

    kind: ClassVar[str]

    line: str
    zone: str | None = None

    def __post_init__(self) -> None:
        kind, line = self.kind, self.line
        if not isinstance(line, str):
            raise InvalidError(f"{kind} is {line!r}, but must be text such as '0 9 * * mon-fri'.", kind)
        if len(line) > LONGEST_LINE:
            raise InvalidError(f"{kind} has {len(line)} characters. Shorten it to {LONGEST_LINE}.", kind)
        object.__setattr__(self, "line", self._tidy(line))
        if self.zone is not None:
            object.__setattr__(self, "zone", checked_zone(self.zone))
        if not self.rule().pattern.is_possible():
            raise InvalidError(
                f"{kind} is {self.line!r}, but no date matches it. Name a day that the month has.", kind
            )

    @abstractmethod
    def rule(self) -> Rule[Pattern]:
        """The compiled line. A bad line is refused here."""

    @abstractmethod
    def _tidy(self, line: str) -> str: ...

    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        if after_us >= END_US:
            return None
        return wall_clock.first_from(self.rule(), self.zone or "UTC", after_us // SECOND_US + 1) * SECOND_US

    def last_until(self, first_us: int, until_us: int) -> tuple[int, int]:
        return wall_clock.last_until(self.rule(), self.zone or "UTC", first_us, min(until_us, END_US))

    def to_spec(self) -> dict[str, Any]:
        return {self.kind: self.line, "tz": self.zone} if self.zone else {self.kind: self.line}

    def with_default_zone(self, zone: str) -> Calendar:
        return self if self.zone else type(self)(self.line, zone)


@dataclass(frozen=True)
class Crontab(LineCalendar):
    """Celery's `crontab`, as a line in Unix order. Day of month and day of week must both match."""

    kind = "crontab"

    def rule(self) -> Rule[Pattern]:
        return celery_lines.rule(self.line)

    def _tidy(self, line: str) -> str:
        return celery_lines.tidy(line)

    def describe(self) -> str:
        minute, hour, of_month, month, of_week = self.line.split()
        if "*" in (of_month, of_week):
            return unix_lines.explain(self.line)
        # cronsim would read two day fields as either one, so each is put in words alone.
        dates = unix_lines.explain(f"{minute} {hour} {of_month} {month} *")
        weekdays = unix_lines.explain(f"* * * * {of_week}").removeprefix("Every minute ")
        return f"{dates}, but only {weekdays}"

    def to_celery(self, app: Any) -> Any:
        from celery.schedules import crontab

        minute, hour, of_month, month, of_week = self.line.split()
        schedule = crontab(minute, hour, of_week, of_month, month, app=app)
        if self.zone:
            schedule.tz = load_zone(self.zone)
        return schedule


@dataclass(frozen=True)
class Cron(LineCalendar):
    """Unix cron as cronsim reads it. Where both day fields are set, either may match."""

    kind = "cron"

    def rule(self) -> Rule[Pattern]:
        return unix_lines.rule(self.line)

    def _tidy(self, line: str) -> str:
        return unix_lines.tidy(line)

    def describe(self) -> str:
        return unix_lines.explain(self.line)

    def to_celery(self, app: Any) -> Any:
        pattern = self.rule().pattern
        days = pattern.days
        weekdays = [day for day in days.of_week if isinstance(day, int)]
        has_last_or_nth = min(days.of_month) < 0 or len(weekdays) < len(days.of_week)
        if has_last_or_nth or not days.need_both or list(pattern.seconds) != [0]:
            return Calendar.to_celery(self.with_default_zone(zone_name(app.timezone)), app)
        line = celery_lines.line_of(pattern.minutes, pattern.hours, days.of_month, pattern.months, weekdays)
        return Crontab(line, self.zone).to_celery(app)


def cron(line: str, tz: str | tzinfo | None = None) -> Cron:
    """Make a calendar of a Unix cron line, such as "0 9 * * mon-fri" or "@daily", in `tz` or the app's zone."""
    return Cron(line, None if tz is None else checked_zone(tz))

"""A schedule's definition in the form that is stored: plain text, which compares and copies cheaply."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from celery_wheel.base.errors import InvalidError
from celery_wheel.calendars import Calendar, Excluding, to_calendar
from celery_wheel.calendars.exclusions.periods import Period, read_periods
from celery_wheel.runs.rules.record import workflow_of

# The group of the entries that are defined in code. Nothing else may use it.
CODE_GROUP = "beat_schedule"
# The group of the schedules that `wheel_follow` keeps, and the note of one whose row is disabled.
FOLLOWED_GROUP = "django-celery-beat"
DISABLED_NOTE = "It is disabled in django-celery-beat."
# What MySQL's TEXT holds.
LONGEST_CALENDAR = 65_535


class Definition(NamedTuple):
    """What a schedule sends, and when."""

    name: str
    task: str
    calendar: str
    policy: str
    call: str
    rank: int
    # The stored calendar or call is only a description: the owner takes the real one from its own app.
    needs_code: bool = False

    @property
    def blackout_names(self) -> tuple[str, ...]:
        """The blackouts that its calendar excludes. A corrupt calendar has none."""
        # Few calendars exclude anything, and a batch may hold a million.
        if '"exclude"' in self.calendar:
            with suppress(ValueError, TypeError):
                if isinstance(calendar := read_calendar(self.calendar), Excluding):
                    return calendar.blackout_names
        return ()

    def with_blackouts(self, periods: Mapping[str, tuple[Period, ...]]) -> "Definition":
        """Return this definition with these periods for its blackouts. Others keep theirs."""
        if not self.blackout_names or not isinstance(calendar := read_calendar(self.calendar), Excluding):
            return self
        return self._replace(
            calendar=calendar_text(calendar.with_blackouts({**dict(calendar.blackouts), **periods}))
        )

    @property
    def workflow(self) -> str | None:
        """The workflow that each occurrence starts, in place of sending a task."""
        return workflow_of(self.task)


@lru_cache(maxsize=16_384)
def calendar_text(calendar: Calendar) -> str:
    """Write a calendar as it is stored: its spec, and the periods of its blackouts."""
    spec = calendar.to_spec()
    if isinstance(calendar, Excluding) and calendar.blackouts:
        spec["blackouts"] = {name: [one.to_json() for one in periods] for name, periods in calendar.blackouts}
    if len(text := json.dumps(spec, separators=(",", ":"))) > LONGEST_CALENDAR:
        raise InvalidError(
            f"the calendar and its blackouts take {len(text):,} characters, and the limit is {LONGEST_CALENDAR:,}.",
            "exclude",
        )
    return text


@lru_cache(maxsize=16_384)
def read_calendar(text: str) -> Calendar:
    spec = json.loads(text)
    blackouts = spec.pop("blackouts", {}) if isinstance(spec, dict) else {}
    calendar = to_calendar(spec, "UTC")
    if not isinstance(calendar, Excluding):
        return calendar
    return calendar.with_blackouts(
        {name: _read_periods(json.dumps(some)) for name, some in blackouts.items()}
    )


@lru_cache(maxsize=256)
def _read_periods(text: str) -> tuple[Period, ...]:
    """Read a blackout's periods, of which many schedules hold the same copy."""
    return read_periods(json.loads(text))

"""A calendar with a single occurrence."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_datetime, to_us
from celery_wheel.calendars.base import END_US, Calendar


@dataclass(frozen=True)
class Once(Calendar):
    """A calendar that is due at one instant."""

    at_us: int

    def __post_init__(self) -> None:
        if not 0 <= self.at_us < END_US:
            raise InvalidError("once must lie between the years 1970 and 9889.", "once")

    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        return self.at_us if self.at_us > after_us else None

    def describe(self) -> str:
        return f"Once, on {to_datetime(self.at_us):%Y-%m-%d at %H:%M:%S} UTC"

    def to_spec(self) -> dict[str, Any]:
        return {"once": to_datetime(self.at_us).isoformat()}


def once(at: datetime) -> Once:
    """Make a calendar with a single occurrence, at an aware datetime."""
    return Once(to_us(at, "once"))

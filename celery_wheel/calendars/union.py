"""A calendar that joins several others."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from celery_wheel.base.errors import InvalidError
from celery_wheel.calendars.base import Calendar
from celery_wheel.calendars.custom import Custom
from celery_wheel.calendars.intervals import Every

MOST_MEMBERS = 50


@dataclass(frozen=True)
class AnyOf(Calendar):
    """The occurrences of all its members. Two that fall on one instant are one."""

    members: tuple[Calendar, ...]

    def __post_init__(self) -> None:
        members = tuple(
            inner for one in self.members for inner in (one.members if isinstance(one, AnyOf) else [one])
        )
        if not 1 <= len(members) <= MOST_MEMBERS:
            raise InvalidError(
                f"any_of has {len(members)} calendars. Give it from 1 to {MOST_MEMBERS}.", "any_of"
            )
        if any(one.base is not one for one in members):
            raise InvalidError("exclude goes beside any_of, and not on one of its calendars.", "any_of")
        if any(isinstance(one, Every | Custom) for one in members):
            raise InvalidError(
                "any_of cannot hold an interval or a custom schedule, since they have no fixed times. "
                "Use cron or rrule in its place.",
                "any_of",
            )
        object.__setattr__(self, "members", members)

    @cached_property
    def zone(self) -> str | None:  # type: ignore[override]
        """The zone that all its members are in, if they are in one. A one-off or solar event needs none."""
        zones = {one.zone for one in self.members if one.with_default_zone("UTC").zone}
        return zones.pop() if len(zones) == 1 else None

    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        nexts = (one.next_after(after_us, anchor_us) for one in self.members)
        return min((at_us for at_us in nexts if at_us is not None), default=None)

    def check(self, now_us: int) -> None:
        for one in self.members:
            one.check(now_us)

    def describe(self) -> str:
        first, *rest = (one.describe() if self.zone else one.describe_with_zone() for one in self.members)
        return "; and ".join([first, *(text[0].lower() + text[1:] for text in rest)])

    def to_spec(self) -> dict[str, Any]:
        return {"any_of": [one.to_spec() for one in self.members]}

    def with_default_zone(self, zone: str) -> Calendar:
        return AnyOf(tuple(one.with_default_zone(zone) for one in self.members))

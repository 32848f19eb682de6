"""A calendar whose occurrences are skipped, or moved to another day, while they are excluded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_datetime
from celery_wheel.calendars.base import END_US, Calendar
from celery_wheel.calendars.custom import Custom
from celery_wheel.calendars.exclusions.excluded import (
    WHOLE_DAY,
    ExcludedTimes,
    Hours,
    excluded_times,
    free_of,
    shared,
)
from celery_wheel.calendars.exclusions.periods import (
    HOLIDAYS,
    WEEKENDS,
    Period,
    is_blackout,
    knows_holidays,
    read_exclusions,
)
from celery_wheel.calendars.intervals import Every
from celery_wheel.calendars.one_off import Once
from celery_wheel.calendars.rrules.words import listed
from celery_wheel.calendars.zones import (
    DAY_US,
    change_near_us,
    instant_of_wall_us,
    load_zone,
    wall_of_instant_us,
)

IfExcluded = Literal["skip", "next", "previous"]

# An occurrence that has no free day within so many days is skipped.
FURTHEST_MOVE_DAYS = 366
# A calendar that is excluded on so many of its days in a row has ended. This bounds each search.
MOST_EXCLUDED_DAYS = 2000
_LOOK_BACK_US = 4 * 366 * DAY_US
_NEVER = "exclude covers every occurrence, so it would never fire."
_STEPS = {"skip": 0, "next": 1, "previous": -1}


@dataclass(frozen=True)
class Excluding(Calendar):
    """The calendar `inner` without the times that `names` exclude. Days are those of `zone`."""

    inner: Calendar
    names: tuple[str, ...]
    if_excluded: IfExcluded = "skip"
    zone: str | None = None
    # The periods of each blackout that has been looked up. Until all have been, the calendar has no occurrence.
    blackouts: tuple[tuple[str, tuple[Period, ...]], ...] = ()

    @property
    def base(self) -> Calendar:
        return self.inner

    @cached_property
    def blackout_names(self) -> tuple[str, ...]:
        return tuple(filter(is_blackout, self.names))

    @cached_property
    def unknown_blackouts(self) -> list[str]:
        return [name for name in self.blackout_names if name not in dict(self.blackouts)]

    def with_blackouts(self, known: Mapping[str, tuple[Period, ...]]) -> "Excluding":
        """Return this calendar with the periods of those of its blackouts that are known."""
        return replace(
            self, blackouts=tuple((name, known[name]) for name in self.blackout_names if name in known)
        )

    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        if self.unknown_blackouts:
            return None
        return self._first_free_or_moved(after_us) if self._step else self._first_free(after_us, anchor_us)

    def destination(self, at_us: int) -> int | None:
        if self.unknown_blackouts:
            return None
        if self._times.end_of(at_us) is None:
            return at_us
        free = (day_us for day_us in self._same_time(at_us, self._step) if self._times.end_of(day_us) is None)
        return next(free, None)

    def origins(self, at_us: int) -> list[int]:
        found = [at_us] if self.inner.next_after(at_us - 1, at_us) == at_us else []
        for day_us in self._same_time(at_us, -self._step):
            if self._times.end_of(day_us) is None:
                break
            if self.inner.next_after(day_us - 1, day_us) == day_us:
                found.append(day_us)
        return [origin_us for origin_us in found if self.destination(origin_us) == at_us]

    def check(self, now_us: int) -> None:
        self.inner.check(now_us)
        if isinstance(self.inner, Every) or self.inner.next_after(now_us, now_us) is None:
            return
        # The same definition is checked at each deploy, and must still pass when only excluded occurrences are left.
        if not any(self._can_fire_after(at_us, at_us) for at_us in (now_us, now_us - _LOOK_BACK_US)):
            raise InvalidError(f"{_NEVER} Exclude less, or move them with if_excluded.", "exclude")

    def check_interval(self, start_us: int | None) -> None:
        """Refuse an interval that can never fire, which depends on its `start_at`. `check` passes every interval."""
        if not isinstance(self.inner, Every):
            return
        if start_us is not None and not self._can_fire_after(start_us - 1, start_us):
            raise InvalidError(f"{_NEVER} Exclude less, or change start_at.", "exclude")
        if start_us is None and WEEKENDS in self.names and not self.inner.period_us % (7 * DAY_US):
            raise InvalidError(
                "An interval of whole weeks keeps the day on which it is created, so on a weekend it would never "
                "fire. Choose the day with start_at.",
                "exclude",
            )

    def describe(self) -> str:
        moved = "" if self.if_excluded == "skip" else f", when it moves to the {self.if_excluded} free day"
        return f"{self.inner.describe()}, except {listed(map(_in_words, self.names))}{moved}"

    def to_spec(self) -> dict[str, Any]:
        spec = self.inner.to_spec() | ({"tz": self.zone} if self.zone else {}) | {"exclude": list(self.names)}
        if isinstance(self.inner, Once):
            # Beside a zone, a time must have that zone's offset.
            spec["once"] = to_datetime(self.inner.at_us).astimezone(load_zone(self._zone)).isoformat()
        return spec if self.if_excluded == "skip" else spec | {"if_excluded": self.if_excluded}

    def with_default_zone(self, zone: str) -> Calendar:
        inner = self.inner.with_default_zone(zone)
        return replace(self, inner=inner, zone=self.zone or inner.zone or zone)

    @cached_property
    def _times(self) -> ExcludedTimes:
        periods = tuple(period for _, periods in self.blackouts for period in periods)
        return excluded_times(self._zone, self.names, periods)

    @property
    def _zone(self) -> str:
        return self.zone or "UTC"

    @property
    def _step(self) -> int:
        return _STEPS[self.if_excluded]

    def _can_fire_after(self, after_us: int, anchor_us: int) -> bool:
        # A blackout can be edited, so only what cannot change is held against the calendar.
        lasting = self.with_blackouts(dict.fromkeys(self.blackout_names, ()))
        if (free_us := lasting.next_after(after_us, anchor_us)) is None:
            return False
        # Where the list of holidays ends, even Christmas is free. That must not count as its first free day.
        is_first = free_us == self.inner.next_after(after_us, anchor_us)
        return is_first or knows_holidays(self.names, to_datetime(free_us).year)

    def _day_of(self, at_us: int) -> int:
        return wall_of_instant_us(self._zone, at_us) // DAY_US

    def _same_time(self, at_us: int, step: int) -> Iterator[int]:
        """Yield the same local time on each following or preceding day, as far as an occurrence may move."""
        wall_us = wall_of_instant_us(self._zone, at_us)
        for days in range(1, FURTHEST_MOVE_DAYS + 1 if step else 0):
            yield instant_of_wall_us(self._zone, wall_us + days * step * DAY_US)

    def _midnight_us(self, day: int) -> int:
        return instant_of_wall_us(self._zone, day * DAY_US)

    def _first_free(self, after_us: int, anchor_us: int, before_us: int = END_US) -> int | None:
        """Find the first occurrence that is not excluded."""
        for _ in range(MOST_EXCLUDED_DAYS):
            if (at_us := self.inner.next_after(after_us, anchor_us)) is None or at_us >= before_us:
                break
            if (end_us := self._times.end_of(at_us)) is None:
                return at_us
            after_us, anchor_us = end_us - 1, at_us
        return None

    def _first_free_or_moved(self, after_us: int) -> int | None:
        day: int | None = self._day_of(after_us)
        for _ in range(MOST_EXCLUDED_DAYS):
            if day is None:
                break
            found = list(self._arrivals_on(day, after_us))
            from_us = max(after_us, self._midnight_us(day) - 1)
            if (free_us := self._first_free(from_us, from_us, self._midnight_us(day + 1))) is not None:
                found.append(free_us)
            if found:
                return min(found)
            day = self._next_day_to_try(day)
        return None

    def _next_day_to_try(self, day: int) -> int | None:
        """Pass over the days on which nothing can fire."""
        tomorrow_us = self._midnight_us(day + 1)
        if (end_us := self._times.end_of(tomorrow_us)) is not None:
            return self._day_of(end_us)
        if self._step > 0 and self._times.hours_of(day):
            return day + 1
        if (at_us := self.inner.next_after(tomorrow_us - 1, tomorrow_us)) is None:
            return None
        found = self._day_of(at_us)
        while self._step < 0 and found > day + 1 and self._times.hours_of(found):
            found -= 1
        return max(found, day + 1)

    def _arrivals_on(self, day: int, after_us: int) -> Iterator[int]:
        """Yield occurrences after an instant that are moved to a day, the first of them included.

        An occurrence arrives from some days away if its time is free here, and excluded on each day in between.
        """
        if not self._times.hours_of(day - self._step):
            return
        slack_us = change_near_us(self._zone, day)
        later: Hours = ((wall_of_instant_us(self._zone, after_us) - day * DAY_US - slack_us, DAY_US),)
        hours = shared(_widened(free_of(self._times.hours_of(day)), slack_us), later)
        for days in range(1, FURTHEST_MOVE_DAYS + 1):
            origin = day - days * self._step
            origin_slack_us = change_near_us(self._zone, origin)
            if not (hours := shared(hours, _widened(self._times.hours_of(origin), origin_slack_us))):
                return
            for start_us, end_us in hours:
                bounds_us = (
                    origin * DAY_US + start_us - origin_slack_us,
                    origin * DAY_US + end_us + origin_slack_us,
                )
                from_us, until_us = (instant_of_wall_us(self._zone, bound_us) for bound_us in bounds_us)
                at_us = self.inner.next_after(from_us - 1, from_us)
                while at_us is not None and at_us < until_us:
                    arrival_us = self.destination(at_us)
                    if arrival_us is not None and arrival_us > after_us and self._day_of(arrival_us) == day:
                        yield arrival_us
                        # Only a change of the clocks lets a later occurrence arrive before an earlier one.
                        until_us = min(until_us, at_us + 2 * (slack_us + origin_slack_us))
                    at_us = self.inner.next_after(at_us, at_us)


def excluding(
    calendar: Calendar, exclude: object, if_excluded: object = None, zone: str | None = None
) -> Calendar:
    """Check `exclude` and `if_excluded`, and apply them. `zone` serves a calendar that has none of its own."""
    names = () if exclude is None else read_exclusions(exclude)
    if if_excluded not in (None, *get_args(IfExcluded)):
        raise InvalidError(
            f"if_excluded is {if_excluded!r}, but must be skip, next or previous.", "if_excluded"
        )
    rule: Any = if_excluded or "skip"
    if not names:
        if rule != "skip":
            raise InvalidError("if_excluded has no effect without exclude. Remove it.", "if_excluded")
        return calendar
    if calendar.base is not calendar:
        raise InvalidError("exclude is given both in the schedule and beside it. Remove one.", "exclude")
    if isinstance(calendar, Custom) or (
        isinstance(calendar, Every) and (calendar.after_finish or calendar.relative)
    ):
        raise InvalidError(
            "exclude does not go with a custom schedule, after_finish or relative, whose times are not fixed.",
            "exclude",
        )
    if isinstance(calendar, Every) and rule != "skip":
        raise InvalidError(
            "An interval has no time of day that could move to another day. Use skip, or a cron or rrule.",
            "if_excluded",
        )
    return Excluding(calendar, names, rule, calendar.zone or zone)


def _widened(hours: Hours, slack_us: int) -> Hours:
    if not slack_us:
        return hours
    return shared(tuple((start - slack_us, end + slack_us) for start, end in hours), WHOLE_DAY)


def _in_words(name: str) -> str:
    if name == WEEKENDS:
        return "on weekends"
    return (
        f"on public holidays in {name.removeprefix(HOLIDAYS)}"
        if name.startswith(HOLIDAYS)
        else f"during {name!r}"
    )

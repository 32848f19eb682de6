"""Intervals, which keep the phase of their anchor and so never drift."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from celery_wheel.base.durations import Duration, duration_us, format_duration
from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import SECOND_US, to_datetime, to_us
from celery_wheel.calendars.base import END_US, Calendar
from celery_wheel.calendars.zones import DAY_S, checked_zone, load_zone, span_at

SHORTEST_PERIOD_US = 10_000

_UNITS_US = {
    "day": DAY_S * SECOND_US,
    "hour": 3600 * SECOND_US,
    "minute": 60 * SECOND_US,
    "second": SECOND_US,
}


@dataclass(frozen=True)
class Every(Calendar):
    """A fixed interval. `relative` rounds each occurrence down as Celery does, on the clock of `zone`.

    `after_finish` only tells the scheduler to move the anchor to the end of each run.
    """

    period_us: int
    relative: bool = False
    after_finish: bool = False
    zone: str | None = None

    def __post_init__(self) -> None:
        if self.period_us < SHORTEST_PERIOD_US:
            raise InvalidError(
                f"every is {format_duration(max(self.period_us, 0))}, but the shortest period is 10 ms.",
                "every",
            )
        for flag in ("relative", "after_finish"):
            if not isinstance(value := getattr(self, flag), bool):
                raise InvalidError(f"{flag} is {value!r}, but must be true or false.", flag)
        if self.relative and self.after_finish:
            raise InvalidError("An interval cannot be both relative and after_finish. Drop one.", "relative")
        if self.zone is not None:
            if not self.relative:
                raise InvalidError(
                    "tz has no effect on an interval. Remove it, or use cron to fire at a time of day.", "tz"
                )
            object.__setattr__(self, "zone", checked_zone(self.zone))

    def next_after(self, after_us: int, anchor_us: int) -> int | None:
        if anchor_us > after_us:
            return anchor_us
        if after_us >= END_US:
            return None
        last_us, _ = self.last_until(anchor_us, after_us)
        return self._rounded_step(last_us) if self.relative else last_us + self.period_us

    def last_until(self, first_us: int, until_us: int) -> tuple[int, int]:
        if self.relative:
            return self._last_rounded(first_us, min(until_us, END_US))
        periods = (until_us - first_us) // self.period_us
        return first_us + periods * self.period_us, periods + 1

    @property
    def rounding(self) -> tuple[str, int] | None:
        """The name and length in microseconds of the unit that occurrences are rounded down to."""
        return next((unit for unit in _UNITS_US.items() if self.relative and unit[1] <= self.period_us), None)

    def describe(self) -> str:
        period = in_words(self.period_us)
        if self.after_finish:
            return f"{period} after each run finishes"
        if period.startswith("1 ") and period.count(" ") == 1:
            period = period.removeprefix("1 ")
        return (
            f"Every {period}, rounded down to the {self.rounding[0]}" if self.rounding else f"Every {period}"
        )

    def to_spec(self) -> dict[str, Any]:
        options = {"relative": self.relative, "after_finish": self.after_finish, "tz": self.zone}
        return {"every": format_duration(self.period_us)} | {key: on for key, on in options.items() if on}

    def with_default_zone(self, zone: str) -> Calendar:
        return replace(self, zone=zone) if self.relative and not self.zone else self

    def to_celery(self, app: Any) -> Any:
        from celery.schedules import schedule

        if self.after_finish:
            return super().to_celery(app)
        interval = schedule(timedelta(microseconds=self.period_us), self.relative, app=app)
        if self.zone:
            interval.tz = load_zone(self.zone)
        return interval

    def _rounded_step(self, from_us: int) -> int:
        """Return the occurrence after the one at `from_us`, as Celery 5.7 finds it.

        Celery's own function is not used. Before 5.7 it adds on the wall clock, so it skips an hour that is
        repeated, or steps back from inside it. Nodes on different versions would also disagree.
        """
        if not self.rounding:
            return from_us + self.period_us
        zone, (name, unit_us) = load_zone(self.zone or "UTC"), self.rounding
        unit, end_us = timedelta(microseconds=unit_us), from_us + self.period_us
        # Days are counted on the wall clock, and anything shorter as time that has passed.
        if name == "day":
            end = to_datetime(from_us).astimezone(zone) + timedelta(microseconds=self.period_us)
        else:
            end = to_datetime(end_us).astimezone(zone)
        whole = end - (end.replace(tzinfo=None) - datetime.min) % unit  # noqa: DTZ901
        # Where the clocks go back by part of a unit, rounding down can undo the whole step.
        ahead_us = [at_us for at_us in _instants_of(whole) if at_us > from_us] or _instants_of(whole + unit)
        in_time_us = [at_us for at_us in ahead_us if from_us < at_us <= end_us and name != "day"]
        return max(in_time_us) if in_time_us else min(at_us for at_us in ahead_us if at_us > from_us)

    def _last_rounded(self, last_us: int, until_us: int) -> tuple[int, int]:
        stride_us = self.period_us - (self.period_us % self.rounding[1] if self.rounding else 0)
        count = 1
        while last_us < until_us and (next_us := self._rounded_step(last_us)) <= until_us:
            leaps = 0
            if next_us - last_us == stride_us:
                # Steps stay even until the clocks next change, so only those near a change are walked.
                even_until_us = span_at(self.zone or "UTC", last_us // SECOND_US).end_s * SECOND_US
                leaps = max(0, (min(until_us, even_until_us - self.period_us) - next_us) // stride_us)
            last_us, count = next_us + leaps * stride_us, count + 1 + leaps
        return last_us, count


def _instants_of(wall: datetime) -> list[int]:
    """Return when a zone's clocks show this time. One that they skip comes as much later as they jump."""
    first_us, second_us = (to_us(wall.replace(fold=fold)) for fold in (0, 1))
    return [first_us, second_us] if second_us > first_us else [first_us]


def every(
    duration: Duration | None = None,
    *,
    weeks: float = 0,
    days: float = 0,
    hours: float = 0,
    minutes: float = 0,
    seconds: float = 0,
    milliseconds: float = 0,
    after_finish: bool = False,
) -> Every:
    """Make a calendar of an interval, such as `every("1h30m")` or `every(hours=6)`. The parts add up.

    With `after_finish`, the period is counted from the end of the previous run.
    """
    parts = {
        "weeks": (weeks, 7 * DAY_S),
        "days": (days, DAY_S),
        "hours": (hours, 3600),
        "minutes": (minutes, 60),
        "seconds": (seconds, 1),
        "milliseconds": (milliseconds, 0.001),
    }
    total_s = 0 if duration is None else duration_us(duration, "every") / SECOND_US
    for unit, (number, unit_s) in parts.items():
        if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number < 1e15:
            raise InvalidError(f"{unit} is {number!r}, but must be a number from zero to 100 years.", unit)
        total_s += number * unit_s
    if duration is None and not total_s:
        raise InvalidError("every needs a period, such as every('20m') or every(hours=6).", "every")
    return Every(duration_us(total_s, "every"), after_finish=after_finish)


def in_words(length_us: int) -> str:
    """Spell a length of time out, as in "1 hour 30 minutes"."""
    parts = []
    for unit in ("day", "hour", "minute"):
        count, length_us = divmod(length_us, _UNITS_US[unit])
        parts.append((str(count), unit))
    parts.append((format_duration(length_us).removesuffix("s"), "second"))
    return " ".join(f"{count} {unit}{'' if count == '1' else 's'}" for count, unit in parts if count != "0")

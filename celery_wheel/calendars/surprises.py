"""Calendars that are valid, but probably not what their author meant."""

from calendar import monthrange
from collections.abc import Iterator

from celery_wheel.calendars.base import Calendar
from celery_wheel.calendars.crons import LineCalendar
from celery_wheel.calendars.intervals import Every, in_words
from celery_wheel.calendars.union import AnyOf


def surprises(calendar: Calendar) -> list[str]:
    """List a calendar's surprises. Each says what will happen, and what to write if that is not wanted."""
    calendar = calendar.base
    if isinstance(calendar, AnyOf):
        return [surprise for one in calendar.members for surprise in surprises(one)]
    if isinstance(calendar, LineCalendar):
        return [*_of_times(calendar), *_of_days(calendar)]
    if isinstance(calendar, Every) and calendar.rounding:
        unit, unit_us = calendar.rounding
        if lost_us := calendar.period_us % unit_us:
            return [
                f"The gap is {in_words(calendar.period_us - lost_us)}, not {in_words(calendar.period_us)}, "
                f"because relative rounds down to the {unit}. Drop relative to keep the whole period."
            ]
    return []


def _of_times(calendar: LineCalendar) -> Iterator[str]:
    pattern = calendar.rule().pattern
    *_, minute, hour, of_month, month, of_week = calendar.line.split()
    # Every minute of a range of hours is usually meant. Every minute of single hours or whole days is not.
    if minute == "*" and {hour, of_month, month, of_week} != {"*"} and "-" not in hour:
        yield (
            f"It names no minute, so it fires {pattern.per_day} times a day. "
            f"To fire less often, set the minute to 0{' and name an hour' if hour == '*' else ''}."
        )
    yield from _of_step(minute, pattern.minutes, "minute", 60)
    yield from _of_step(hour, pattern.hours, "hour", 24)


def _of_step(text: str, values: bytes, unit: str, whole: int) -> Iterator[str]:
    if text.startswith("*/") and text[2:].isdigit() and whole % (step := int(text[2:])):
        yield (
            f"{text} restarts from {unit} 0, so it fires at {unit} {', '.join(map(str, values))} and not "
            f"every {step} {unit}s. For even gaps, use every({unit}s={step})."
        )


def _of_days(calendar: LineCalendar) -> Iterator[str]:
    pattern = calendar.rule().pattern
    days = pattern.days
    if not days.need_both:
        yield (
            "It names both a day of the month and a day of the week, and fires when either one matches. "
            "For a day such as the first Monday, write mon#1."
        )
    elif min(days.of_month) > min(monthrange(2001, month)[1] for month in pattern.months):
        yield (
            f"It skips the months that have no day {min(days.of_month)}. "
            "For the last day of each month, use cron with L as the day."
        )

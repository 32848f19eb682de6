"""Calendars: immutable rules that say when a schedule is due. They do no I/O and never read the clock."""

from celery_wheel.calendars.base import Calendar, upcoming
from celery_wheel.calendars.convert import SPEC_KEYS, any_of, moved_to_zone, to_calendar
from celery_wheel.calendars.crons import Cron, Crontab, cron
from celery_wheel.calendars.custom import Custom
from celery_wheel.calendars.exclusions.calendar import Excluding, IfExcluded, excluding
from celery_wheel.calendars.intervals import SHORTEST_PERIOD_US, Every, every
from celery_wheel.calendars.one_off import Once, once
from celery_wheel.calendars.rrules.calendar import Rrule, rrule
from celery_wheel.calendars.solar import Solar
from celery_wheel.calendars.surprises import surprises
from celery_wheel.calendars.union import AnyOf
from celery_wheel.calendars.zones import zone_name

__all__ = [
    "SHORTEST_PERIOD_US",
    "SPEC_KEYS",
    "AnyOf",
    "Calendar",
    "Cron",
    "Crontab",
    "Custom",
    "Every",
    "Excluding",
    "IfExcluded",
    "Once",
    "Rrule",
    "Solar",
    "any_of",
    "cron",
    "every",
    "excluding",
    "moved_to_zone",
    "once",
    "rrule",
    "surprises",
    "to_calendar",
    "upcoming",
    "zone_name",
]

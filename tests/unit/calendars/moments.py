"""Instants written as text, and real changes of the clocks."""

from datetime import datetime, timezone

from celery_wheel.base.instants import to_datetime, to_us
from celery_wheel.calendars import to_calendar, upcoming

MINUTE_US = 60_000_000
HOUR_US = 60 * MINUTE_US
DAY_US = 24 * HOUR_US

CLOCK_CHANGES = [
    ("America/New_York", "2026-03-08 07:00"),
    ("America/New_York", "2026-11-01 06:00"),
    ("Europe/Paris", "2026-03-29 01:00"),
    ("Europe/Paris", "2026-10-25 01:00"),
    # By half an hour.
    ("Australia/Lord_Howe", "2026-04-04 15:00"),
    ("Australia/Lord_Howe", "2026-10-03 15:30"),
    # At midnight.
    ("America/Santiago", "2024-04-07 03:00"),
    ("America/Santiago", "2024-09-08 04:00"),
    ("America/Havana", "2024-03-10 05:00"),
    ("America/Havana", "2024-11-03 05:00"),
    # At a quarter to the hour.
    ("Pacific/Chatham", "2026-04-04 14:00"),
    ("Pacific/Chatham", "2026-09-26 14:00"),
    # By two hours, and by a whole day.
    ("Antarctica/Troll", "2026-03-29 01:00"),
    ("Antarctica/Troll", "2026-10-25 01:00"),
    ("Pacific/Apia", "2011-12-30 10:00"),
]


def at(text):
    return to_us(datetime.fromisoformat(text).replace(tzinfo=timezone.utc))


def firings(schedule, after, count, zone="UTC", anchor=None):
    found = upcoming(to_calendar(schedule, zone), at(after), count, anchor and at(anchor))
    return [f"{to_datetime(instant_us):%Y-%m-%d %H:%M}" for instant_us in found]


def check_against(calendar, expected_us, chance):
    """Check both questions, from any point, against an unbroken list of occurrences."""
    first_us = expected_us[0]
    assert upcoming(calendar, first_us, len(expected_us) - 1) == expected_us[1:], calendar
    for _ in range(15):
        index = chance.randrange(len(expected_us) - 1)
        last_us, next_us = expected_us[index : index + 2]
        for now_us in (last_us, chance.randrange(last_us, next_us), next_us - 1):
            assert calendar.next_after(now_us, first_us) == next_us, calendar
            assert calendar.last_until(first_us, now_us) == (last_us, index + 1), calendar

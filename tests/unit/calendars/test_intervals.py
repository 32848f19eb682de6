import random
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import schedule

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_datetime
from celery_wheel.calendars import every, once, to_calendar, upcoming
from tests.unit.calendars.moments import CLOCK_CHANGES, HOUR_US, at, check_against, firings


def test_an_interval_with_no_anchor_first_fires_one_period_on():
    assert firings(every(hours=6), "2026-05-01 14:10", 2) == ["2026-05-01 20:10", "2026-05-02 02:10"]


def test_an_anchor_in_the_future_is_itself_the_first_occurrence():
    assert firings(every(hours=24), "2026-05-01 14:00", 2, anchor="2026-05-01 14:30") == [
        "2026-05-01 14:30",
        "2026-05-02 14:30",
    ]


def test_an_interval_keeps_its_phase_after_downtime():
    assert every("1h").last_until(at("2026-05-01 01:00"), at("2026-05-01 03:55")) == (
        at("2026-05-01 03:00"),
        3,
    )
    assert firings(every("1h"), "2026-05-01 03:55", 1, anchor="2016-01-01") == ["2026-05-01 04:00"]


def test_the_parts_of_an_interval_add_up():
    assert every("1h30m") == every(5400) == every(hours=1.5) == every(timedelta(hours=1), minutes=30)
    assert every(weeks=1, days=1, seconds=1, milliseconds=1).period_us == 8 * 24 * HOUR_US + 1_001_000


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({}, "needs a period"),
        ({"duration": 0}, "shortest period is 10 ms"),
        ({"milliseconds": 9}, "shortest period is 10 ms"),
        ({"hours": 2, "minutes": -1}, "minutes is -1"),
        ({"hours": "2"}, "hours is '2'"),
        ({"days": float("nan")}, "days is nan"),
        ({"weeks": 10_000}, "100 years"),
        ({"hours": 1, "after_finish": "no"}, "true or false"),
    ],
)
def test_a_bad_interval_is_refused(parts, message):
    with pytest.raises(InvalidError, match=message):
        every(**parts)


def test_a_relative_interval_rounds_down_on_the_apps_clock():
    relative = schedule(timedelta(minutes=90), relative=True)
    assert firings(relative, "2026-05-01 10:20", 2) == ["2026-05-01 11:00", "2026-05-01 12:00"]
    assert firings(relative, "2026-05-01 10:20", 1, "Asia/Kolkata") == ["2026-05-01 11:30"]


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("period_s", "last", "expected"),
    [
        (1800, "2026-10-25 00:15", ["2026-10-25 00:45", "2026-10-25 01:15", "2026-10-25 01:45"]),
        (60, "2026-10-25 01:30", ["2026-10-25 01:31"]),
        (7200, "2026-03-29 00:00", ["2026-03-29 02:00"]),
        (86_400, "2026-10-24 22:00", ["2026-10-25 23:00"]),
    ],
    ids=["through the repeated hour", "from inside it", "over the skipped hour", "a day of 25 hours"],
)
def test_a_relative_interval_keeps_its_pace_when_the_clocks_change_on_any_celery(period_s, last, expected):
    calendar = to_calendar(period_s, "Europe/Paris", relative=True)
    last_us = at(last)
    assert [last_us := calendar.next_after(last_us, last_us) for _ in expected] == list(map(at, expected))


# Older Celery adds the period on the wall clock.
@pytest.mark.newest
@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
@pytest.mark.parametrize("period_s", [45, 60, 150, 3540, 3600, 5400, 25_200, 86_400, 129_600, 604_800])
def test_a_relative_interval_agrees_with_celery_across_a_change_of_the_clocks(zone, change, period_s):
    chance = random.Random(period_s)
    celerys = schedule(period_s, relative=True, nowfun=lambda: to_datetime(0))
    expected_us = [at(change) - 20 * period_s * 1_000_000 + chance.randrange(period_s * 1_000_000)]
    for _ in range(60):
        last_run = to_datetime(expected_us[-1]).astimezone(ZoneInfo(zone))
        expected_us.append(celerys.remaining_estimate(last_run) // timedelta(microseconds=1))
    check_against(to_calendar(period_s, zone, relative=True), expected_us, chance)


def test_a_relative_interval_under_a_second_is_not_rounded_and_so_still_advances():
    assert upcoming(to_calendar(0.4, "UTC", relative=True), 0, 3) == [400_000, 800_000, 1_200_000]


def test_years_of_a_relative_interval_are_counted_exactly():
    first_us, until_us = at("2020-01-01"), at("2040-07-01")
    minutely = to_calendar(60, "Europe/Paris", relative=True)
    assert minutely.last_until(first_us, until_us) == (until_us, (until_us - first_us) // 60_000_000 + 1)


def test_once_has_one_occurrence():
    noon_us = at("2026-05-01 12:00")
    calendar = once(to_datetime(noon_us).astimezone(ZoneInfo("Asia/Tokyo")))
    assert upcoming(calendar, noon_us - 1, 3) == [noon_us]
    assert upcoming(calendar, noon_us, 3) == []
    assert calendar.last_until(noon_us, noon_us + HOUR_US) == (noon_us, 1)


def test_once_refuses_a_naive_datetime():
    with pytest.raises(InvalidError, match="no time zone"):
        once(to_datetime(0).replace(tzinfo=None))

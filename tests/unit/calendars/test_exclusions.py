"""Weekends, holidays and blackouts, against a calendar that tries every occurrence and every day."""

import json
import random
from datetime import date, timedelta
from zoneinfo import ZoneInfo

import holidays
import pytest

from celery_wheel import InvalidError, cron
from celery_wheel.base.instants import to_datetime, to_us
from celery_wheel.calendars import excluding, to_calendar, upcoming
from celery_wheel.calendars.exclusions.periods import read_periods
from tests.unit.calendars.moments import CLOCK_CHANGES, DAY_US, HOUR_US, MINUTE_US, at, check_against, firings

LINES = [
    "30 2 * * *",
    "0,30 0-3 * * *",
    "15 */5 * * *",
    "0 23 * * fri,sat",
    "45 0,2,23 * * sat,sun",
    "0 1 */3 * *",
]
BAVARIA = holidays.country_holidays("DE", subdiv="BY")


def by_brute_force(calendar, zone, names, periods, step, from_us, until_us):
    def is_excluded(local):
        day = local.date()
        return (
            ("weekends" in names and day.weekday() >= 5)
            or ("holidays:DE-BY" in names and day in BAVARIA)
            or any(start <= day <= end for start, end in periods if type(start) is date)
            or any(
                to_us(start) <= to_us(local) < to_us(end) for start, end in periods if type(start) is not date
            )
        )

    found, at_us = set(), from_us - 30 * DAY_US
    while (at_us := calendar.next_after(at_us, at_us)) < until_us + 30 * DAY_US:
        first = local = to_datetime(at_us).astimezone(zone)
        days = 0
        while step and is_excluded(local):
            days += step
            local = to_datetime(to_us(first.replace(fold=0) + timedelta(days=days))).astimezone(zone)
        if not is_excluded(local):
            found.add(to_us(local))
    return sorted(at_us for at_us in found if from_us <= at_us < until_us)


# Not Samoa's, which left out a whole day that nothing could move to.
@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES[:-1])
def test_random_exclusions_around_a_change_of_the_clocks(zone, change):
    chance = random.Random(zone + change)
    for _ in range(12):
        inner = cron(chance.choice(LINES), zone)
        names = [*chance.sample(["weekends", "holidays:DE-BY"], chance.randint(0, 2)), "freeze"]
        periods = []
        for _ in range(chance.randint(0, 3)):
            start_us = at(change) + chance.choice([chance.randint(-96, 48), -24, 0]) * HOUR_US
            start_us += chance.choice([0, -30, 30]) * MINUTE_US
            bounds = [to_datetime(start_us), to_datetime(start_us + chance.choice([1, 5, 24, 70]) * HOUR_US)]
            periods.append([bound.date() for bound in bounds] if chance.random() < 0.4 else bounds)
        rule, step = chance.choice(
            [("skip", 0), ("next", 1), ("next", 1), ("previous", -1), ("previous", -1)]
        )
        calendar = excluding(inner, names, rule).with_blackouts({"freeze": read_periods(periods)})

        window = at(change) - 12 * DAY_US, at(change) + 12 * DAY_US
        if len(expected := by_brute_force(inner, ZoneInfo(zone), names, periods, step, *window)) > 1:
            check_against(calendar, expected, chance)
            assert all(
                calendar.destination(one) == at_us for at_us in expected for one in calendar.origins(at_us)
            )


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ({"cron": "0 9 * * *"}, ["2026-12-24 08:00", "2026-12-28 08:00", "2026-12-29 08:00"]),
        (
            {"cron": "0 9 * * *", "if_excluded": "next"},
            ["2026-12-24 08:00", "2026-12-28 08:00", "2026-12-29 08:00"],
        ),
        (
            {"cron": "0 9 1 * *", "if_excluded": "next"},
            ["2027-01-04 08:00", "2027-02-01 08:00", "2027-03-01 08:00"],
        ),
        (
            {"cron": "0 9 6 1 *", "if_excluded": "previous"},
            ["2027-01-05 08:00", "2028-01-05 08:00", "2029-01-05 08:00"],
        ),
        ({"once": "2026-12-25 09:00", "if_excluded": "next"}, ["2026-12-28 08:00"]),
        ({"every": "20h"}, ["2026-12-24 20:00", "2026-12-28 04:00", "2026-12-29 00:00"]),
    ],
)
def test_examples_in_bavaria(spec, expected):
    spec = spec | {"tz": "Europe/Berlin", "exclude": " Weekends, holidays:de-by"}
    assert firings(spec, "2026-12-24 00:00", 3) == expected
    calendar = to_calendar(spec, "UTC")
    assert to_calendar(json.loads(json.dumps(calendar.to_spec())), "Asia/Tokyo") == calendar


def test_exclusions_are_put_in_words():
    calendar = excluding(cron("0 9 * * *"), ["weekends", "holidays:FR", "freeze"], "next")
    assert calendar.describe() == (
        "At 09:00 every day, except on weekends, on public holidays in FR and during 'freeze', "
        "when it moves to the next free day"
    )


def test_a_blackout_that_was_not_looked_up_lets_nothing_fire():
    assert upcoming(excluding(cron("0 9 * * *"), ["freeze"]), 0, 1) == []


def test_a_blackout_of_many_years_is_passed_in_one_step():
    periods = {"closed": read_periods([("2026-01-01", "2099-12-31")])}
    for rule in ("skip", "next"):
        calendar = excluding(cron("0 9 * * *", "UTC"), ["closed"], rule).with_blackouts(periods)
        assert firings(calendar, "2026-01-01 00:00", 1) == ["2100-01-01 09:00"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"cron": "0 9 * * sat", "exclude": ["weekends"]}, "would never fire"),
        ({"cron": "0 9 * * *", "exclude": ["holidays:XX"]}, "'XX', which is not a known country"),
        ({"cron": "0 9 * * *", "exclude": ["holidays"]}, "as in 'holidays:DE'"),
        ({"cron": "0 9 * * *", "exclude": ["holidays:DE-QQ"]}, "not a region of DE"),
        ({"cron": "0 9 * * *", "exclude": [3]}, "list of names"),
        ({"cron": "0 9 * * *", "if_excluded": "next"}, "no effect without exclude"),
        ({"cron": "0 9 * * *", "exclude": "weekends", "if_excluded": "later"}, "skip, next or previous"),
        ({"every": "1d", "exclude": "weekends", "if_excluded": "next"}, "no time of day"),
        ({"every": "1d", "after_finish": True, "exclude": "weekends"}, "after_finish"),
    ],
)
def test_bad_exclusions_are_refused(spec, message):
    with pytest.raises(InvalidError, match=message):
        to_calendar(spec, "UTC").check(at("2026-01-01 00:00"))


@pytest.mark.parametrize(
    ("periods", "message"),
    [
        ("2026-12-24", "must be a list"),
        ([("2026-12-24",)], "pair"),
        ([("2026-12-24", "2026-12-23")], "does not end after"),
        ([("2026-12-24", "2026-12-25T10:00Z")], "mixes a date and a time"),
        ([("2026-12-24 09:00", "2026-12-25 09:00")], "offset|zone"),
        (["24.12.2026"], "not a date"),
        (["2026-12-24"] * 201, "at most 200"),
    ],
)
def test_bad_periods_are_refused(periods, message):
    with pytest.raises(InvalidError, match=message):
        read_periods(periods)

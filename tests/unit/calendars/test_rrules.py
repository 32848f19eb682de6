"""Recurrence rules, against dateutil's own walk from the start."""

import json
import random
from datetime import datetime, timedelta, timezone
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
from dateutil.rrule import rrulestr

from celery_wheel import InvalidError, any_of, cron, every, once, rrule
from celery_wheel.base.instants import to_datetime, to_us
from celery_wheel.calendars import to_calendar, upcoming
from tests.unit.calendars.moments import CLOCK_CHANGES, DAY_US, at, check_against, firings

BERLIN = ZoneInfo("Europe/Berlin")
NEW_YEAR = datetime(2026, 1, 1, 9, tzinfo=BERLIN)


def some(chance, values, most=3):
    return ",".join(map(str, chance.sample(list(values), chance.randint(1, most))))


def random_rule(chance, frequency):
    """Each has occurrences in most years, since dateutil would search a rule without any until the year 9999."""
    days = ["MO", "TU", "WE", "TH", "FR", "SA", "SU"]
    choices = [{}, {"BYDAY": some(chance, days)}, {"BYMONTHDAY": some(chance, [1, 2, 15, 28, -1, -3])}]
    if frequency in ("YEARLY", "MONTHLY"):
        choices += [{"BYDAY": f"{chance.choice([1, 2, 4, -1, -2])}{chance.choice(days)}"}]
        choices += [{"BYDAY": "MO,TU,WE,TH,FR", "BYSETPOS": some(chance, [1, 3, -1, -2])}]
    if frequency == "YEARLY":
        choices += [{"BYWEEKNO": some(chance, [1, 2, 20, 52, 53, -1], 2) + ",9", "BYDAY": some(chance, days)}]
        choices += [{"BYYEARDAY": some(chance, [1, 60, 365, -1])}, {"BYEASTER": some(chance, [-2, 0, 39])}]
        choices += [{"BYMONTH": some(chance, range(1, 13))}]
    parts = chance.choice(choices) | {"INTERVAL": chance.choice([1, 1, 2, 3, 5]), "WKST": chance.choice(days)}
    if frequency in ("HOURLY", "MINUTELY", "SECONDLY"):
        parts["INTERVAL"] = chance.choice([1, 7, 11, 101] if frequency != "SECONDLY" else [97, 1009])
    if chance.random() < 0.4:
        parts["BYHOUR"] = some(chance, range(24))
    if chance.random() < 0.3 and frequency != "SECONDLY":
        parts["BYMINUTE"] = some(chance, range(60))
    return ";".join(f"{name}={value}" for name, value in {"FREQ": frequency, **parts}.items())


@pytest.mark.parametrize(
    "frequency", ["YEARLY", "MONTHLY", "WEEKLY", "DAILY", "HOURLY", "MINUTELY", "SECONDLY"]
)
def test_random_rules_agree_with_dateutil(frequency):
    chance = random.Random(frequency)
    # dateutil is slow to search a yearly rule.
    for _ in range(12 if frequency == "YEARLY" else 40):
        text = random_rule(chance, frequency)
        start = to_datetime(at("2020-01-01 00:00") + chance.randrange(2000 * 86_400) * 1_000_000)
        walked = takewhile(lambda one: one.year < 2200, rrulestr(text, dtstart=start))
        expected = [to_us(one) for one in islice(walked, 25)]
        calendar = rrule(text, start, "UTC")
        assert calendar.next_after(0, 0) == expected[0], calendar
        check_against(calendar, expected, chance)
        counted = rrule(f"{text};COUNT=7", start, "UTC")
        assert upcoming(counted, 0, 25) == expected[:7], counted


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
def test_a_daily_rule_keeps_its_local_time_through_a_change_of_the_clocks(zone, change):
    chance, rules = random.Random(zone + change), ZoneInfo(zone)
    for minutes in range(-150, 150, 15):
        start = to_datetime(at(change) - 5 * DAY_US).astimezone(rules) + timedelta(minutes=minutes)
        # As the RFC says: a time that is repeated means the first, and one that is skipped moves on.
        expected = sorted({to_us(start + timedelta(days=days)) for days in range(10)})
        check_against(rrule("FREQ=DAILY", start), expected, chance)


def test_an_hourly_rule_keeps_its_pace_through_a_change_of_the_clocks():
    hourly = rrule("FREQ=HOURLY", NEW_YEAR)
    assert firings(hourly, "2026-03-28 23:30", 3) == [
        "2026-03-29 00:00",
        "2026-03-29 01:00",
        "2026-03-29 02:00",
    ]
    assert firings(hourly, "2026-10-24 23:30", 3) == [
        "2026-10-25 00:00",
        "2026-10-25 01:00",
        "2026-10-25 02:00",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("FREQ=WEEKLY;INTERVAL=2;BYDAY=TU", ["2026-01-13 08:00", "2026-01-27 08:00", "2026-02-10 08:00"]),
        (" rrule:freq=daily; count=2;", ["2026-01-01 08:00", "2026-01-02 08:00"]),
        ("FREQ=DAILY;UNTIL=20260102", ["2026-01-01 08:00", "2026-01-02 08:00"]),
        ("FREQ=DAILY;UNTIL=20260102T085959", ["2026-01-01 08:00"]),
        ("FREQ=DAILY;UNTIL=20260102T080000Z", ["2026-01-01 08:00", "2026-01-02 08:00"]),
        ("FREQ=MONTHLY;BYDAY=1FR,MO", ["2026-01-02 08:00", "2026-01-05 08:00", "2026-01-12 08:00"]),
        (
            "FREQ=WEEKLY;BYDAY=MO,TH,FR;BYSETPOS=2",
            ["2026-01-01 08:00", "2026-01-08 08:00", "2026-01-15 08:00"],
        ),
        (
            "FREQ=DAILY;BYHOUR=9,10,11;BYSETPOS=-1",
            ["2026-01-01 10:00", "2026-01-02 10:00", "2026-01-03 10:00"],
        ),
    ],
)
def test_examples(text, expected):
    assert firings(rrule(text, NEW_YEAR), "2025-01-01 00:00", 3) == expected


def test_a_rule_with_billions_of_past_occurrences_is_answered_without_walking_them():
    calendar = rrule("FREQ=SECONDLY;INTERVAL=7", datetime(1900, 1, 1, tzinfo=timezone.utc), "UTC")
    first_us = at("1900-01-01 00:00")
    steps = (at("2026-01-01 00:00") - first_us) // 7_000_000
    assert calendar.last_until(first_us, at("2026-01-01 00:00")) == (first_us + steps * 7_000_000, steps + 1)


@pytest.mark.parametrize(
    "text",
    [
        "FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=30",
        "FREQ=SECONDLY;BYMONTH=2;BYMONTHDAY=30",
        "FREQ=HOURLY;INTERVAL=2;BYHOUR=10",
        "FREQ=DAILY;INTERVAL=7;BYDAY=MO",
        "FREQ=DAILY;UNTIL=20251231",
        "FREQ=MONTHLY;BYDAY=MO;BYSETPOS=6",
    ],
)
def test_a_rule_that_can_never_fire_is_refused(text):
    with pytest.raises(InvalidError, match="no time matches"):
        rrule(text, NEW_YEAR).check(at("2026-01-01 00:00"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("BYDAY=TU", "no FREQ"),
        ("FREQ=FORTNIGHTLY", "FREQ in the rrule"),
        ("FREQ=DAILY;BYDAYS=TU", "Did you mean 'BYDAY'"),
        ("FREQ=DAILY;INTERVAL=0", "INTERVAL in the rrule is '0'"),
        ("FREQ=DAILY;BYMONTHDAY=0", "and not 0"),
        ("FREQ=DAILY;BYHOUR=9;BYHOUR=9", "BYHOUR twice"),
        ("FREQ=WEEKLY;BYDAY=2TU", "INTERVAL=2;BYDAY=TU"),
        ("FREQ=MONTHLY;BYDAY=6TU", "no month has more"),
        ("FREQ=DAILY;UNTIL=20260230", "not a date"),
        ("DTSTART:20260101T090000\nRRULE:FREQ=DAILY", "give that time as start"),
        (7, "must be text"),
    ],
)
def test_a_bad_rule_is_refused_by_its_part(text, message):
    with pytest.raises(InvalidError, match=message):
        rrule(text, NEW_YEAR)


def test_the_zone_is_the_given_one_or_the_starts_or_the_apps():
    in_utc = NEW_YEAR.astimezone(timezone.utc)
    zones = [
        rrule("FREQ=DAILY", NEW_YEAR, "Asia/Tokyo"),
        rrule("FREQ=DAILY", NEW_YEAR),
        rrule("FREQ=DAILY", in_utc),
    ]
    assert [to_calendar(one, "Europe/Paris").zone for one in zones] == [
        "Asia/Tokyo",
        "Europe/Berlin",
        "Europe/Paris",
    ]
    typed = to_calendar({"rrule": "FREQ=DAILY", "start": "2026-01-01 09:00"}, "Europe/Berlin")
    assert typed == rrule("FREQ=DAILY", NEW_YEAR)


@pytest.mark.parametrize(
    ("calendar", "words"),
    [
        (
            rrule("FREQ=WEEKLY;INTERVAL=2;BYDAY=TU", NEW_YEAR),
            "Every 2 weeks on Tuesday at 09:00, from 2026-01-01",
        ),
        (
            rrule("FREQ=MONTHLY;BYDAY=-1FR;BYHOUR=8,17;COUNT=4", NEW_YEAR),
            "Every month on the last Friday at 08:00 and 17:00, from 2026-01-01, 4 times",
        ),
        (
            rrule("FREQ=MINUTELY;INTERVAL=20;BYHOUR=9", NEW_YEAR),
            "Every 20 minutes in hour 9, from 2026-01-01",
        ),
        (any_of(cron("30 9 * * *"), cron("0 10 * * *")), "At 09:30 every day; and at 10:00 every day"),
    ],
)
def test_a_calendar_is_put_in_words_and_read_back_from_its_spec(calendar, words):
    calendar = to_calendar(calendar, "Europe/Paris")
    assert calendar.describe() == words
    assert to_calendar(json.loads(json.dumps(calendar.to_spec())), "UTC") == calendar


def test_any_of_fires_once_for_each_instant_of_its_members():
    members = [
        cron("0,30 9-11 * * *"),
        rrule("FREQ=HOURLY;INTERVAL=5", NEW_YEAR),
        once(NEW_YEAR + timedelta(1)),
    ]
    after_us = at("2026-01-01 00:00")
    each = (upcoming(to_calendar(one, "UTC"), after_us, 60) for one in members)
    expected = sorted({at_us for some in each for at_us in some})[:50]
    check_against(to_calendar(any_of(*members), "UTC"), expected, random.Random(1))


def test_any_of_finds_its_last_occurrence_after_a_long_outage_and_estimates_the_count():
    calendar = to_calendar(any_of(cron("*/2 * * * * *"), cron("*/3 * * * * *")), "UTC")
    last_us, count = calendar.last_until(at("2026-01-01 00:00"), at("2027-01-01 00:00") - 1)
    assert last_us == at("2027-01-01 00:00") - 2_000_000
    assert count == pytest.approx(365 * 86_400 * 2 / 3, rel=0.001)


@pytest.mark.parametrize("members", [(), (every("1h"),), ({"cron": "0 9 * * *", "exclude": ["weekends"]},)])
def test_any_of_refuses_what_it_cannot_join(members):
    with pytest.raises(InvalidError, match="any_of"):
        any_of(*members)

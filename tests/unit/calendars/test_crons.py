import random
from datetime import datetime, timedelta, timezone
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab
from cronsim import CronSim

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import SECOND_US, to_datetime, to_us
from celery_wheel.calendars import cron, to_calendar, upcoming
from tests.unit.calendars.moments import CLOCK_CHANGES, DAY_US, HOUR_US, MINUTE_US, at, check_against, firings


def test_an_hourly_crontab_keeps_firing_through_the_repeated_hour():
    assert firings(crontab(minute=0), "2026-11-01 06:30", 4, "America/Los_Angeles") == [
        f"2026-11-01 {hour:02}:00" for hour in (7, 8, 9, 10)
    ]


def test_all_hours_count_as_all_however_they_are_spelled():
    assert firings(crontab(minute="*/20", hour="*/1"), "2026-10-25 00:30", 5, "Europe/Paris") == [
        f"2026-10-25 {time}" for time in ("00:40", "01:00", "01:20", "01:40", "02:00")
    ]


@pytest.mark.parametrize("schedule", [crontab(20, 2), cron("20 2 * * *")])
def test_a_fixed_time_that_autumn_repeats_fires_once(schedule):
    assert firings(schedule, "2026-10-24 12:00", 2, "Europe/Paris") == [
        "2026-10-25 00:20",
        "2026-10-26 01:20",
    ]
    assert firings(schedule, "2026-10-25 01:05", 1, "Europe/Paris") == ["2026-10-26 01:20"]


def test_a_crontab_time_that_spring_skips_fires_an_hour_on():
    assert firings(crontab(20, 2), "2026-03-28 12:00", 2, "Europe/Paris") == [
        "2026-03-29 01:20",
        "2026-03-30 00:20",
    ]
    assert firings(crontab(20, 2), "2026-03-29 01:05", 1, "Europe/Paris") == ["2026-03-29 01:20"]


def test_a_cron_time_that_spring_skips_fires_as_the_clocks_jump():
    assert firings(cron("20 2 * * *"), "2026-03-28 12:00", 1, "Europe/Paris") == ["2026-03-29 01:00"]


def test_a_crontab_needs_both_day_fields_and_a_cron_either():
    assert firings(crontab(0, 22, day_of_month="1-7", day_of_week="sat"), "2026-01-01", 3) == [
        f"2026-{day} 22:00" for day in ("01-03", "02-07", "03-07")
    ]
    assert firings(cron("0 22 1 * sat"), "2026-01-01", 3) == [f"2026-01-{day:02} 22:00" for day in (1, 3, 10)]


@pytest.mark.parametrize(("zone", "time"), [("America/Los_Angeles", "14:00"), ("Asia/Kolkata", "01:30")])
def test_a_cron_keeps_its_own_zone_whatever_the_apps(zone, time):
    assert firings(cron("0 7 * * *", tz=zone), "2025-04-18", 1, "Asia/Tokyo") == [f"2025-04-18 {time}"]


def test_l_is_the_last_day_of_the_month():
    assert firings(cron("0 0 L * *"), "2028-01-01", 3) == [
        f"2028-{day} 00:00" for day in ("01-31", "02-29", "03-31")
    ]


def test_a_date_that_comes_once_in_decades_is_found():
    assert firings(crontab(0, 12, "mon", 29, 2), "2072-03-01", 1, "Europe/Paris") == ["2112-02-29 11:00"]


def test_people_may_write_a_line_in_many_ways():
    assert cron("  0\t9  *  JUL Mon-FRI\r\n") == cron("0 9 * jul mon-fri")
    assert cron("0 0 lw * 5l").line == "0 0 LW * 5L"
    assert cron("@Daily") == cron("@midnight") == cron("0 0 * * *")
    for line in ("@weekly", "0 0 * * 7", "0 0 * * sun"):
        assert firings(cron(line), "2026-01-01", 1) == ["2026-01-04 00:00"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0 30 2 *", "a day that the month has"),
        ("0 0 */31 * mon#2", "no date matches"),
        ("0 24 * * *", "bad hour. Use 0 to 23"),
        ("0 0 * * fri-sun", "such as fri-7"),
        ("*/0 * * * *", "bad minute"),
        ("* * * *", "wrong number of fields"),
        ("", "wrong number of fields"),
        ("@dayly", "Did you mean '@daily'"),
        ("@reboot", "not one of"),
        ("1," * 600, "Shorten it"),
        (5, "must be text"),
    ],
)
def test_a_bad_line_is_refused_with_its_mend(line, message):
    with pytest.raises(InvalidError, match=message) as refusal:
        cron(line)
    assert refusal.value.field == "cron"


def test_any_line_is_either_refused_or_usable():
    chance = random.Random(0)
    pieces = ["*", "*", "1", "5", "7", "0", "31", "L", "LW", "#", "/", "-", ",", "mon", "feb", "?", "²"]
    usable = 0
    for _ in range(6000):
        fields = ["*"] * chance.choice([5, 5, 6])
        for index in chance.sample(range(len(fields)), chance.choice([1, 1, 2])):
            fields[index] = "".join(chance.choices(pieces, k=chance.choice([1, 2, 3, 3, 4, 5])))
        try:
            calendar = to_calendar({chance.choice(["cron", "crontab"]): " ".join(fields)}, "UTC")
        except InvalidError:
            continue
        usable += 1
        assert calendar.describe()
        assert calendar.next_after(0, 0) > 0
        assert to_calendar(calendar.to_spec(), "UTC") == calendar
    assert usable > 100


def test_years_of_an_every_second_cron_are_counted_exactly():
    first_us, until_us = at("2020-01-01"), at("2060-06-01 12:34:56")
    assert cron("* * * * * *", "Australia/Lord_Howe").last_until(first_us, until_us + 5) == (
        until_us,
        (until_us - first_us) // SECOND_US + 1,
    )


def test_a_calendar_ends_before_datetimes_do():
    assert upcoming(cron("@daily", "Pacific/Apia"), at("9999-12-31"), 1) == []


def some(chance, low, high):
    first, last = sorted(chance.sample(range(low, high + 1), 2))
    return chance.choice(["*", f"*/{chance.randint(2, 9)}", f"{first}", f"{first},{last}", f"{first}-{last}"])


def near_a_change(chance):
    minute = chance.choice(["0", "30", "50", "10,40", "20,40", "*/15", "0-59/20"])
    return minute, chance.choice(["0", "1", "2", "3", "23", "0-3", "2,3", "0,23", "*/2", "1-23", "*"])


def as_celery_fires(schedule, zone, after_us, count):
    """Each time is asked for at the moment of the last, since before 5.7 the answer depends on the day."""
    schedule.tz, schedule.nowfun = ZoneInfo(zone), lambda: to_datetime(after_us).astimezone(ZoneInfo(zone))
    found = []
    for _ in range(count):
        after_us += schedule.remaining_estimate(schedule.now()) // timedelta(microseconds=1)
        found.append(after_us)
    return found


@pytest.mark.parametrize("seed", range(5))
def test_a_crontab_agrees_with_celery_over_any_fields(seed):
    chance = random.Random(seed)
    for _ in range(60):
        weekday = chance.choice([some(chance, 0, 6), "fri-mon", "*"])
        schedule = crontab(
            some(chance, 0, 59), some(chance, 0, 23), weekday, some(chance, 1, 28), some(chance, 1, 12)
        )
        zone = chance.choice(["UTC", "Asia/Kathmandu", "America/Phoenix"])
        calendar = to_calendar(schedule, zone)
        after_us = at("2026-01-01") + chance.randrange(1500 * DAY_US)
        expected_us = as_celery_fires(schedule, zone, after_us, 12)
        assert calendar.next_after(after_us, 0) == expected_us[0], calendar
        check_against(calendar, expected_us, chance)


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
def test_a_crontab_agrees_with_celery_across_a_change_of_the_clocks_bar_the_correction(zone, change):
    chance = random.Random(change)
    for _ in range(40):
        schedule = crontab(*near_a_change(chance))
        calendar = to_calendar(schedule, zone)
        count = 3 * len(schedule.hour) * len(schedule.minute)
        expected_us = as_celery_fires(schedule, zone, at(change) - 30 * HOUR_US, count)
        if len(schedule.hour) == 24:
            readings = wall_clock(zone, at(change), at(change) + 3 * HOUR_US)
            expected_us += [to_us(wall) for wall in readings if wall.fold and wall.minute in schedule.minute]
        check_against(calendar, sorted(expected_us), chance)


def wall_clock(zone, start_us, end_us):
    return [to_datetime(us).astimezone(ZoneInfo(zone)) for us in range(start_us, end_us, 5 * MINUTE_US)]


@pytest.mark.parametrize("seed", range(5))
def test_a_cron_agrees_with_cronsim_over_any_fields(seed):
    chance = random.Random(seed)
    for _ in range(60):
        of_month = chance.choice([some(chance, 1, 28), "*", "L", "LW", "15,L"])
        weekdays = [some(chance, 0, 7), "*"] + (["5L", "7L", "mon#2", "7#5"] if "/" not in of_month else [])
        fields = [some(chance, 0, 59), some(chance, 0, 23), of_month, some(chance, 1, 12)]
        weekday = chance.choice(["*", "sun"]) if of_month == "LW" else chance.choice(weekdays)
        line = " ".join([chance.choice(["", some(chance, 0, 59)]), *fields, weekday])
        start = to_datetime(at("2026-01-01") + chance.randrange(1500 * DAY_US))
        expected_us = list(map(to_us, islice(CronSim(line, start), 12)))
        assert cron(line).next_after(to_us(start), 0) == expected_us[0], line
        check_against(cron(line), expected_us, chance)


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
def test_a_cron_at_fixed_times_agrees_with_cronsim_across_a_change_of_the_clocks(zone, change):
    chance = random.Random(change)
    start = to_datetime(at(change) - 30 * HOUR_US).astimezone(ZoneInfo(zone))
    for _ in range(40):
        minute, hour = near_a_change(chance)
        if "*" not in minute + hour:
            line = f"{minute} {hour} * * *"
            check_against(cron(line, zone), list(map(to_us, islice(CronSim(line, start), 150))), chance)


@pytest.mark.parametrize(("zone", "change"), CLOCK_CHANGES)
@pytest.mark.parametrize("line", ["0 * * * *", "*/15 0-2 * * *", "30 */2 * * *", "0 30 0-2,23 * * *"])
def test_a_cron_with_a_star_or_seconds_fires_whenever_the_clock_matches(zone, change, line):
    fields = CronSim(line, datetime(2000, 1, 1, tzinfo=timezone.utc))
    readings = wall_clock(zone, at(change) - 2 * DAY_US, at(change) + 2 * DAY_US)
    expected_us = [
        to_us(wall) for wall in readings if wall.hour in fields.hours and wall.minute in fields.minutes
    ]
    check_against(cron(line, zone), expected_us, random.Random(0))


@pytest.mark.parametrize("schedule", [cron("30 2 * * *"), crontab(30, 2)])
def test_a_daily_line_fires_once_on_every_day_of_a_century(schedule):
    calendar = to_calendar(schedule, "Europe/Paris")
    days = (at("2100-01-01") - at("2000-01-01")) // DAY_US
    expected = (at("2099-12-31 01:30"), days)
    assert calendar.last_until(at("2000-01-01 01:30"), at("2100-01-01")) == expected
    assert upcoming(calendar, at("2000-01-01"), days)[-1] == expected[0]


def test_a_start_and_an_end_between_occurrences_take_in_only_those_within():
    assert firings(cron("0 15 * * *"), "2026-05-01 14:00", 1, anchor="2026-05-01 13:58") == [
        "2026-05-01 15:00"
    ]
    first_us = cron("* * * * *").next_after(at("2026-05-01 12:00:30"), 0)
    assert first_us == at("2026-05-01 12:01")
    assert cron("* * * * *").last_until(first_us, at("2026-05-01 12:03:30")) == (at("2026-05-01 12:03"), 3)

import copy
import json
import pickle
import time
from dataclasses import FrozenInstanceError
from datetime import date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
import pytz
from celery import Celery
from celery.beat import ScheduleEntry
from celery.schedules import crontab, schedule, solar
from celery.utils.time import LocalTimezone
from dateutil import tz as dateutil_tz

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.instants import to_datetime
from celery_wheel.calendars import SPEC_KEYS, Custom, cron, every, once, surprises, to_calendar, zone_name
from tests.unit.calendars.moments import at, firings

PARIS = "Europe/Paris"
NOON = datetime(2030, 1, 31, 12, tzinfo=timezone.utc)


class Tenants(crontab):
    def __repr__(self):
        raise AssertionError("A custom repr may run a query.")


class Unbuilt(schedule):
    def __init__(self):
        pass


class Duck:
    def is_due(self, last_run_at):
        return False, 5


EXAMPLES = [
    (90, {"every": "1m30s"}, "Every 1 minute 30 seconds"),
    (0.01, {"every": "0.01s"}, "Every 0.01 seconds"),
    ("1h", {"every": "1h"}, "Every hour"),
    (timedelta(days=7), {"every": "7d"}, "Every 7 days"),
    (schedule(30), {"every": "30s"}, "Every 30 seconds"),
    (
        schedule(7200, relative=True),
        {"every": "2h", "relative": True, "tz": PARIS},
        "Every 2 hours, rounded down to the hour",
    ),
    (
        every("5m", after_finish=True),
        {"every": "5m", "after_finish": True},
        "5 minutes after each run finishes",
    ),
    (cron("0 9 * * mon-fri"), {"cron": "0 9 * * mon-fri", "tz": PARIS}, "At 09:00 on Monday through Friday"),
    (cron("@daily", "+05:30"), {"cron": "0 0 * * *", "tz": "UTC+05:30"}, "At 00:00 every day"),
    (crontab(range(0, 60, 15)), {"crontab": "*/15 * * * *", "tz": PARIS}, "Every 15th minute of every hour"),
    (
        crontab(0, 22, "sat", 1),
        {"crontab": "0 22 1 * 6", "tz": PARIS},
        "At 22:00 on the first day of every month, but only on Saturday",
    ),
    (once(NOON), {"once": "2030-01-31T12:00:00+00:00"}, "Once, on 2030-01-31 at 12:00:00 UTC"),
    (
        solar("dusk_civil", -37, 144.96),
        {"solar": {"event": "dusk_civil", "lat": -37.0, "lon": 144.96}},
        "At civil dusk at latitude -37, longitude 144.96",
    ),
    (Duck(), {"custom": f"{__name__}.Duck"}, f"As decided by {__name__}.Duck"),
]


@pytest.fixture
def app():
    app = Celery(set_as_current=False)
    app.conf.timezone = PARIS
    return app


@pytest.mark.parametrize(("value", "spec", "words"), EXAMPLES)
def test_every_kind_has_a_spec_and_a_description(value, spec, words):
    calendar = to_calendar(value, PARIS)
    assert calendar.to_spec() == spec
    assert set(spec) <= SPEC_KEYS
    assert calendar.zone == spec.get("tz")
    assert calendar.describe() == words


@pytest.mark.parametrize("value", [example[0] for example in EXAMPLES])
def test_a_calendar_is_a_value_that_survives_json_pickle_copying_and_celery(value, app):
    calendar = to_calendar(value, PARIS)
    copies = {
        to_calendar(json.loads(json.dumps(calendar.to_spec())), "Asia/Tokyo"),
        pickle.loads(pickle.dumps(calendar)),
        copy.deepcopy(calendar),
    }
    assert copies == {calendar}
    entry = ScheduleEntry("name", "task", schedule=calendar.to_celery(app), app=app)
    assert to_calendar(entry.schedule, "Asia/Tokyo").next_after(0, 0) == calendar.next_after(0, 0)
    with pytest.raises(FrozenInstanceError):
        calendar.anything = 1


def test_crontabs_that_match_the_same_values_are_one_calendar():
    spellings = [
        crontab("0,20,40", "*/1", "fri-mon"),
        crontab({40, 0, 20}, range(24), [0, 1, 5, 6]),
        {"crontab": "*/20  0-23 * jan-dec sun,mon,fri,sat"},
    ]
    assert {to_calendar(each, "UTC").line for each in spellings} == {"*/20 * * * 0,1,5,6"}
    assert to_calendar({"crontab": "0 0 * * *"}, "UTC") != to_calendar({"cron": "0 0 * * *"}, "UTC")


def test_relative_applies_to_a_bare_duration_only_as_in_celery():
    assert to_calendar(60, PARIS, relative=True).relative
    assert not to_calendar(schedule(60), PARIS, relative=True).relative


def test_a_zone_set_on_a_crontab_outranks_the_apps():
    in_tokyo = crontab(0, 9)
    in_tokyo.tz = ZoneInfo("Asia/Tokyo")
    assert to_calendar(in_tokyo, PARIS).zone == "Asia/Tokyo"


def test_subclasses_and_other_clocks_are_custom_and_named_without_addresses(app):
    assert to_calendar(Tenants({5, 3}, 4), PARIS) == Custom(f"{__name__}.Tenants <crontab: 3,5 4 * * *>")
    assert to_calendar(Unbuilt(), PARIS) == Custom(f"{__name__}.Unbuilt")
    on_its_own_clock = to_calendar(schedule(60, nowfun=lambda: NOON), PARIS)
    assert on_its_own_clock == Custom("celery.schedules.schedule <freq: 1.00 minute>")
    assert on_its_own_clock.next_after(0, 0) is None
    assert to_calendar(schedule(60, nowfun=app.now), PARIS) == every(60)


@pytest.mark.parametrize(
    "spec",
    [
        {"once": "2030-01-31T12:00:00Z"},
        {"once": "2030-01-31 13:00+01:00", "tz": PARIS},
        {"once": "2030-01-31 13:00", "tz": PARIS},
        {"once": NOON, "cron": None, "tz": None, "relative": False},
    ],
)
def test_once_is_read_as_people_write_it(spec):
    assert to_calendar(spec, "Asia/Tokyo") == once(NOON)


@pytest.mark.parametrize(
    ("value", "field", "message"),
    [
        (None, "schedule", "not a schedule"),
        (crontab, "schedule", "not a schedule"),
        (True, "schedule", "not a duration"),
        (-1, "schedule", "between zero"),
        (schedule(0), "every", "shortest period is 10 ms"),
        ("0 9 * * *", "schedule", "write cron"),
        (crontab(minute=[]), "crontab", "never fires"),
        ({}, "schedule", "has none"),
        ({"cron": "@daily", "every": 5}, "schedule", "has cron and every"),
        ({"evry": 5}, "evry", "Did you mean 'every'"),
        ({"every": 5, "tz": PARIS}, "tz", "no effect"),
        ({"every": 5, "relative": "yes"}, "relative", "true or false"),
        ({"every": 5, "relative": True, "after_finish": True}, "relative", "Drop one"),
        ({"cron": "@daily", "relative": True}, "relative", "no effect"),
        ({"cron": ["0"]}, "cron", "must be text"),
        ({"cron": "@daily", "tz": "Europe/Pariss"}, "tz", "Did you mean 'Europe/Paris'"),
        ({"cron": "@daily", "tz": "new york"}, "tz", "Did you mean 'America/New_York'"),
        ({"cron": "@daily", "tz": "Europe"}, "tz", "not a time zone"),
        ({"cron": "@daily", "tz": "../UTC"}, "tz", "not a time zone"),
        ({"cron": "@daily", "tz": "localtime"}, "tz", "not a time zone"),
        ({"cron": "@daily", "tz": ""}, "tz", "not a time zone"),
        ({"cron": "@daily", "tz": 330}, "tz", "name of a zone"),
        ({"crontab": "0 0 30 2 *"}, "crontab", "no date matches"),
        ({"crontab": "0 0 * * 7"}, "crontab", "7 > 6"),
        ({"once": "2030-01-31 12:00"}, "once", "no time zone"),
        ({"once": date(2030, 1, 31)}, "once", "date and time"),
        ({"once": "1900-01-01T00:00Z"}, "once", "1970"),
        ({"once": "2030-01-31T12:00Z", "tz": PARIS}, "tz", "Remove one"),
        ({"solar": "sunrise"}, "solar", "event, lat and lon"),
        ({"solar": {"event": "sunrize", "lat": 0, "lon": 0}}, "solar.event", "Did you mean 'sunrise'"),
        ({"solar": {"event": "sunrise", "lat": 91, "lon": 0}}, "solar.lat", "-90 to 90"),
        ({"solar": {"event": "sunrise", "lat": 0, "lon": "2"}}, "solar.lon", "-180 to 180"),
        ({"custom": 5}, "custom", "must be text"),
    ],
)
def test_a_bad_schedule_is_refused_with_its_field_and_mend(value, field, message):
    with pytest.raises(InvalidError, match=message) as refusal:
        to_calendar(value, "UTC")
    assert refusal.value.field == field


def test_a_cron_becomes_a_real_crontab_where_that_is_equivalent(app):
    converted = cron("0 9 * * 5-7", "Asia/Tokyo").to_celery(app)
    assert type(converted) is crontab
    assert converted == crontab(0, 9, "fri-sun")
    assert str(converted.tz) == "Asia/Tokyo"
    for line in ("0 0 L * *", "0 0 1 * mon", "0 0 * * mon#2", "30 0 0 * * *"):
        assert not isinstance(cron(line).to_celery(app), crontab)


def test_the_adapter_answers_as_a_celery_schedule_does(app):
    adapter = pickle.loads(pickle.dumps(cron("0 0 L * *").to_celery(app)))
    adapter.nowfun = lambda: to_datetime(at("2030-01-30 22:00"))
    assert adapter.is_due(to_datetime(at("2030-01-01"))) == (False, 3600)
    adapter.nowfun = lambda: to_datetime(at("2030-01-30 23:00"))
    assert adapter.is_due(to_datetime(at("2030-01-01"))) == (True, 28 * 86_400)
    assert not once(NOON).to_celery(app).is_due(NOON).is_due


@pytest.mark.parametrize(
    ("zone", "name"),
    [
        (ZoneInfo(PARIS), PARIS),
        (pytz.timezone(PARIS), PARIS),
        (pytz.utc, "UTC"),
        (timezone.utc, "UTC"),
        (timezone(-timedelta(hours=3, minutes=30), "NST"), "UTC-03:30"),
        (timezone(-timedelta(minutes=30)), "UTC-00:30"),
        (pytz.FixedOffset(330), "UTC+05:30"),
        (dateutil_tz.gettz("Australia/Lord_Howe"), "Australia/LHI"),
    ],
)
def test_a_zones_name_round_trips_through_a_spec(zone, name):
    assert zone_name(zone) == name
    assert to_calendar(cron("@daily", zone).to_spec(), "Asia/Tokyo").zone == name


def test_the_hosts_nameless_zone_is_named_after_one_that_keeps_its_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        name = zone_name(LocalTimezone())
    time.tzset()
    assert firings(cron("0 9 * * *"), "2027-03-13", 2, name) == ["2027-03-13 14:00", "2027-03-14 13:00"]


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (crontab(hour="*/12"), "fires 120 times a day"),
        (crontab(day_of_week="mon"), "fires 1440 times a day"),
        (cron("*/45 * * * *"), "at minute 0, 45 and not every 45 minutes"),
        (crontab(0, "*/5"), "use every(hours=5)"),
        (cron("0 0 1-7 * mon"), "when either one matches"),
        (crontab(0, 0, day_of_month=31), "skips the months that have no day 31"),
        (schedule(5400, relative=True), "The gap is 1 hour, not 1 hour 30 minutes"),
    ],
)
def test_a_likely_mistake_is_pointed_out(value, words):
    (surprise,) = surprises(to_calendar(value, "UTC"))
    assert words in surprise


@pytest.mark.parametrize(
    "value",
    [crontab(), crontab(0, "*/12"), cron("* 9-17 * * mon-fri"), cron("0 0 31 12 *"), cron("0 0 L * *"), 90],
)
def test_an_ordinary_schedule_holds_no_surprise(value):
    assert surprises(to_calendar(value, "UTC")) == []

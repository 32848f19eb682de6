"""Recurrence rules, exclusions and blackouts, wherever a calendar can be given."""

import json
from datetime import date, datetime, timedelta, timezone
from functools import partial
from zoneinfo import ZoneInfo

import pytest

from celery_wheel import ConflictError, InvalidError, NotFoundError, any_of, cron, every, rrule
from celery_wheel.flower.schedules import rest
from celery_wheel.testing import Timeline

PARIS = ZoneInfo("Europe/Paris")
MONDAY = "2031-01-06"


@pytest.fixture
def timeline(wheel, closing):
    return closing(Timeline(wheel.app, f"{MONDAY} 00:00"))


def days(sent):
    return [f"{task.at:%a %d %H:%M}" for task in sent]


def test_every_second_tuesday_except_holidays_moves_to_the_next_free_day(wheel, closing):
    start = datetime(2031, 10, 28, 9, tzinfo=PARIS)
    calendar = rrule("FREQ=WEEKLY;INTERVAL=2;BYDAY=TU", start=start)
    wheel.periodic(calendar, exclude=["holidays:FR"], if_excluded="next")(wheel.app.tasks["shop.report"])
    timeline = closing(Timeline(wheel.app, "2031-10-01 00:00"))

    assert days(timeline.advance(days=60)) == ["Tue 28 09:00", "Wed 12 09:00", "Tue 25 09:00"]
    assert "public holidays in FR" in wheel.schedules.get("shop.report").describe()


def test_editing_a_blackout_moves_its_schedules_at_once(make_wheel, database_url):
    wheel, today = make_wheel(database_url), datetime.now(timezone.utc).date()
    wheel.blackouts.put("freeze", [])
    for name, exclude in (("frozen", ["freeze"]), ("other", None)):
        wheel.schedules.put(name, "shop.report", cron("0 9 * * *", "UTC"), exclude=exclude)

    stored = wheel.blackouts.put("freeze", [(today, today + timedelta(9))])

    assert wheel.schedules.get("frozen").next_run_at.date() == today + timedelta(10)
    assert wheel.schedules.get("other").next_run_at.date() <= today + timedelta(2)
    assert wheel.upcoming(cron("0 9 * * *", "UTC"), count=1, exclude=["freeze"])[
        0
    ].date() == today + timedelta(10)
    assert wheel.blackouts.list() == [stored] == [wheel.blackouts.get("freeze")]
    with pytest.raises(ConflictError, match="'frozen'"):
        wheel.blackouts.delete("freeze")

    wheel.blackouts.put("freeze", [])
    assert wheel.schedules.get("frozen").next_run_at.date() <= today + timedelta(2)
    wheel.schedules.update("frozen", exclude=None)
    wheel.blackouts.delete("freeze")
    with pytest.raises(NotFoundError):
        wheel.blackouts.get("freeze")


def test_an_interval_keeps_its_phase_through_a_blackout_and_its_end(wheel, timeline):
    wheel.blackouts.put("freeze", [(MONDAY, "2031-01-31")])
    wheel.schedules.put("often", "shop.report", every("7h"), exclude=["freeze"])
    assert timeline.advance(days=1) == []
    wheel.blackouts.put("freeze", [])
    assert days(timeline.advance("12h")) == ["Tue 07 04:00", "Tue 07 11:00"]


@pytest.mark.parametrize(
    ("rule", "before", "edited_at", "after", "expected"),
    [
        # Wednesday's has fired, and is not moved on to fire again.
        ("next", [], "08 12:00", ["2031-01-08"], ["Wed 08 09:00"]),
        # It was waiting for Thursday, and Wednesday has passed.
        ("next", ["2031-01-08"], "08 12:00", [], ["Thu 09 09:00"]),
        ("next", ["2031-01-08"], "08 12:00", [("2031-01-08", "2031-01-09")], ["Fri 10 09:00"]),
        ("next", ["2031-01-08"], "07 12:00", [], ["Wed 08 09:00"]),
        # It has fired early, and does not come back.
        ("previous", ["2031-01-08"], "07 12:00", [], ["Tue 07 09:00"]),
        ("previous", [], "06 12:00", ["2031-01-08"], ["Tue 07 09:00"]),
    ],
)
def test_an_occurrence_fires_once_however_its_blackout_is_edited(
    wheel, timeline, rule, before, edited_at, after, expected
):
    wheel.blackouts.put("freeze", before)
    wheel.schedules.put("weekly", "shop.report", cron("0 9 * * wed"), exclude=["freeze"], if_excluded=rule)
    timeline.advance_to(f"2031-01-{edited_at}")
    wheel.blackouts.put("freeze", after)
    timeline.advance_to("2031-01-16 00:00")
    assert days(timeline.sent) == [*expected, "Wed 15 09:00"]


def test_a_backfill_leaves_out_what_is_excluded(wheel, timeline):
    calendar = any_of(cron("0 9 * * *"), cron("0 9,15 * * fri"))
    wheel.schedules.put("daily", "shop.report", calendar, exclude=["weekends", "holidays:FR"])
    start = datetime(2030, 12, 30, tzinfo=PARIS)
    assert wheel.schedules.backfill("daily", start, start + timedelta(7)) == 5


def test_whether_a_schedule_is_accepted_does_not_depend_on_the_day_of_the_deploy(wheel, timeline):
    monday = datetime(2031, 1, 6, 9, tzinfo=PARIS)
    put = partial(wheel.schedules.put, task="shop.report", exclude=["weekends"])
    for _ in range(7):
        put("weekly", schedule=every("1w"), start_at=monday)
        put("one week", schedule=rrule("FREQ=DAILY;COUNT=7", monday))
        with pytest.raises(InvalidError, match="never fire"):
            put("sundays", schedule=every("1w"), start_at=monday + timedelta(6))
        timeline.advance("1d")
    assert [wheel.schedules.get(name).fired for name in ("weekly", "one week")] == [1, 5]


@pytest.mark.parametrize("through_rest", [False, True])
def test_a_new_zone_keeps_the_times_on_the_clock(wheel, timeline, through_rest):
    update = partial(rest.update_schedule, wheel) if through_rest else wheel.schedules.update
    daily = rrule("FREQ=DAILY", datetime(2031, 1, 1, 9, tzinfo=PARIS))
    for calendar in (daily, any_of(daily, cron("0 9 * * mon", tz=PARIS))):
        wheel.schedules.put("a", "shop.report", calendar)
        update(name="a", tz="America/New_York")
        assert wheel.schedules.get("a").next_run_at == datetime(2031, 1, 6, 14, tzinfo=timezone.utc)
    wheel.schedules.put("a", "shop.report", any_of(daily, cron("0 9 * * *", tz="UTC")))
    with pytest.raises(InvalidError, match="different zones"):
        update(name="a", tz="America/New_York")


def test_a_repeated_exclude_adds_to_the_first(command):
    options = ("--cron", "0 9 * * *", "--exclude", "weekends", "--exclude", "holidays:DE")
    assert "on weekends and on public holidays in DE" in command("schedules", "preview", *options).stdout


def test_a_comparison_needs_a_unit(command):
    assert "write 30d" in command("import", "--compare", "30", code=2).stderr


def test_a_period_may_be_text_but_not_a_bare_pair(wheel):
    given = ["2031-12-24/2031-12-26", "2031-12-24 to 2031-12-26"]
    assert wheel.blackouts.put("a", given).to_json()["periods"] == [["2031-12-24", "2031-12-26"]] * 2
    with pytest.raises(InvalidError, match="'24/12/2031' is not a date"):
        wheel.blackouts.put("a", ["24/12/2031"])
    with pytest.raises(InvalidError, match="a period or two days"):
        wheel.blackouts.put("a", (date(2031, 12, 24), date(2031, 12, 26)))


@pytest.mark.parametrize(
    ("calendar", "exclude", "message"),
    [
        (cron("0 9 * * *"), ["weekend"], "no blackout 'weekend'. Did you mean 'weekends'"),
        (cron("0 9 * * *"), ["holidays:Atlantis"], "not a known country"),
        (cron("0 9 * * sun"), ["weekends"], "never fire"),
        (cron("0 9 25 12 *"), ["holidays:DE"], "never fire"),
        (every("2w"), ["weekends"], "Choose the day with start_at"),
        (
            rrule("FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=30", datetime(2030, 1, 1, tzinfo=PARIS)),
            None,
            "no time matches",
        ),
    ],
)
def test_what_could_never_fire_is_refused_and_nothing_is_stored(wheel, calendar, exclude, message):
    entries = [{"name": "good", "schedule": 60}, {"name": "bad", "schedule": calendar, "exclude": exclude}]
    with pytest.raises(InvalidError, match=f"'bad'.*{message}"):
        wheel.schedules.put_many([entry | {"task": "shop.report"} for entry in entries])
    assert list(wheel.schedules.list()) == []


def test_an_entry_in_code_waits_for_its_blackout(wheel, closing):
    entry = {"task": "shop.report", "schedule": cron("0 9 * * *")}
    wheel.app.conf.beat_schedule = {"frozen": entry | {"exclude": ["freeze"]}, "other": entry}
    timeline = closing(Timeline(wheel.app, f"{MONDAY} 00:00"))
    assert "no blackout 'freeze'" in wheel.schedules.get("frozen").error

    wheel.blackouts.put("freeze", [date(2031, 1, 6)])

    sent = [(task.schedule, task.at.day) for task in timeline.advance(days=2) if task.task == "shop.report"]
    assert sorted(sent) == [("frozen", 7), ("other", 6), ("other", 7)]
    assert wheel.schedules.get("frozen").state == "active"


FILE = """
schedules:
  payroll:
    task: shop.report
    rrule: FREQ=MONTHLY;BYMONTHDAY=25
    start: 2090-01-01 09:00
    tz: Europe/Berlin
    exclude: [weekends, "holidays:DE-BY", freeze]
    if_excluded: previous
  opening hours:
    task: shop.report
    any_of:
      - cron: "30 9 * * *"
      - cron: "0,30 10-17 * * *"
        tz: Asia/Tokyo
"""


def test_the_commands_that_change_a_blackout_answer_in_json(command):
    stored = json.loads(command("blackouts", "put", "freeze", "2090-01-20", "--json").stdout)
    assert (stored["name"], stored["periods"]) == ("freeze", [["2090-01-20", "2090-01-20"]])
    assert json.loads(command("blackouts", "delete", "freeze", "--json").stdout) == {"deleted": "freeze"}


@pytest.mark.parametrize("format", ["yaml", "toml", "json"])
def test_a_file_defines_them_and_an_export_changes_nothing(wheel, command, tmp_path, format):
    command("blackouts", "put", "freeze", "2090-01-20/2090-01-31", "2090-03-01T00:00Z/2090-03-02T00:00Z")
    (tmp_path / "shop.yaml").write_text(FILE)
    command("apply", "shop.yaml")
    before = list(wheel.schedules.scan())
    assert wheel.schedules.get("payroll").next_run_at == datetime(2090, 1, 19, 8, tzinfo=timezone.utc)

    (tmp_path / f"again.{format}").write_text(command("export", "--format", format).stdout)
    command("apply", f"again.{format}")

    assert list(wheel.schedules.scan()) == before
    assert json.loads(command("blackouts", "list", "--json").stdout)[0]["periods"][0] == [
        "2090-01-20",
        "2090-01-31",
    ]


def test_the_command_line_previews_and_stores_them(wheel, command):
    options = ("--rrule=FREQ=DAILY", "--start=2090-12-22 09:00", "--exclude=weekends, holidays:FR")
    preview = json.loads(command("schedules", "preview", *options, "-n2", "--json").stdout)
    command("schedules", "put", "daily", "shop.report", *options)

    expected = [datetime(2090, 12, day, 9, tzinfo=PARIS) for day in (22, 26)]
    assert [datetime.fromisoformat(at) for at in preview["upcoming"]] == expected
    assert wheel.schedules.get("daily").upcoming(2) == expected

"""RedBeat itself writes the keys. A `Timeline` then shows what fires."""

import json
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from celery import Celery
from celery.schedules import crontab, schedule
from dateutil.rrule import FR, MO, SU
from redbeat import RedBeatScheduler, RedBeatSchedulerEntry
from redbeat.schedulers import get_redis
from redbeat.schedules import rrule

from celery_wheel import Wheel, WheelScheduler, every
from celery_wheel.contrib.importers import redbeat
from celery_wheel.contrib.importers.importing import import_entries
from celery_wheel.testing import Timeline
from tests.support.manual import example

NOON = datetime(2031, 1, 6, 12, tzinfo=timezone.utc)
HOUR = timedelta(hours=1)


@pytest.fixture
def app(redis_url, sqlite_url):
    app = Celery("shop", broker="memory://", set_as_current=False)
    app.conf.update(
        redbeat_redis_url=redis_url, redbeat_key_prefix="old:", wheel_url=sqlite_url, timezone="Asia/Tokyo"
    )

    @app.task(name="note", shared=False)
    def note(*args, **kwargs): ...

    return app


@pytest.fixture
def timeline(app, closing):
    return closing(Timeline(app, NOON))


@pytest.fixture
def schedules(app):
    return Wheel(app).schedules


def save(app, name, rule=7200, ran_at=NOON - HOUR, task="note", **fields):
    rule = schedule(rule, app=app) if isinstance(rule, int) else rule
    entry = RedBeatSchedulerEntry(name, task, rule, app=app, **fields).save()
    return entry.next(last_run_at=ran_at)


def take_over(app, **options):
    return {one.name: one for one in import_entries(app, "RedBeat", redbeat.read(app).entries, **options)}


def verdicts(app, **options):
    return {name: one.verdict for name, one in take_over(app, **options).items()}


def hours(sent, name):
    return [(one.at - NOON) / HOUR for one in sent if one.schedule == name]


def test_each_kind_goes_on_where_redbeat_left_it(app, timeline, schedules):
    when = NOON.astimezone(ZoneInfo("America/New_York"))
    save(app, "interval", args=[when], kwargs={"a": 1}, options={"queue": "q", "priority": 3})
    save(app, "relative", schedule(7200, relative=True), NOON - HOUR / 2)
    save(app, "overdue", ran_at=NOON - 5 * HOUR)
    save(app, "just sent", crontab(0, "21,23"), when)
    save(app, "paused", enabled=False)
    save(app, "one-off", rrule("DAILY", NOON + 2 * HOUR, count=1, app=app))
    save(app, "thrice", rrule("HOURLY", NOON - HOUR, count=3, app=app), NOON)
    get_redis(app).hdel(save(app, "never run").key, "meta")

    assert set(verdicts(app).values()) == {"created"}
    sent = timeline.advance("4h")

    assert {one.name: hours(sent, one.name) for one in schedules.list()} == {
        "interval": [1, 3],
        "relative": [1, 3],
        "overdue": [0, 1, 3],
        "just sent": [2],
        "paused": [],
        "one-off": [2],
        "thrice": [1],
        "never run": [0, 2, 4],
    }
    first = next(one for one in sent if one.schedule == "interval")
    assert (first.args, first.kwargs, first.queue, first.priority) == ([when], {"a": 1}, "q", 3)
    assert (schedules.get("interval").fired, schedules.get("paused").state) == (3, "paused")


def test_what_cannot_be_carried_over_is_listed_and_the_rest_is_stored(app, timeline, schedules):
    save(app, "good", task="elsewhere")
    save(app, "over", rrule("DAILY", NOON - 2 * HOUR, count=1, app=app))
    get_redis(app).hset(save(app, "spoiled").key, "definition", "{")

    outcomes = take_over(app)

    assert [one.verdict for one in outcomes.values()] == ["created", "skipped", "failed"]
    assert "external" in outcomes["good"].note
    assert [one.name for one in schedules.list()] == ["good"]


@pytest.mark.parametrize(
    "keywords",
    [
        {"freq": "MONTHLY", "byweekday": 0},
        {"freq": "MONTHLY", "byweekday": [MO, FR], "bysetpos": -1, "byhour": [3, 15]},
        {"freq": "WEEKLY", "interval": 2, "wkst": SU, "byweekday": [SU, FR], "count": 3},
        {"freq": "YEARLY", "byeaster": 0, "until": NOON + 800 * 24 * HOUR},
    ],
)
def test_a_rule_goes_on_as_redbeat_would_have_fired_it(app, timeline, schedules, keywords):
    rule = rrule(dtstart=NOON.astimezone(timezone(-13 * HOUR)), app=app, **keywords)
    save(app, "rule", rule, NOON)

    assert verdicts(app) == {"rule": "created"}
    assert schedules.get("rule").upcoming(5) == list(rule.rrule.xafter(NOON, 5))


@pytest.mark.parametrize("node_has_started", [False, True])
def test_entries_in_code_stay_there_with_their_state(app, schedules, node_has_started):
    entry = {"task": "note", "schedule": schedule(7200, app=app)}
    app.conf.update(beat_schedule={"a": entry, "b": entry, "removed": entry}, result_expires=None)
    RedBeatScheduler(app)
    ran_at = datetime.now(timezone.utc) - HOUR
    save(app, "a", ran_at=ran_at)
    save(app, "b", enabled=False)
    del app.conf.beat_schedule["removed"]

    def start_a_node():
        services = WheelScheduler(app).node.per_database[0]
        for service in (services.heartbeat, services.ownership, services.entry_sync):
            service.step()
        assert services.entry_sync.has_registered

    if node_has_started:
        start_a_node()
    assert verdicts(app)["removed"] == "skipped"
    start_a_node()

    a, b = schedules.list()
    assert (a.in_code, a.next_run_at, b.in_code, b.state) == (True, ran_at + 2 * HOUR, True, "paused")


def test_a_dry_run_stores_nothing(app, timeline, schedules):
    save(app, "a")
    assert take_over(app, dry_run=True)["a"].schedule.next_run_at == NOON + HOUR
    assert not schedules.list()
    assert verdicts(app) == {"a": "created"}


def test_a_repeat_undoes_nothing_that_has_happened_here(app, timeline, schedules):
    for name in ("fired", "edited", "deleted", "paused"):
        save(app, name)
    save(app, "resumed", enabled=False)
    take_over(app)
    schedules.put("edited", "note", every("5h"))
    schedules.delete("deleted")
    schedules.pause("paused", "Broken")
    schedules.resume("resumed")
    timeline.advance("90m")
    before = list(schedules.list())

    assert set(verdicts(app).values()) == {"unchanged", "skipped"}
    assert list(schedules.list()) == before

    take_over(app, overwrite=True)
    assert {one.name: (one.describe(), one.paused) for one in schedules.list()} == {
        name: ("Every 2 hours", name == "resumed")
        for name in ("fired", "edited", "deleted", "paused", "resumed")
    }
    assert hours(timeline.advance("2h"), "fired") == [3]


def test_an_overwritten_schedule_no_longer_uses_its_blackout(app, timeline, schedules):
    blackouts = Wheel(app).blackouts
    blackouts.put("freeze", [(NOON, NOON + HOUR)])
    schedules.put("a", "note", every("5h"), exclude=["freeze"])
    save(app, "a")

    take_over(app, overwrite=True)
    blackouts.delete("freeze")

    assert (schedules.get("a").describe(), blackouts.list()) == ("Every 2 hours", [])


def test_a_repeat_takes_what_has_happened_at_the_source(app, timeline, schedules):
    entries = {name: save(app, name) for name in ("ran", "edited", "disabled", "deleted")}
    save(app, "one-off", rrule("DAILY", NOON - HOUR / 2, count=1, app=app))
    take_over(app)
    save(app, "ran", ran_at=NOON)
    save(app, "edited", args=[1])
    save(app, "disabled", enabled=False)
    save(app, "one-off", rrule("DAILY", NOON - HOUR / 2, count=1, app=app), NOON)
    entries["deleted"].delete()

    assert "no longer in RedBeat" in take_over(app)["deleted"].note
    sent = timeline.advance("2h")
    assert sorted((one.schedule, one.args) for one in sent) == [("deleted", []), ("edited", [1]), ("ran", [])]
    assert hours(sent, "ran") == [2]


def test_another_schedule_of_the_same_name_is_left_alone(app, timeline, schedules):
    mine = schedules.put("a", "mine", 60, external=True)
    save(app, "a", enabled=False)
    assert verdicts(app) == {"a": "failed"}
    assert schedules.get("a") == mine


def test_the_manuals_way_back_carries_last_runs_and_pauses(app, timeline, schedules):
    ran, paused = save(app, "ran"), save(app, "paused")
    take_over(app)
    schedules.put("new", "note", 60)
    schedules.pause("paused")
    timeline.advance("3h")

    exec(example("switching.md", "import RedBeatSchedulerEntry"), {"app": app, "wheel": Wheel(app)})

    ran, paused = (RedBeatSchedulerEntry.from_key(one.key, app) for one in (ran, paused))
    assert (ran.last_run_at, ran.enabled, paused.enabled) == (NOON + 3 * HOUR, True, False)


def test_the_command_reports_and_warns_of_a_running_redbeat(app, project, redis_url, mariadb_url):
    save(app, "a")
    get_redis(app).hset(save(app, "spoiled").key, "definition", "{")
    get_redis(app).set("old::lock", "held")
    project.write(wheel_url=mariadb_url, broker_url="memory://")
    command = ("wheel", "import", "redbeat", "--url", redis_url)

    assert "no entries there" in project.run(*command, check=False).stderr
    assert "seems to be running" in project.run(*command, "--prefix=old:", check=False).stderr
    done = project.run(*command, "--prefix=old:", "--json", "--force", check=False)

    assert (done.returncode, json.loads(done.stdout)["counts"]) == (1, {"created": 1, "failed": 1})

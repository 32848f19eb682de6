"""django-celery-beat's own models and scheduler write the tables, in a process of their own."""

import json
import time
from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery

from celery_wheel import ConfigError, Wheel
from celery_wheel.contrib.importers.django_celery_beat.rows import Conventions
from celery_wheel.contrib.importers.django_celery_beat.tables import Tables
from celery_wheel.contrib.importers.importing import import_entries
from celery_wheel.testing import Timeline
from tests.support.django_project import write_django
from tests.support.manual import example

SETTINGS = {
    "INSTALLED_APPS": ["django_celery_beat", "celery_wheel"],
    "MIGRATION_MODULES": {"django_celery_beat": None},
    "TIME_ZONE": "Asia/Kolkata",
    "CELERY_TIMEZONE": "Asia/Kolkata",
}
BEGINNING = """
from datetime import datetime, timedelta, timezone
from django_celery_beat.models import *
from django_celery_beat.schedulers import DatabaseScheduler

call_command("migrate", run_syncdb=True, verbosity=0)
HOUR = timedelta(hours=1)
two_hours = IntervalSchedule.objects.create(every=2, period="hours")

def task(name, **fields):
    PeriodicTask.objects.create(name=name, task="note", **fields)

def clocked(at):
    return ClockedSchedule.objects.create(clocked_time=at)
"""
EVERY_KIND = """
NOON = datetime(2031, 1, 6, 12, tzinfo=timezone.utc)
ran = dict(interval=two_hours, last_run_at=NOON - HOUR, total_run_count=5)
task("full", **ran, args="[1]", kwargs='{"a": 2}', headers='{"h": 3}', queue="q", priority=6,
     expire_seconds=30, description="Why")
task("disabled", interval=two_hours, enabled=False)
task("starts", interval=two_hours, start_time=NOON + HOUR / 2)
task("drifted", **ran, start_time=NOON - 24 * HOUR + HOUR / 2)
task("expires", **ran, expires=NOON + 2 * HOUR)
task("expired", **ran, expires=NOON - HOUR / 2)
task("one interval", interval=two_hours, one_off=True, start_time=NOON + HOUR)
task("one done", **ran, one_off=True)
task("one spent", interval=two_hours, one_off=True, enabled=False)
task("clocked", clocked=clocked(NOON + 3 * HOUR), one_off=True)
task("clocked late", clocked=clocked(NOON - HOUR), one_off=True)
task("clocked done", clocked=clocked(NOON - HOUR), one_off=True, enabled=False)
task("new york", last_run_at=NOON, crontab=CrontabSchedule.objects.create(
    minute="0", hour="7,9", day_of_week="mon", timezone="America/New_York"))
task("sunset", last_run_at=NOON, solar=SolarSchedule.objects.create(event="sunset", latitude=60, longitude=25))
task("bad args", **ran, args="['single quotes']")
task("bad crontab", crontab=CrontabSchedule.objects.create(hour="25"))
# Each database lets raw SQL store something that its driver cannot parse.
task("bad date", interval=two_hours)
never = {"sqlite": "'31/01/2031'", "postgresql": "'infinity'", "mysql": "'0000-00-00'"}[connection.vendor]
if connection.vendor == "mysql":
    connection.cursor().execute("SET sql_mode = ''")
connection.cursor().execute(f"UPDATE django_celery_beat_periodictask SET expires = {never} WHERE name = 'bad date'")
"""
NOON, HOUR = datetime(2031, 1, 6, 12, tzinfo=timezone.utc), timedelta(hours=1)


def test_each_kind_goes_on_where_it_was_left(project, database_url, closing):
    write_django(project, database_url, **SETTINGS).python(BEGINNING + EVERY_KIND)
    app = Celery("shop", broker="memory://", set_as_current=False)
    timeline, schedules = closing(Timeline(app, NOON)), Wheel(app).schedules
    entries = Tables(database_url, {}, Conventions()).entries(int(NOON.timestamp() * 1e6))

    outcomes = import_entries(app, "tables", entries)
    sent = timeline.advance("4h")

    assert {one.name: one.verdict for one in outcomes if one.verdict != "created"} == {
        **dict.fromkeys(("bad args", "bad crontab", "bad date"), "failed"),
        **dict.fromkeys(("expired", "one done", "one spent", "clocked done"), "skipped"),
    }
    assert {
        one.name: [round((task.at - NOON) / HOUR, 1) for task in sent if task.schedule == one.name]
        for one in schedules.list()
    } == {
        "full": [1, 3],
        "disabled": [],
        "starts": [0.5, 2.5],
        "drifted": [1, 3],
        "expires": [1],
        "one interval": [1],
        "clocked": [3],
        "clocked late": [0],
        "new york": [2],
        "sunset": [1.5],
    }
    assert "which is not a time" in next(one.note for one in outcomes if one.name == "bad date")
    full = next(task for task in sent if task.schedule == "full")
    assert (full.args, full.kwargs, full.headers["h"], full.queue, full.priority) == (
        [1],
        {"a": 2},
        3,
        "q",
        6,
    )
    assert datetime.fromisoformat(full.headers["expires"]) == full.at + timedelta(seconds=30)
    assert (schedules.get("full").policy.description, schedules.get("full").fired) == ("Why", 7)
    assert {one.verdict for one in import_entries(app, "tables", entries)} == {
        "unchanged",
        "skipped",
        "failed",
    }


@pytest.mark.parametrize(("kind", "use_tz"), [("mariadb", True), ("sqlite", False), ("postgresql", False)])
def test_the_command_takes_over_from_a_scheduler_that_has_run(request, project, kind, use_tz):
    source = """
        @app.task(name="note")
        def note(): ...
    """
    write_django(
        project,
        request.getfixturevalue(f"{kind}_url"),
        source,
        **SETTINGS,
        USE_TZ=use_tz,
        DJANGO_CELERY_BEAT_TZ_AWARE=use_tz,
        CELERY_WHEEL_DJANGO_DATABASE="default",
        CELERY_BEAT_SCHEDULE={"in code": {"task": "note", "schedule": 7200}},
    )
    began_s = time.time()
    scheduling = f"""
now = datetime.now(timezone.utc).replace(tzinfo=timezone.utc if {use_tz} else None)
DatabaseScheduler(app).close()
PeriodicTask.objects.filter(name="in code").update(last_run_at=now - 3 * HOUR, expires=now + 9 * HOUR)
task("ran", interval=two_hours, last_run_at=now - 3 * HOUR)
task("never ran", interval=two_hours)
task("clocked", clocked=clocked(now + 2 * HOUR), one_off=True)
task("clocked done", clocked=clocked(now - HOUR), one_off=True)
scheduler = DatabaseScheduler(app)
for _ in range(8):
    scheduler.tick()
scheduler.close()
assert PeriodicTask.objects.get(name="ran").total_run_count == 1
"""
    project.python(BEGINNING + scheduling)

    done = project.run("wheel", "import", "django-celery-beat", "--json", "--force")

    entries = {one["name"]: one for one in json.loads(done.stdout)["entries"]}
    assert "add end_at=" in entries["in code"]["note"]
    assert entries["clocked done"]["result"] == "skipped"
    assert [name for name, one in entries.items() if "in code" in (one["note"] or "")] == [
        "celery.backend_cleanup",
        "in code",
    ]
    for name in ("in code", "ran", "never ran", "clocked"):
        next_s = datetime.fromisoformat(entries[name]["schedule"]["next_run_at"]).timestamp()
        assert began_s - 1 < next_s - 7200 < time.time(), name


def test_an_import_is_refused_while_the_old_scheduler_runs(project, sqlite_url):
    write_django(project, sqlite_url, **SETTINGS, CELERY_WHEEL_DJANGO_DATABASE="default")
    project.python(
        BEGINNING + 'task("often", interval=IntervalSchedule.objects.create(every=1, period="seconds"))'
    )
    project.beat("--max-interval=1", scheduler="django").wait_for_log("Sending due task often")

    done = project.run("wheel", "import", "django-celery-beat", check=False)

    assert (done.returncode, "seems to be running" in done.stderr) == (1, True)


def test_changes_after_an_import_are_pointed_out_and_taken_by_the_next(project, sqlite_url):
    """The commands share one process, since starting Django is most of this test's time."""
    settings = SETTINGS | {"INSTALLED_APPS": ["django_celery_beat"], "CELERY_WHEEL_URL": sqlite_url}
    write_django(project, sqlite_url, **settings)
    project.python(
        BEGINNING
        + """
from types import SimpleNamespace
from click.testing import CliRunner
from celery_wheel.cli import wheel as command

def run(*arguments):
    return json.loads(CliRunner().invoke(command, [*arguments, "--json"], obj=SimpleNamespace(app=app)).stdout)

def warnings():
    return [one["text"] for one in run("check")["findings"] if one["subject"] == "follow"]

for name in ("kept", "disabled", "deleted"):
    task(name, interval=two_hours)
task("quarterly", crontab=CrontabSchedule.objects.create(minute="*/15", timezone="America/New_York"))

assert run("import", "django-celery-beat", "--dry-run")["counts"] == {"created": 4}
(difference,) = run("import", "--compare=366d", "django-celery-beat")["differences"]
assert difference["name"] == "quarterly" and "repeated hour" in difference["why"], difference
assert [name for name in connection.introspection.table_names() if "wheel" in name] == []

run("import", "django-celery-beat", "--force")
assert warnings() == []
PeriodicTask.objects.filter(name="disabled").update(enabled=False)
PeriodicTask.objects.filter(name="deleted").delete()
assert "2 rows such as 'deleted'" in warnings()[0]
counts = run("import", "django-celery-beat", "--force", "--prune")["counts"]
assert counts == {"unchanged": 2, "updated": 1, "deleted": 1}, counts
assert warnings() == []
task("new", interval=two_hours)
"""
    )
    project.beat().wait_for_log("in 1 row such as 'new'")


def test_the_manuals_way_back_carries_last_runs_and_pauses(project, sqlite_url):
    checks = """
assert {one.name: (one.enabled, one.last_run_at) for one in PeriodicTask.objects.all()} == {
    "ran": (True, ran_at), "paused": (False, None)
}
"""
    preparation = """
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.contrib.django import wheel
from celery_wheel.base.instants import to_us
ran_at = datetime.now(timezone.utc) - HOUR
for name in ("ran", "paused"):
    task(name, interval=two_hours)
    fields = dict(name=name, task="note", schedule=7200, external=True, paused=name == "paused")
    last_run_us = to_us(ran_at) if name == "ran" else None
    wheel.schedules.apply([Drafter(wheel.context).draft(fields)._replace(last_run_us=last_run_us)])
"""
    write_django(project, sqlite_url, **SETTINGS, CELERY_WHEEL_DJANGO_DATABASE="default")
    project.python(BEGINNING + preparation + example("switching.md", "import PeriodicTask") + checks)


def test_a_wrong_source_is_refused(tmp_path, mariadb_url):
    for url, words in [
        (f"sqlite:///{tmp_path}/none", "no file"),
        (mariadb_url, "has no table django_celery_beat_periodictask"),
        ("nonsense", "--url is not a URL"),
    ]:
        with pytest.raises(ConfigError, match=words):
            Tables(url, {}, Conventions()).entries(0)
    assert not (tmp_path / "none").exists()

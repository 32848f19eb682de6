"""With `wheel_follow`, django-celery-beat's own models and admin steer a real node."""

import pytest

from tests.support.django_project import database_setting, write_django

SETTINGS = {
    "INSTALLED_APPS": ["django_celery_beat", "celery_wheel"],
    "MIGRATION_MODULES": {"django_celery_beat": None},
    "TIME_ZONE": "Asia/Kolkata",
    "CELERY_WHEEL_DJANGO_DATABASE": "default",
    "CELERY_WHEEL_FOLLOW": "django-celery-beat",
    "CELERY_BEAT_SCHEDULE": {"in code": {"task": "note", "schedule": 7200}},
}
TASKS = """
    @app.task(name="note")
    def note(*args): ...
"""
HELPERS = """
from datetime import timedelta
from django.utils import timezone
from django_celery_beat.models import *
from celery_wheel import ConflictError, NotFoundError
from celery_wheel.contrib.django import wheel

HOUR, rows, get = timedelta(hours=1), PeriodicTask.objects, wheel.schedules.get

def task(name, **fields):
    return rows.create(name=name, task="note", **fields)

def every(seconds):
    return IntervalSchedule.objects.create(every=seconds, period="seconds")

def until(condition):
    given_up_s = time.monotonic() + 60
    while time.monotonic() < given_up_s:
        try:
            if condition():
                return
        except NotFoundError:
            pass
        time.sleep(0.05)
    raise AssertionError([(one, one.error) for one in wheel.schedules.list()])

def names():
    return {one.name for one in wheel.schedules.list(group="django-celery-beat")}

def refused(change):
    try:
        change()
    except ConflictError as error:
        return "django-celery-beat" in str(error)
"""
BEFORE = """
call_command("migrate", run_syncdb=True, verbosity=0)
# Where django-celery-beat is not aware of zones, it stamps a run in UTC and not in Django's local time.
now = timezone.now().astimezone(datetime.timezone.utc).replace(tzinfo=timezone.now().tzinfo)
task("ran", interval=every(7200), last_run_at=now - HOUR, total_run_count=5)
task("in code", interval=every(7200), enabled=False)
task("often", interval=every(1))
task("bad", interval=every(7200), args="['single quotes']")
for name in ("deleted", "renamed", "updated"):
    task(name, interval=every(7200))
"""
EDITS = """
until(lambda: names() == {"ran", "often", "bad", "deleted", "renamed", "updated"})
assert get("ran").fired == 5 and 0.9 < (get("ran").next_run_at.timestamp() - time.time()) / 3600 <= 1
until(lambda: get("in code").in_code and get("in code").paused)
assert (get("bad").state, get("bad").next_run_at) == ("flagged", None) and "args is not JSON" in get("bad").error

# Through the models, as the admin does.
row = rows.get(name="renamed")
row.name = "has a new name"
row.save()
rows.get(name="deleted").delete()
interval = rows.get(name="ran").interval
interval.every = 3 * 3600
interval.save()
task("clocked", clocked=ClockedSchedule.objects.create(clocked_time=timezone.now() - 24 * HOUR), one_off=True)
until(lambda: names() == {"ran", "often", "bad", "has a new name", "updated", "clocked"})
until(lambda: get("ran").describe() == "Every 3 hours")

# Past the models, which moves no mark.
rows.filter(name="updated").update(args="[1]", enabled=False)
rows.filter(name="bad").update(args="[2]")
rows.filter(name="in code").update(enabled=True)
until(lambda: get("updated").args == [1] and get("updated").paused)
until(lambda: get("bad").state == "active" and not get("in code").paused)
assert refused(lambda: wheel.schedules.resume("updated"))
assert refused(lambda: wheel.schedules.delete("ran"))
assert refused(lambda: wheel.schedules.put("ran", "note", 60))

# A one-off is disabled once it has run, and runs again when it is enabled again.
until(lambda: not rows.get(name="clocked").enabled and get("clocked").paused)
row = rows.get(name="clocked")
row.enabled = True
row.save()
until(lambda: len(wheel.runs.list(schedule="clocked")) == 2 and not rows.get(name="clocked").enabled)

# An entry from code goes on when the row that disabled it is deleted.
row = rows.get(name="in code")
row.enabled = False
row.save()
until(lambda: get("in code").paused)
row.delete()
until(lambda: not get("in code").paused)

until(lambda: rows.get(name="often").total_run_count > 0)
connection.cursor().execute("ALTER TABLE django_celery_beat_periodictask RENAME TO hidden")
"""
LOCKING = """
task("also often", interval=rows.get(name="often").interval)
with transaction.atomic():
    rows.select_for_update().get(name="often")
    until(lambda: rows.get(name="also often").total_run_count > 0)
"""
AFTER = """
assert len(names()) == 6
connection.cursor().execute("ALTER TABLE hidden RENAME TO django_celery_beat_periodictask")
task("later", interval=every(7200))
until(lambda: "later" in names())
"""
AT_THE_END = """
row, schedule = rows.get(name="often"), get("often")
last_run_at = row.last_run_at if row.last_run_at.tzinfo else row.last_run_at.replace(tzinfo=datetime.timezone.utc)
assert (last_run_at, row.total_run_count) == (schedule.last_run_at, schedule.fired)
"""


@pytest.mark.parametrize(
    ("kind", "use_tz"),
    [
        ("mariadb", True),
        pytest.param("postgresql", False, marks=pytest.mark.soak),
        pytest.param("sqlite", True, marks=pytest.mark.soak),
    ],
)
def test_the_rows_steer_the_schedules_and_show_their_runs(request, project, kind, use_tz):
    zone_settings = {"USE_TZ": use_tz, "DJANGO_CELERY_BEAT_TZ_AWARE": use_tz}
    url = request.getfixturevalue(f"{kind}_url")
    # Without it, a save that meets the node's write-back fails at once on SQLite.
    options = {"transaction_mode": "IMMEDIATE"} if kind == "sqlite" else {}
    databases = {"default": database_setting(url) | {"OPTIONS": options}}
    write_django(project, url, TASKS, **SETTINGS, **zone_settings, DATABASES=databases)
    project.python(HELPERS + BEFORE)
    node = project.beat()

    project.python(HELPERS + EDITS)
    node.wait_for_log("The following of django-celery-beat failed")
    project.python(HELPERS + AFTER)
    if kind != "sqlite":
        project.python(HELPERS + LOCKING)

    assert node.stop() == 0
    project.python(HELPERS + AT_THE_END)

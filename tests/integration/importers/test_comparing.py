"""`celery wheel import --compare`, on the entries in an app's code."""

import json
from datetime import datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import celery
from celery import Celery
from celery.schedules import crontab, schedule, solar
from click.testing import CliRunner

from celery_wheel.cli import wheel


def test_only_the_entries_that_would_fire_differently_are_listed():
    app = Celery("shop", broker="memory://", set_as_current=False)
    calendars = {
        "daily": crontab(minute=30, hour=9),
        "hourly": crontab(minute=20),
        "interval": 90,
        "relative": schedule(5400, relative=True),
        "sunset": solar("sunset", 48.85, 2.35),
    }
    entries = {name: {"task": "note", "schedule": calendar} for name, calendar in calendars.items()}
    app.conf.update(timezone="Europe/Paris", beat_schedule=entries, result_expires=None)

    result = CliRunner().invoke(wheel, ["import", "--compare=366d", "--json"], obj=SimpleNamespace(app=app))

    answer = json.loads(result.stdout)
    by_name = {one["name"]: one for one in answer["differences"]}
    # Before 5.7, Celery counts a relative interval on the wall clock.
    names = {"hourly"} if celery.VERSION >= (5, 7) else {"hourly", "relative"}
    assert (answer["compared"], set(by_name)) == (5, names)
    difference = by_name["hourly"]
    theirs, ours = (
        datetime.fromisoformat(difference[side]).astimezone(ZoneInfo("Europe/Paris"))
        for side in ("theirs", "ours")
    )
    assert (f"{theirs:%m %H:%M}", f"{ours:%m %H:%M}", ours.fold) == ("10 03:20", "10 02:20", 1)
    assert "repeated hour" in difference["why"]

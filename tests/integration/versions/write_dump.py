"""Writes a small store as this version keeps it: `python -m tests.integration.versions.write_dump`.

Run it once for each new revision of the tables. A dump that has been released is never written again.
"""

from datetime import datetime, timedelta, timezone
from pathlib import Path

from celery import Celery, chain
from celery.schedules import BaseSchedule, crontab, schedstate, solar

from celery_wheel import Wheel, cron, every, once
from celery_wheel.base.instants import to_us
from celery_wheel.runs.rules.endings import Ending
from celery_wheel.store import migrations
from celery_wheel.store.schema import runs
from celery_wheel.testing import Timeline
from celery_wheel.workflows.sql import lifecycle

START = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)
WRITTEN_AT = START + timedelta(minutes=90)


class Never(BaseSchedule):
    __module__ = "shop"

    def is_due(self, last_run_at):
        return schedstate(False, 86_400)

    def __repr__(self):
        return "<never>"


def make_app(**settings):
    app = Celery("shop", set_as_current=False)
    entries = {"custom": {"task": "work", "schedule": Never()}}
    app.conf.update(timezone="Europe/Paris", result_expires=None, beat_schedule=entries, **settings)

    @app.task(name="work", shared=False)
    def work(*args, **kwargs):
        pass

    return app


def fill(wheel, timeline):
    work, database = wheel.app.tasks["work"], wheel.context.store.databases[0]

    def end(id, state, error=None):
        """As if a worker had run it."""
        ending = Ending(id, state, to_us(timeline.now), error, result="42")
        with database.connect() as connection:
            connection.execute(runs.update().where(runs.c.id == id).values(state="running", pending=None))
            assert lifecycle.end(connection, database, [ending], ending.at_us)

    calendars = {
        "every": every(hours=1),
        "cron": cron("0 9 * * *", tz="Asia/Tokyo"),
        "crontab": crontab(minute=30, hour=7),
        "once": once(START + timedelta(hours=5)),
        "solar": solar("sunrise", 48.85, 2.35),
        "paused": every(minutes=5),
    }
    for name, calendar in calendars.items():
        wheel.schedules.put(name, "work", calendar, args=[name], retries=2)
    wheel.schedules.pause("paused", "Until the audit.")
    end(wheel.delay(work.s("done"), key="done").id, "succeeded")
    end(wheel.delay(work.s("broken"), key="broken").id, "failed", "ValueError: no")
    timeline.advance_to(WRITTEN_AT)

    wheel.delay(work.s("délai", at=START), after="1h", key="delay")
    wheel.delay(chain(work.s("chain"), work.s()), after="2h", key="chain")
    work.apply_async(["countdown"], countdown=3 * 3600)
    wheel.workflows.put(
        "flow", {"first": {"task": "work"}, "then": {"task": "work", "needs": ["first"], "shards": 2}}
    )
    end(wheel.workflows.start("flow", {"video": 7}, key="open").steps["first"].run_id, "succeeded")


def main():
    app = make_app()
    with Timeline(app, START) as timeline:
        wheel = Wheel(app)
        fill(wheel, timeline)
        with wheel.context.store.databases[0].connect() as connection:
            # A node's row names the host that it ran on.
            connection.exec_driver_sql("DELETE FROM celery_wheel_nodes")
            connection.exec_driver_sql("UPDATE celery_wheel_partitions SET owner = NULL")
            connection.exec_driver_sql("UPDATE celery_wheel_namespaces SET authority = NULL")
            lines = [f"{line}\n" for line in connection.connection.iterdump()]
    Path(__file__).with_name(f"{migrations.HEAD}.sql").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()

"""How each scheduler is given its entries. These run in a process of the contender's own."""

from itertools import islice


def in_wheel(app, entries):
    from celery_wheel import Wheel

    wheel = Wheel(app)
    while batch := list(islice(entries, 10_000)):
        wheel.schedules.put_many(batch)


def in_redbeat(app, entries):
    from redbeat import RedBeatSchedulerEntry

    for entry in entries:
        RedBeatSchedulerEntry(**entry, app=app).save()


def in_django(app, entries, by_save=False):
    import json

    from django.core.management import call_command
    from django.db import connection
    from django.utils.timezone import now
    from django_celery_beat.models import CrontabSchedule, PeriodicTask

    if PeriodicTask._meta.db_table not in connection.introspection.table_names():
        call_command("migrate", verbosity=0)
    rows = {}

    def row(schedule):
        (minute,), (hour,) = schedule.minute, schedule.hour
        if (minute, hour) not in rows:
            rows[minute, hour] = CrontabSchedule.objects.create(
                minute=minute, hour=hour, timezone=app.timezone
            )
        return rows[minute, hour]

    tasks = [
        PeriodicTask(
            name=entry["name"],
            task=entry["task"],
            args=json.dumps(entry["args"]),
            crontab=row(entry["schedule"]),
            last_run_at=now(),
        )
        for entry in entries
    ]
    if by_save:
        for task in tasks:
            task.save()
    else:
        PeriodicTask.objects.bulk_create(tasks, batch_size=1000)


def in_django_by_save(app, entries):
    """The documented way. `bulk_create` neither validates an entry nor tells a running scheduler of it."""
    in_django(app, entries, by_save=True)


def set_up_django(database):
    import django
    import pymysql
    from django.conf import settings

    pymysql.install_as_MySQLdb()
    settings.configure(
        INSTALLED_APPS=["django_celery_beat"],
        DATABASES={"default": {"ENGINE": "django.db.backends.mysql", "CONN_MAX_AGE": None, **database}},
        TIME_ZONE="UTC",
    )
    django.setup()

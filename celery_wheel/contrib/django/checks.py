"""Django system checks. They connect to nothing and load no task, since Celery runs them before importing any."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings as django_settings
from django.core.checks import Error, Warning

from celery_wheel.base.errors import ConfigError
from celery_wheel.compat import celery_apps
from celery_wheel.settings import read_settings
from celery_wheel.settings.zookeeper import split_ensemble


def check_settings(**_: object) -> list[Any]:
    """Return the errors and warnings about the settings of every Celery app."""
    apps = celery_apps.existing()
    problems = [problem for app in apps for problem in _problems_of(app)]
    ours = [name for name in dir(django_settings) if name.startswith("CELERY_WHEEL_")]
    if ours and not any(_reads(app, ours[0]) for app in apps):
        hint = (
            'Call app.config_from_object("django.conf:settings", namespace="CELERY"), '
            "and import the Celery app in the project's __init__.py."
        )
        problems.append(Warning(f"No Celery app reads {ours[0]}.", hint, id="celery_wheel.W001"))
    return problems


def _reads(app: Any, name: str) -> bool:
    return any(
        key in source for source in app.conf.maps for key in (name, name.lower().removeprefix("celery_"))
    )


def _problems_of(app: Any) -> Iterator[Any]:
    try:
        settings = read_settings(app)
        if settings.zookeeper:
            split_ensemble(settings.zookeeper)
        if not settings.url:
            return
        from celery_wheel.db.engine import parse_url

        parsed = [parse_url(url.get_secret_value()) for url in settings.url]
    except ConfigError as error:
        yield Error(str(error), id="celery_wheel.E001")
        return
    database = django_settings.DATABASES.get(settings.django_database, {})
    mode = database.get("OPTIONS", {}).get("transaction_mode") or "DEFERRED"
    is_a_file = settings.django_database and parsed[0].get_backend_name() == "sqlite" and not parsed[0].query
    if is_a_file and mode.upper() == "DEFERRED":
        yield Warning(
            "The scheduler writes to this SQLite file too, so a transaction that reads and then writes can fail "
            'with "database is locked".',
            f'Add "transaction_mode": "IMMEDIATE" to DATABASES[{settings.django_database!r}]["OPTIONS"].',
            id="celery_wheel.W003",
        )
    if str(scheduler := app.conf.beat_scheduler).startswith(("django", "redbeat")):
        yield Warning(
            f"CELERY_BEAT_SCHEDULER is {scheduler!r}, which sends none of celery_wheel's schedules and delays.",
            'Import its entries with `celery wheel import`, and set it to "celery_wheel:WheelScheduler".',
            id="celery_wheel.W002",
        )

"""The Django app, which switches celery_wheel on in each process and makes its tables."""

import re
from typing import Any

from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_migrate
from django.views.debug import SafeExceptionReporterFilter

from celery_wheel.api import Wheel
from celery_wheel.base.clock import Clock
from celery_wheel.compat import celery_apps
from celery_wheel.compat.django_tests import is_under_test
from celery_wheel.contrib.django.checks import check_settings
from celery_wheel.settings import Settings, read_settings

_SECRET = "WHEEL_(URL|ENGINE_OPTIONS|ZOOKEEPER_OPTIONS|CONNECTIONS)"


class WheelConfig(AppConfig):  # type: ignore[misc]
    """The configuration that Django loads for "celery_wheel" in `INSTALLED_APPS`."""

    name = "celery_wheel"
    verbose_name = "Celery wheel"

    def ready(self) -> None:
        celery_apps.for_each(Wheel)
        checks.register(check_settings, "celery_wheel")
        post_migrate.connect(_prepare_tables)
        # Django's error pages and mails show every setting, but for those that match this pattern.
        hidden = SafeExceptionReporterFilter.hidden_settings
        SafeExceptionReporterFilter.hidden_settings = re.compile(f"{hidden.pattern}|{_SECRET}", hidden.flags)


def _prepare_tables(app_config: Any, using: str, **details: object) -> None:
    """Make the tables after `migrate`, and empty them after the flush that ends a `TransactionTestCase`."""
    from django.apps import apps

    # The signal comes once for each app that has models, and this one has none.
    if app_config is not next(one for one in apps.get_app_configs() if one.models_module):
        return
    for app in celery_apps.existing():
        # Read afresh, since the test runner changes the database's name.
        settings = read_settings(app)
        if settings.django_database == using:
            _prepare(settings, was_flushed="plan" not in details)


def _prepare(settings: Settings, was_flushed: bool) -> None:
    from celery_wheel.db.store import Store
    from celery_wheel.store import schema

    store = Store([settings.url[0].get_secret_value()], settings, Clock())
    with store.databases[0].connect() as connection:
        if was_flushed and is_under_test():
            for table in set(schema.metadata.sorted_tables) - {schema.namespaces, schema.partitions}:
                connection.execute(table.delete())
    store.close()

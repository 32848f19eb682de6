"""A Django project around a `Project`'s Celery app. Django's settings are global, so it runs in processes."""

import textwrap

from sqlalchemy import make_url

from tests.support.waiting import PATIENT_CALLS

_ENGINES = {"sqlite": "sqlite3", "mysql": "mysql", "postgresql": "postgresql"}
_SETTINGS = """\
import pymysql

pymysql.install_as_MySQLdb()
globals().update({settings!r})
"""
_APP = """\
import django

app.config_from_object("django.conf:settings", namespace="CELERY")
django.setup()
from django.core.management import call_command
from django.db import connection, transaction
"""


def database_setting(url):
    url = make_url(url)
    return {
        "ENGINE": f"django.db.backends.{_ENGINES[url.get_backend_name()]}",
        "NAME": url.database,
        "USER": url.username or "",
        "PASSWORD": url.password or "",
        "HOST": url.host or "",
        "PORT": url.port or "",
    }


def write_django(project, url, source="", **settings):
    """Write the modules `conf` and `proj`. `source` runs once Django is set up."""
    if "CELERY_WHEEL_DJANGO_DATABASE" in settings:
        settings = {f"CELERY_{name.upper()}": value for name, value in PATIENT_CALLS.items()} | settings
    settings = {
        "DATABASES": {"default": database_setting(url)},
        "INSTALLED_APPS": ["django.contrib.contenttypes", "celery_wheel"],
        "SECRET_KEY": "for tests",
        "CELERY_BROKER_URL": "memory://",
        **settings,
    }
    (project.folder / "conf.py").write_text(_SETTINGS.format(settings=settings))
    project.env["DJANGO_SETTINGS_MODULE"] = "conf"
    project.write(_APP + textwrap.dedent(source))
    return project

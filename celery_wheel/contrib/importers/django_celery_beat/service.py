"""What a node runs for django-celery-beat. The node finds this module by its name."""

from collections.abc import Callable

from celery_wheel.base.process.service import Service
from celery_wheel.context import Context
from celery_wheel.contrib.importers.django_celery_beat.drift import DriftWatcher
from celery_wheel.contrib.importers.django_celery_beat.follower import Follower
from celery_wheel.db.database import Database


def services(context: Context, database: Database, is_active: Callable[[], bool]) -> list[Service]:
    """Make the services for one of our databases. They work only in the node that `is_active` in."""
    if context.settings.follow:
        return [Follower(context, database, is_active)]
    return [DriftWatcher(context, is_active)] if database.position == 0 else []

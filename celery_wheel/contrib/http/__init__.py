"""The built-in task that calls the outside services named in `wheel_connections`."""

from celery_wheel.contrib.http.errors import HttpError
from celery_wheel.contrib.http.task import register

__all__ = ["HttpError", "register"]

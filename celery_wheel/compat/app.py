"""Celery's current app."""

from typing import Any

from celery import current_app


def real_current_app() -> Any:
    """Return the app for which `celery.current_app` stands at this moment, and not the proxy."""
    return current_app._get_current_object()

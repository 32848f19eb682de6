"""For Django projects. Add "celery_wheel" to `INSTALLED_APPS`, and import `wheel` from here."""

from typing import cast

from celery.local import Proxy

from celery_wheel.api import Wheel
from celery_wheel.compat import celery_apps

__all__ = ["wheel"]


def _current_wheel() -> Wheel:
    app = celery_apps.current()
    if "django_wheel" not in vars(app):
        app.django_wheel = Wheel(app)
    return cast(Wheel, app.django_wheel)


wheel = cast(Wheel, Proxy(_current_wheel))
"""The `Wheel` of the project's Celery app. Like `shared_task`, it spares a module from importing that app."""

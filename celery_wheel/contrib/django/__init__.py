"""For Django projects. Add "celery_wheel" to `INSTALLED_APPS`, and import `wheel` from here."""

from typing import cast

from celery import current_app
from celery.local import Proxy

from celery_wheel.api import Wheel

__all__ = ["wheel"]


def _current_wheel() -> Wheel:
    app = current_app._get_current_object()
    if "django_wheel" not in vars(app):
        app.django_wheel = Wheel(app)
    return cast(Wheel, app.django_wheel)


wheel = cast(Wheel, Proxy(_current_wheel))
"""The `Wheel` of the project's Celery app. Like `shared_task`, it spares a module from importing that app."""

"""Where Django looks when `INSTALLED_APPS` has "celery_wheel"."""

from celery_wheel.contrib.django.apps import WheelConfig

__all__ = ["WheelConfig"]

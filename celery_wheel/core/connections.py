"""`wheel_connections`: the outside services that the HTTP task may call."""

from celery_wheel.core.validation import Model


class Connection(Model):
    base_url: str

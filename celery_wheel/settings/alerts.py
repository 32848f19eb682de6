"""`wheel_alerts`: where a node posts the runs that failed, or were lost, missed or overdue."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, SecretStr

from celery_wheel.base.errors import InvalidError
from celery_wheel.base.validation import Model, Seconds
from celery_wheel.settings.connections import Connection, connection_named
from celery_wheel.settings.urls import url_under


class Alerts(Model):
    """The destination of alerts, and the least time between two messages."""

    connection: str
    # The path of a chat's webhook is its password.
    path: SecretStr = SecretStr("")
    every: Annotated[Seconds, Field(gt=0, le=3600)] = 60

    def check_against(self, connections: Mapping[str, Connection]) -> None:
        """Raise `ValueError` unless the connection exists and the path lies under its base URL."""
        try:
            url_under(connection_named(connections, self.connection).base_url, self.path.get_secret_value())
        except InvalidError as error:
            raise ValueError(f"wheel_alerts.{error.field or 'path'}: {error}") from None

"""`wheel_alerts`: where a node posts the runs that failed, or were lost, missed or overdue."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, SecretStr

from celery_wheel.base.errors import InvalidError, suggest
from celery_wheel.base.validation import Model, Seconds
from celery_wheel.settings.connections import Connection
from celery_wheel.settings.urls import url_under


class Alerts(Model):
    """The destination of alerts, and the least time between two messages."""

    connection: str
    # The path of a chat's webhook is its password.
    path: SecretStr = SecretStr("")
    every: Annotated[Seconds, Field(gt=0, le=3600)] = 60

    def check_against(self, connections: Mapping[str, Connection]) -> None:
        """Raise `ValueError` unless the connection exists and the path lies under its base URL."""
        if self.connection not in connections:
            mend = suggest(self.connection, connections) or " Add it there."
            raise ValueError(
                f"wheel_alerts.connection: there is no connection {self.connection!r} in wheel_connections.{mend}"
            )
        try:
            url_under(connections[self.connection].base_url, self.path.get_secret_value())
        except InvalidError as error:
            raise ValueError(f"wheel_alerts.path: {error}") from None

"""Posts one alert to the connection that `wheel_alerts` names."""

import random
from typing import Any

from celery_wheel.base.errors import WheelError
from celery_wheel.contrib.http.attempt import attempt
from celery_wheel.contrib.http.errors import HttpError, TransientError
from celery_wheel.contrib.http.retries import retry_wait_s
from celery_wheel.monitor.alerts.poster import LONGEST_TRY_S, Refusal
from celery_wheel.settings import Settings
from celery_wheel.settings.connections import Call


def post(settings: Settings, body: dict[str, Any], retries: int) -> Refusal | None:
    """Make one try. Every failure is worth another, since a person can mend a wrong token or path."""
    assert settings.alerts is not None
    name, path = settings.alerts.connection, settings.alerts.path.get_secret_value()
    connection = settings.connections[name]
    # An alert that arrives twice is better than one that never does.
    changes = {"timeout": min(connection.timeout, LONGEST_TRY_S), "retry_unanswered_writes": True}
    call = Call(connection=name, method="POST", path=path, json=body)
    try:
        attempt(connection.model_copy(update=changes), call, body["id"], what=f"Connection {name!r}")
    except WheelError as error:
        asked_s = error.asked_s if isinstance(error, TransientError) else 0
        # The text of a refusal or a redirect may repeat the path, which can be a secret.
        status = error.status if isinstance(error, HttpError) else None
        why = f"Connection {name!r}: the answer was {status}." if status else str(error)
        return Refusal(why, retry_wait_s(connection, retries, asked_s, random.random()))
    return None

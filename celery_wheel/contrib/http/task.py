"""The Celery task: one attempt at a call, and a Celery retry when another is due."""

import random
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from celery_wheel.base.errors import ConfigError
from celery_wheel.contrib.http.errors import HttpError, TransientError
from celery_wheel.contrib.http.retries import retry_wait_s
from celery_wheel.settings import read_settings
from celery_wheel.settings.connections import HTTP_TASK, check_call

if TYPE_CHECKING:
    from celery import Celery, Task


def register(app: "Celery") -> None:
    """Add the task to `app`. This loads no configuration, and doing it twice changes nothing."""
    # Each connection has its own limit on retries, so Celery is given none.
    app.task(name=HTTP_TASK, bind=True, shared=False, max_retries=None)(http)


def http(
    self: "Task",
    connection: str,
    method: str = "GET",
    path: str = "",
    *,
    params: dict[str, Any] | None = None,
    headers: dict[str, str] | None = None,
    json: Any = None,
    form: dict[str, Any] | None = None,
    text: str | None = None,
    allow_statuses: list[int] | None = None,
) -> dict[str, Any]:
    """Call a service named in `wheel_connections`, and return its `status`, `headers` and `body`."""
    connections = read_settings(self.app).connections
    options = {"params": params, "headers": headers, "json": json, "form": form, "text": text}
    call = check_call(
        connections, (connection, method, path), {**options, "allow_statuses": allow_statuses or ()}
    )
    try:
        from celery_wheel.contrib.http.attempt import attempt
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"{HTTP_TASK} needs {error.name}. Install celery-wheel[http] on this worker."
        ) from None

    service, retries = connections[connection], self.request.retries
    try:
        return attempt(service, call, idempotency_key=self.request.id or str(uuid4()))
    except TransientError as error:
        failure = HttpError(f"{error} (attempt {retries + 1} of {service.retries + 1})", error.status)
        wait_s = retry_wait_s(service, retries, error.asked_s, random.random())
    if retries >= service.retries:
        raise failure
    raise self.retry(exc=failure, countdown=wait_s)

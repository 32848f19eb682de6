"""One attempt at a call: authenticate, send, follow redirects under the base URL, and judge the reply."""

import logging
import traceback
from typing import Any
from urllib.parse import quote, urldefrag, urljoin

import httpx

from celery_wheel.base.errors import WheelError
from celery_wheel.contrib.http.auth import auth_headers
from celery_wheel.contrib.http.errors import HttpError, TransientError
from celery_wheel.contrib.http.replies import Reply, body_of, refusal, result_of
from celery_wheel.contrib.http.secrets import Secrets
from celery_wheel.contrib.http.session import Session, open_session
from celery_wheel.settings.connections import Call, Connection
from celery_wheel.settings.urls import check_under, url_under

logger = logging.getLogger(__name__)

_MOST_REDIRECTS = 5


def attempt(
    connection: Connection, call: Call, idempotency_key: str, what: str | None = None
) -> dict[str, Any]:
    """Make one attempt at a call, which errors and logs call `what`, or else name by its path.

    Secrets exist only below this function. Nothing that it returns or raises holds one.
    """
    secrets = Secrets()
    what = what or f"{call.method} {call.path.partition('?')[0] or '/'} on connection {call.connection!r}"
    try:
        result = _attempt(connection, call, idempotency_key, secrets)
    except BaseException as error:
        if isinstance(error, WheelError):
            error.args = (f"{what}: {secrets.redact(str(error))}", *error.args[1:])
        # Error trackers report chained exceptions and the local variables of every frame.
        error.__context__ = error.__cause__ = None
        traceback.clear_frames(error.__traceback__)
        raise
    logger.debug("%s: the service answered %d.", what, result["status"])
    return result


def _attempt(connection: Connection, call: Call, idempotency_key: str, secrets: Secrets) -> dict[str, Any]:
    headers = {"user-agent": "celery-wheel"}
    if connection.idempotency_header:
        headers[connection.idempotency_header.lower()] = quote(idempotency_key)
    if call.text is not None:
        headers["content-type"] = "text/plain; charset=utf-8"
    headers |= connection.headers | (call.headers or {})

    with open_session(connection) as session:
        credentials = auth_headers(connection, secrets, session)
        reply = _ask(session, connection, call, headers | credentials)
        if reply.status == 401:
            renewed = auth_headers(connection, secrets, session, refused=credentials)
            if renewed != credentials:
                reply = _ask(session, connection, call, headers | renewed)
    if 200 <= reply.status < 300 or reply.status in call.allow_statuses:
        return result_of(reply, secrets)
    raise refusal("the service", reply, body_of(reply, secrets))


def _ask(session: Session, connection: Connection, call: Call, headers: dict[str, str]) -> Reply:
    session.has_sent = False
    try:
        return _follow(session, connection, call, headers)
    except TransientError as error:
        if session.has_sent and call.method in ("POST", "PATCH") and not connection.retry_unanswered_writes:
            raise HttpError(
                f"it may have taken effect, so it is not retried. If the service honours idempotency keys, "
                f"set retry_unanswered_writes on the connection. The cause: {error}"
            ) from None
        raise


def _follow(session: Session, connection: Connection, call: Call, headers: dict[str, str]) -> Reply:
    method, url = call.method, url_under(connection.base_url, call.path)
    if call.params:
        url += f"{'&' if '?' in url else '?'}{httpx.QueryParams(call.params)}"
    body = {"json": call.json_body, "data": call.form, "content": call.text}
    for _ in range(_MOST_REDIRECTS + 1):
        reply = session.send(method, url, headers, connection.max_response_bytes, **body)
        status, location = reply.status, reply.headers.get("location")
        if status not in (301, 302, 303, 307, 308) or status in call.allow_statuses or not location:
            return reply
        refused = f"the {status} redirect to {location.partition('?')[0]!r} was not followed"
        try:
            url = urldefrag(urljoin(url, location)).url
            check_under(connection.base_url, url)
        except ValueError as error:
            raise HttpError(f"{refused}: {error}", status) from None
        if status in (301, 302, 303) and method not in ("GET", "HEAD"):
            if status != 303:
                # Browsers go on with a GET, which would report success for a write that never happened.
                raise HttpError(
                    f"{refused}: it does not say whether the {method} took effect. "
                    f"Correct the path, or add {status} to allow_statuses.",
                    status,
                )
            method, body = "GET", {}
    raise HttpError(f"the service redirected more than {_MOST_REDIRECTS} times.", reply.status)

"""Turns what a service answered into a result or an error, with no secret in either."""

import json
import math
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from celery_wheel.base.secrets import REDACTED
from celery_wheel.contrib.http.errors import HttpError, TransientError
from celery_wheel.contrib.http.retries import is_transient, retry_after_s
from celery_wheel.contrib.http.secrets import Secrets

_KEPT_HEADERS = ("content-type", "etag", "last-modified", "link", "location", "retry-after", "x-request-id")
_DEEPEST = 64
_EXCERPT_CHARS = 300


@dataclass(frozen=True, repr=False)
class Reply:
    """What a service answered, not yet redacted.

    Header names are in lower case. `fault` says why the body could not be read.
    """

    status: int
    headers: dict[str, str]
    content: bytes
    charset: str | None
    fault: str | None


def result_of(reply: Reply, secrets: Secrets) -> dict[str, Any]:
    """Turn a reply into the task's result, with no secret in it."""
    if reply.fault:
        raise HttpError(f"the service answered {reply.status}, but its body {reply.fault}.")
    headers = {name: secrets.redact(reply.headers[name]) for name in _KEPT_HEADERS if name in reply.headers}
    return {"status": reply.status, "headers": headers, "body": body_of(reply, secrets)}


def refusal(who: str, reply: Reply, said: object) -> HttpError:
    """Return the error for a reply that is no success.

    `said` is already redacted, since cutting it short could leave the first half of a secret."""
    message = f"{who} answered {reply.status}"
    message += f": {json.dumps(said)[:_EXCERPT_CHARS]}" if said else "."
    if not is_transient(reply.status):
        return HttpError(message, reply.status)
    asked_s = retry_after_s(reply.headers.get("retry-after", ""), datetime.now(timezone.utc))
    return TransientError(message, reply.status, asked_s)


def body_of(reply: Reply, secrets: Secrets) -> Any:
    """Return a body as parsed JSON, or else as text, or None if it is empty or binary."""
    kind = reply.headers.get("content-type", "").partition(";")[0].strip().lower()
    errors = "replace" if kind.startswith("text/") or kind.endswith("json") else "strict"
    try:
        text = reply.content.decode(reply.charset or "utf-8", errors)
    except LookupError:
        text = reply.content.decode(errors="replace")
    except ValueError:
        return None
    if not text or "\0" in text:
        return None
    if kind.endswith(("/json", "+json")):
        with suppress(ValueError, RecursionError):
            return _plain(json.loads(text.removeprefix("\ufeff")), secrets, _DEEPEST)
    return secrets.redact(text)


def _plain(value: Any, secrets: Secrets, depth: int) -> Any:
    """Redact parsed JSON. Raises `ValueError` for what would not come back whole from a result backend."""
    if depth < 0 or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError
    match value:
        case {"__type__": _, "__value__": _}:  # kombu would decode this as one of its own types.
            raise ValueError
        case dict():
            return {secrets.redact(key): _plain(each, secrets, depth - 1) for key, each in value.items()}
        case list():
            return [_plain(each, secrets, depth - 1) for each in value]
        case str():
            return secrets.redact(value)
        case int() if secrets.redact(str(value)) == REDACTED:
            return REDACTED
    return value

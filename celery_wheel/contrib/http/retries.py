"""Whether a failed HTTP call is tried again, and how long it waits first."""

import re
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime

from celery_wheel.base.backoff import backoff_s
from celery_wheel.settings.connections import Connection


def is_transient(status: int) -> bool:
    """Whether a later attempt may get another status than this one."""
    return status == 429 or status >= 500


def retry_after_s(header: str, now: datetime) -> float:
    """Read Retry-After, as seconds or a date. One that is absent, unreadable or past asks for no wait."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return float(header)
    try:
        date = parsedate_to_datetime(header)
    except (ValueError, OverflowError):
        return 0
    return max(0, (date.replace(tzinfo=date.tzinfo or timezone.utc) - now).total_seconds())


def retry_wait_s(connection: Connection, retries: int, asked_s: float, spread: float) -> float:
    """Return the wait after so many retries: the backoff, or what the server asked for if that is longer.

    `spread`, from 0 to 1, keeps calls that failed together from coming back together.
    """
    wait_s = backoff_s(retries, connection.backoff, connection.max_backoff)
    return max(wait_s * (1 - spread / 2), min(asked_s, connection.max_retry_after))

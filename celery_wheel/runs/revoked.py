"""Tells whoever waits for a withdrawn task, be that a caller or a chord, that it will never run."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from celery.app.task import Context as TaskContext
from kombu.compression import decompress
from kombu.serialization import loads, prepare_accept_content
from sqlalchemy import Row

from celery_wheel.base.errors import BrokerError, InvalidError
from celery_wheel.base.instants import to_datetime
from celery_wheel.broker.message import Message
from celery_wheel.broker.publisher import Publisher
from celery_wheel.context import Context
from celery_wheel.runs.rules.states import UNSTARTED

logger = logging.getLogger(__name__)

_PLAIN_DATA = ("application/json", "application/x-msgpack", "application/x-yaml")


class Withdrawn(NamedTuple):
    """A cancelled run as it was before, and its message if no worker will ever see that."""

    row: Row[Any]
    message: bytes | None


def mark_revoked(context: Context, withdrawn: Sequence[Withdrawn]) -> None:
    for row, stored in withdrawn:
        if row.state not in UNSTARTED:
            continue
        task = context.app.tasks.get(row.task)
        keeps_errors = task is None or not task.ignore_result or task.store_errors_even_if_ignored
        try:
            member = _group_member(stored)
            is_readable = member is not None and member.content_type in _PLAIN_DATA
            request = _request_of(context.app, member) if member and is_readable else None
            (task or context.app).backend.mark_as_revoked(
                row.task_id or row.id, "revoked", request=request, store_result=keeps_errors
            )
            if member and not is_readable:
                _send_expired(context.app, member)
        except Exception as error:
            logger.warning("Run %s is cancelled, but the result backend was not told: %r", row.id, error)


def _group_member(stored: bytes | None) -> Message | None:
    with suppress(InvalidError):
        if stored and (message := Message.from_bytes(stored)).headers.get("group"):
            return message
    return None


def _request_of(app: Any, message: Message) -> TaskContext:
    """What a worker would make of it, which names its chord."""
    headers, body = message.headers, message.body
    if headers.get("compression"):
        body = decompress(body, headers["compression"])
    accepted = prepare_accept_content(app.conf.accept_content)
    _, _, embedded = loads(body, message.content_type, message.content_encoding, accept=accepted)
    return TaskContext(message.properties | headers | embedded)


def _send_expired(app: Any, message: Message) -> None:
    """Nothing from SQL is unpickled here. Any worker, ours or not, fails an expired task's chord and runs nothing."""
    # The broker must not know that it has expired, or it would drop it.
    notice = message._replace(eta_us=None, expires_us=None, ttl_ms=None)
    notice = notice.with_headers(eta=None, expires=to_datetime(0).isoformat())
    with closing(Publisher(app)) as publisher:
        if refusals := publisher.send([publisher.prepare([notice])]):
            raise BrokerError(refusals[0])

"""`wheel.cancel`, and Celery's `revoke` made to last."""

import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from celery.app.task import Context as TaskContext
from celery.utils.functional import maybe_list
from kombu.compression import decompress
from kombu.serialization import loads, prepare_accept_content
from sqlalchemy import Connection, Row

from celery_wheel.broker.message import Message
from celery_wheel.broker.publisher import Publisher
from celery_wheel.client.borrowing import within
from celery_wheel.client.context import Context
from celery_wheel.core.errors import BrokerError, InvalidError, StoreError, WheelError
from celery_wheel.core.identity import partition_of, partition_of_run
from celery_wheel.core.instants import to_datetime
from celery_wheel.core.runs import RUN_STATES, UNFINISHED, RunState
from celery_wheel.core.text import check_name, fit_name
from celery_wheel.store import delays, endings
from celery_wheel.store.database import Database

logger = logging.getLogger(__name__)

_UNSTARTED: tuple[RunState, ...] = ("waiting", "sending", "sent")
_PLAIN_DATA = ("application/json", "application/x-msgpack", "application/x-yaml")


class Withdrawn(NamedTuple):
    """A cancelled run as it was before, and its message if no worker will ever see that."""

    row: Row[Any]
    message: bytes | None


def cancel(context: Context, id: str | None, key: str | None, force: bool, given: Any) -> bool:
    if (id is None) == (key is None):
        raise InvalidError("cancel takes either an id or a key.", "id")
    name = check_name(key, "key") if id is None else check_name(id, "id")
    store, now_us = context.store, context.store.now_us()

    def work(connection: Connection, database: Database) -> tuple[bool, list[Withdrawn]]:
        if key is None:
            found = delays.named(connection, database, [name], RUN_STATES)
        else:
            holders = delays.holders(connection, database, [name], lock=True)
            found = list(holders.values()) or delays.last_with_key(connection, database, name)
        # A message in the broker may reach a worker without wheel_url, which would run it all the same.
        states: Sequence[RunState] = UNFINISHED if force else ("waiting",)
        if withdrawn := _withdraw(connection, database, found, states, now_us, "It was cancelled."):
            return True, withdrawn
        last = max(found, key=lambda row: row.created_us, default=None)
        if last is None or last.state != "cancelled":
            return False, []
        return force or (last.started_us is None and last.sent_us is None), []

    if given is not None:
        return within(given, store, work)[0]
    partition = partition_of_run(name) if key is None else None
    home = store.of_partition(partition_of(name) if partition is None else partition)
    # Only a run with both a key and a task id of the caller's choosing lives anywhere else.
    for database in (home, *(other for other in store.databases if other is not home and key is None)):
        is_cancelled, withdrawn = store.transact([database], work)[0]
        if is_cancelled:
            _mark_revoked(context, withdrawn)
            return True
    return False


def revoke(context: Context, task_ids: object) -> None:
    """As in Celery, a task that has begun goes on."""
    store, ids = context.store, [fit_name(id) or "" for id in maybe_list(task_ids) or ()]
    now_us = store.now_us()

    def work(connection: Connection, database: Database) -> list[Withdrawn]:
        found = delays.named(connection, database, ids, _UNSTARTED)
        return _withdraw(connection, database, found, _UNSTARTED, now_us, "The task was revoked.")

    failures = []
    for database in store.databases:
        try:
            _mark_revoked(context, store.transact([database], work)[0])
        except StoreError as error:
            failures.append(error)
    if failures:
        raise failures[0]


def try_to_revoke(context: Context, task_ids: object) -> None:
    try:
        revoke(context, task_ids)
    except WheelError as error:
        logger.warning("This revocation will last only if a worker receives it. %s", error)


def _withdraw(
    connection: Connection,
    database: Database,
    found: Sequence[Row[Any]],
    states: Sequence[RunState],
    now_us: int,
    why: str,
) -> list[Withdrawn]:
    ids = [row.id for row in found if row.state in UNFINISHED]
    ended = endings.end_runs(connection, database, ids, "cancelled", now_us, why, states)
    return [
        Withdrawn(row, delays.message_of(connection, row.id) if row.state == "waiting" else None)
        for row, _, _ in ended
    ]


def _mark_revoked(context: Context, withdrawn: Sequence[Withdrawn]) -> None:
    """So that whoever waits for the result hears of it, be that a caller or a chord."""
    for row, stored in withdrawn:
        if row.state not in _UNSTARTED:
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

"""`wheel.cancel`, and Celery's `revoke` made to last."""

import logging
from collections.abc import Sequence
from typing import Any

from celery.utils.functional import maybe_list
from sqlalchemy import Connection, Row

from celery_wheel.client.borrowing import within
from celery_wheel.client.context import Context
from celery_wheel.core.errors import InvalidError, WheelError
from celery_wheel.core.identity import partition_of, partition_of_run
from celery_wheel.core.runs import UNFINISHED, RunState
from celery_wheel.core.text import check_name, fit_name
from celery_wheel.store import delays, endings
from celery_wheel.store.database import Database

logger = logging.getLogger(__name__)

_UNSTARTED: tuple[RunState, ...] = ("waiting", "sending", "sent")


def cancel(context: Context, id: str | None, key: str | None, force: bool, given: Any) -> bool:
    if (id is None) == (key is None):
        raise InvalidError("cancel takes either an id or a key.", "id")
    name = check_name(key, "key") if id is None else check_name(id, "id")
    store, states = context.store, UNFINISHED if force else UNFINISHED[:1]
    now_us = store.now_us()

    def work(connection: Connection, database: Database) -> list[Row[Any]]:
        if key is None:
            found = delays.named(connection, database, [name], (*states, "cancelled"))
        else:
            found = list(delays.holders(connection, database, [name], lock=True).values())
        ids = [row.id for row in found]
        ended = endings.end_runs(connection, database, ids, "cancelled", now_us, "It was cancelled.", states)
        earlier = [row for row in found if row.state == "cancelled" and (force or row.sent_us is None)]
        return [one.row for one in ended] + earlier

    if given is not None:
        return bool(within(given, store, work))
    partition = partition_of_run(name) if key is None else None
    home = store.of_partition(partition_of(name) if partition is None else partition)
    # Only a run with both a key and a task id of the caller's choosing lives anywhere else.
    for database in (home, *(other for other in store.databases if other is not home and key is None)):
        if cancelled := store.transact([database], work)[0]:
            _mark_revoked(context, [row for row in cancelled if row.state in _UNSTARTED])
            return True
    return False


def revoke(context: Context, task_ids: object) -> None:
    """As in Celery, a task that has begun goes on."""
    store, ids = context.store, [fit_name(id) or "" for id in maybe_list(task_ids) or ()]
    now_us = store.now_us()

    def work(connection: Connection, database: Database) -> list[Row[Any]]:
        found = [row.id for row in delays.named(connection, database, ids, _UNSTARTED)]
        why = "The task was revoked."
        return [
            one.row
            for one in endings.end_runs(connection, database, found, "cancelled", now_us, why, _UNSTARTED)
        ]

    for database in store.databases:
        _mark_revoked(context, store.transact([database], work)[0])


def try_to_revoke(context: Context, task_ids: object) -> None:
    try:
        revoke(context, task_ids)
    except WheelError as error:
        logger.warning("This revocation will last only if a worker receives it. %s", error)


def _mark_revoked(context: Context, rows: Sequence[Row[Any]]) -> None:
    """So that whoever waits for the result hears of it."""
    for row in rows:
        task = context.app.tasks.get(row.task)
        if task is not None and task.ignore_result and not task.store_errors_even_if_ignored:
            continue
        try:
            (task or context.app).backend.mark_as_revoked(row.task_id or row.id, "revoked")
        except Exception as error:
            logger.warning("Run %s is cancelled, but the result backend was not told: %r", row.id, error)

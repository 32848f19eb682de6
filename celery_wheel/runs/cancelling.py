"""`wheel.cancel`, and Celery's `revoke` made to last."""

import logging
from collections.abc import Sequence
from typing import Any

from celery.utils.functional import maybe_list
from sqlalchemy import Connection, Row

from celery_wheel.base.errors import InvalidError, StoreError, WheelError
from celery_wheel.base.ids import partition_of, partition_of_run
from celery_wheel.base.text import check_name, fit_name
from celery_wheel.context import Context
from celery_wheel.db.borrowing import within
from celery_wheel.db.database import Database
from celery_wheel.runs.revoked import Withdrawn, mark_revoked
from celery_wheel.runs.rules.states import RUN_STATES, UNFINISHED, UNSTARTED, RunState
from celery_wheel.runs.sql import delays, endings

logger = logging.getLogger(__name__)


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
            mark_revoked(context, withdrawn)
            return True
    return False


def revoke(context: Context, task_ids: object) -> None:
    """As in Celery, a task that has begun goes on."""
    store, ids = context.store, [fit_name(id) or "" for id in maybe_list(task_ids) or ()]
    now_us = store.now_us()

    def work(connection: Connection, database: Database) -> list[Withdrawn]:
        found = delays.named(connection, database, ids, UNSTARTED)
        return _withdraw(connection, database, found, UNSTARTED, now_us, "The task was revoked.")

    failures = []
    for database in store.databases:
        try:
            mark_revoked(context, store.transact([database], work)[0])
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
        for row, _ in ended
    ]

"""Records what the broker did with committed runs. One that a worker has claimed meanwhile is left alone."""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import Connection, bindparam, update

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.text import fit_name
from celery_wheel.db.database import Database
from celery_wheel.runs.rules.moves import Move
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sending.messages import PackedRun
from celery_wheel.runs.sql.moves import MoveStatement
from celery_wheel.store.schema import runs

_LONGEST_RETRY_US = 900 * SECOND_US

_SAME_ATTEMPT = runs.c.attempt == bindparam("of_attempt")
_SEND = MoveStatement(Move.SEND, _SAME_ATTEMPT, next_check_us=None)
_SEND_UNTRACKED = MoveStatement(Move.SEND_UNTRACKED, _SAME_ATTEMPT, next_check_us=None)
_DEFER = MoveStatement(Move.DEFER, _SAME_ATTEMPT, runs.c.state == "sending")


def record_sent(connection: Connection, database: Database, sent: Iterable[PackedRun], sent_us: int) -> None:
    """Mark runs as sent, or as untracked where no worker will report. It needs no transaction."""
    alike = defaultdict(list)
    for run, _, task_id, queue, is_claimable in sent:
        alike[run.attempt, queue, is_claimable].append(run.id)
        if run.message is None and task_id not in (None, run.id):
            # A name that its column cannot hold would fail the record of the whole batch, for ever.
            connection.execute(update(runs).where(runs.c.id == run.id).values(task_id=fit_name(task_id)))
    for (attempt, queue, is_claimable), ids in alike.items():
        values = {"of_attempt": attempt, "sent_us": sent_us, "queue": fit_name(queue)}
        if is_claimable:
            _SEND.apply(connection, database, ids, **values)
        else:
            _SEND_UNTRACKED.apply(connection, database, ids, finished_us=sent_us, **values)


def record_deferred(
    connection: Connection, database: Database, run: RunRecord, error: str, now_us: int
) -> None:
    """Have a run that could not be sent tried again. The wait grows with its age, until it is sent or cancelled."""
    again_us = now_us + min(max((now_us - run.due_us) // 2, SECOND_US), _LONGEST_RETRY_US)
    _DEFER.apply(connection, database, [run.id], of_attempt=run.attempt, next_check_us=again_us, error=error)

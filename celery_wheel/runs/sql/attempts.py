"""Reads and extends the logs of runs' attempts."""

from collections import defaultdict
from collections.abc import Iterable

from sqlalchemy import Connection, bindparam, select

from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks, using
from celery_wheel.runs.rules.attempts import AttemptRecord, attempts_of, logged, read_log, write_log
from celery_wheel.runs.sql import rows
from celery_wheel.store.schema import runs

_WITH_LOG = using(rows.SELECT_SMALL.add_columns(runs.c.attempt_log), runs).where(rows.IS_LISTED)
_LOGS = (
    using(select(runs.c.id, runs.c.attempt_log), runs)
    .where(runs.c.id.in_(bindparam("ids")))
    .with_for_update()
)


def add(connection: Connection, news: Iterable[tuple[str, AttemptRecord]]) -> None:
    """Log attempts, each given with the id of its run. The caller must have locked those."""
    of_run = defaultdict[str, list[AttemptRecord]](list)
    for id, attempt in news:
        of_run[id].append(attempt)
    for some in chunks(sorted(of_run)):
        found = connection.execute(_LOGS, {"ids": some}).all()
        logs = [{"id": id, "attempt_log": write_log(logged(read_log(old), of_run[id]))} for id, old in found]
        update_rows(connection, runs, logs)


def read(connection: Connection, database: Database, id: str) -> list[AttemptRecord]:
    """Return the attempts of a run, or none if it is gone."""
    result = connection.execute(_WITH_LOG, {"ids": [id], "space": database.namespace}).freeze()
    found = rows.records(result())
    return attempts_of(found[0], read_log(result().one().attempt_log)) if found else []

"""The heartbeats of workers."""

from collections.abc import Collection
from functools import cache

from pydantic import TypeAdapter
from sqlalchemy import Connection, delete, insert, select, update

from celery_wheel.cluster.rules.workers import StoredWorker, WorkerStatus
from celery_wheel.db.database import Database
from celery_wheel.store.schema import namespaces, workers


@cache
def _status_codec() -> TypeAdapter[WorkerStatus]:
    return TypeAdapter(WorkerStatus)


def heartbeat(connection: Connection, database: Database, worker: StoredWorker) -> None:
    values = {name: getattr(worker, name) for name in ("started_us", "seen_us", "expires_us")}
    values["report"] = _status_codec().dump_json(worker.status, exclude_defaults=True).decode()
    own = update(workers).where(database.rows_of(workers), workers.c.id == worker.id)
    if not connection.execute(own, values).rowcount:
        connection.execute(insert(workers), {"namespace": database.namespace, "id": worker.id, **values})


def live(connection: Connection, database: Database, now_us: int) -> list[StoredWorker]:
    """Return the workers whose heartbeats outlast this time.

    A worker reports to every database, so any one of them has the whole list.
    """
    query = select(workers).where(database.rows_of(workers), workers.c.expires_us > now_us)
    return [
        StoredWorker(
            row.id, row.started_us, row.seen_us, row.expires_us, _status_codec().validate_json(row.report)
        )
        for row in connection.execute(query.order_by(workers.c.id))
    ]


def is_alive(connection: Connection, database: Database, id: str | None, now_us: int) -> bool:
    query = select(workers.c.expires_us).where(database.rows_of(workers), workers.c.id == id)
    return (connection.scalar(query) or 0) > now_us


def remove(connection: Connection, database: Database, ids: Collection[str]) -> None:
    connection.execute(delete(workers).where(database.rows_of(workers), workers.c.id.in_(ids)))


def note_possible_loss(connection: Connection, database: Database, now_us: int) -> None:
    """Record that a message which was sent before now may have been lost."""
    later = update(namespaces).where(database.rows_of(namespaces), namespaces.c.possible_loss_us < now_us)
    connection.execute(later.values(possible_loss_us=now_us))

"""Who owns each partition, and the fence that keeps a former owner out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, select, update

from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, using
from celery_wheel.store.schema import partitions

# Without the hint MariaDB reads every partition for a long list, and waits for those that others have locked.
_LOCK: Query = (
    using(select(partitions.c.partition, partitions.c.epoch, partitions.c.holds_version), partitions)
    .where(partitions.c.namespace == bindparam("namespace"), partitions.c.partition.in_(bindparam("some")))
    .order_by(partitions.c.partition)
    .with_for_update()
)


class Owner(NamedTuple):
    """A partition's node, and the epoch, which rises each time that the partition is taken."""

    node_id: str
    epoch: int


class Fenced(NamedTuple):
    """What a commit learns as it passes the fence."""

    # The partitions that another node has taken.
    lost: set[int]
    # None while there is no hold. It cannot change until the transaction ends.
    holds_version: int | None = None


def lock(connection: Connection, database: Database, some: Collection[int]) -> dict[int, int]:
    """Lock partitions and return their epochs, which cannot change until the transaction ends."""
    return {row.partition: row.epoch for row in _locked(connection, database, some)}


def fence(connection: Connection, database: Database, epochs: Mapping[int, int]) -> Fenced:
    """Lock partitions, and find those that another node has taken since they were taken at these epochs."""
    rows = _locked(connection, database, epochs)
    stored = {row.partition: row.epoch for row in rows}
    lost = {partition for partition, epoch in epochs.items() if stored.get(partition) != epoch}
    return Fenced(lost, rows[0].holds_version if rows else None)


def take(connection: Connection, database: Database, some: Collection[int], node_id: str) -> dict[int, int]:
    """Make a node the owner, and return the new epochs. It waits for any transaction of the former owner."""
    epochs = lock(connection, database, some)
    taken = update(partitions).where(database.rows_of(partitions), partitions.c.partition.in_(epochs))
    connection.execute(taken.values(owner=node_id, epoch=partitions.c.epoch + 1))
    return {partition: epoch + 1 for partition, epoch in epochs.items()}


def release(connection: Connection, database: Database, node_id: str) -> None:
    held = update(partitions).where(database.rows_of(partitions), partitions.c.owner == node_id)
    connection.execute(held.values(owner=None))


def owners(connection: Connection, database: Database) -> dict[int, Owner]:
    """Return the owner of each partition that has one."""
    query = select(partitions).where(database.rows_of(partitions), partitions.c.owner.is_not(None))
    return {row.partition: Owner(row.owner, row.epoch) for row in connection.execute(query)}


def were_ever_owned(connection: Connection, database: Database) -> bool:
    """Whether any node has ever worked on this namespace of the database."""
    owned = select(partitions.c.epoch).where(database.rows_of(partitions), partitions.c.epoch > 0)
    return connection.scalar(owned.limit(1)) is not None


def _locked(connection: Connection, database: Database, some: Collection[int]) -> Sequence[Row[Any]]:
    return connection.execute(_LOCK, {"namespace": database.namespace, "some": sorted(some)}).all()

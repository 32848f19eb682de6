"""Who owns each partition, and the fence that keeps a former owner out."""

from collections.abc import Collection, Mapping

from sqlalchemy import Connection, bindparam, select, text, update

from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import Query
from celery_wheel.store.schema import partitions

_LOCK: Query = (
    select(partitions.c.partition, partitions.c.epoch)
    .where(partitions.c.namespace == bindparam("namespace"), partitions.c.partition.in_(bindparam("some")))
    .order_by(partitions.c.partition)
    .with_for_update()
)
# PostgreSQL's own timeout does not end a session that fell silent halfway through sending a statement.
_END_SILENT_OWNERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid) "
    f"WHERE relation = '{partitions.name}'::regclass AND mode = 'RowShareLock' "
    "AND datname = current_database() AND usename = current_user AND wait_event_type = 'Client' "
    "AND state_change < clock_timestamp() - make_interval(secs => :patience_s)"
)


def evict_frozen(connection: Connection, database: Database) -> None:
    """Free the partitions that a frozen node has locked. MySQL does so by itself."""
    if connection.dialect.name == "postgresql":
        connection.execute(_END_SILENT_OWNERS, {"patience_s": database.patience_s})
        # One that has only just frozen is ended at the next try.
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = {round(database.patience_s * 1000)}")


def lock(connection: Connection, database: Database, some: Collection[int]) -> dict[int, int]:
    """Returns their epochs, which cannot change until the transaction ends."""
    return dict(connection.execute(_LOCK, {"namespace": database.namespace, "some": sorted(some)}).all())


def fence(connection: Connection, database: Database, epochs: Mapping[int, int]) -> set[int]:
    """Lock partitions, and return those that another node has taken since they were taken at these epochs."""
    stored = lock(connection, database, epochs)
    return {partition for partition, epoch in epochs.items() if stored.get(partition) != epoch}


def take(connection: Connection, database: Database, some: Collection[int], node_id: str) -> dict[int, int]:
    """Returns the new epochs. It waits for any transaction of the former owner."""
    epochs = lock(connection, database, some)
    taken = update(partitions).where(database.holds(partitions), partitions.c.partition.in_(epochs))
    connection.execute(taken.values(owner=node_id, epoch=partitions.c.epoch + 1))
    return {partition: epoch + 1 for partition, epoch in epochs.items()}


def release(connection: Connection, database: Database, node_id: str) -> None:
    held = update(partitions).where(database.holds(partitions), partitions.c.owner == node_id)
    connection.execute(held.values(owner=None))


def owners(connection: Connection, database: Database) -> dict[int, tuple[str, int]]:
    """The owner and epoch of each partition that has an owner."""
    query = select(partitions).where(database.holds(partitions), partitions.c.owner.is_not(None))
    return {row.partition: (row.owner, row.epoch) for row in connection.execute(query)}

"""The databases of `wheel_url`, as one whole."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar
from uuid import uuid4

from sqlalchemy import Connection, select

from celery_wheel.core.errors import ConfigError, StoreError
from celery_wheel.core.identity import PARTITIONS, partition_of
from celery_wheel.process.clock import Clock
from celery_wheel.settings import Settings
from celery_wheel.store import migrations
from celery_wheel.store.bulk import insert_many
from celery_wheel.store.database import Database, transaction
from celery_wheel.store.schema import namespaces, partitions

T = TypeVar("T")

CLIENT_PATIENCE_S = 60


class Store:
    """Partition `p` lives in database `p % len(databases)`."""

    def __init__(
        self, urls: Sequence[str], settings: Settings, clock: Clock, patience_s: float = CLIENT_PATIENCE_S
    ) -> None:
        self.clock = clock
        kind: Callable[..., Database] = Database
        if settings.django_database:
            from celery_wheel.store.django_database import DjangoDatabase

            kind = DjangoDatabase
        self.databases = [
            kind(url, settings, clock, position, patience_s, self._prepare)
            for position, url in enumerate(urls)
        ]
        self._id: str | None = None
        self._naming = threading.Lock()

    @property
    def id(self) -> str:
        """Names this namespace of this store. Run ids derive from it."""
        if self._id is None:
            self.now_us()
        assert self._id is not None
        return self._id

    def now_us(self) -> int:
        """The cluster's time, from the first database that answers."""
        *others, last = self.databases
        for database in others:
            try:
                return database.now_us()
            except StoreError:
                continue
        return last.now_us()

    def of_partition(self, partition: int) -> Database:
        return self.databases[partition % len(self.databases)]

    def of_name(self, name: str) -> Database:
        return self.of_partition(partition_of(name))

    def partitions_of(self, database: Database) -> range:
        return range(database.position, PARTITIONS, len(self.databases))

    def spread(self, items: Iterable[T], partition: Callable[[T], int]) -> dict[Database, list[T]]:
        shares = defaultdict(list)
        for item in items:
            shares[self.of_partition(partition(item))].append(item)
        return shares

    def gather(self, read: Callable[[Connection, Database], Iterable[T]]) -> list[T]:
        """What every database answers, in one list."""
        return [one for database in self.databases for one in database.execute(partial(_on, read, database))]

    def transact(self, some: Iterable[Database], work: Callable[[Connection, Database], T]) -> list[T]:
        """A transaction in each database. None commits until the work has succeeded in all."""

        def from_here(databases: list[Database]) -> list[T]:
            if not databases:
                return []
            first, *rest = databases
            return first.transact(lambda connection: [work(connection, first), *from_here(rest)])

        return from_here(sorted(some, key=lambda database: database.position))

    def close(self) -> None:
        for database in self.databases:
            database.close()

    def _prepare(self, database: Database, connection: Connection) -> None:
        migrations.upgrade(connection, database.label)
        query = select(namespaces).where(database.holds(namespaces))
        if (row := connection.execute(query).first()) is None:
            self._found(database, connection)
            row = connection.execute(query).one()
        if (row.position, row.databases) != (database.position, len(self.databases)):
            raise ConfigError(
                f"{database.label} is number {database.position + 1} of {len(self.databases)} in wheel_url, but "
                f"was filled as number {row.position + 1} of {row.databases}. Restore the list, and change it "
                "only with `celery wheel migrate --to`."
            )
        with self._naming:
            self._id = self._id or row.store_id
        if row.store_id != self._id:
            raise ConfigError(f"{database.label} belongs to another store than the rest of wheel_url.")

    def _found(self, database: Database, connection: Connection) -> None:
        if database.position > 0:
            self.databases[0].execute(lambda _: None)
        namespace = database.namespace
        row = (namespace, self._id or str(uuid4()), database.position, len(self.databases))
        with transaction(connection):
            insert_many(connection, namespaces, ("namespace", "store_id", "position", "databases"), [row])
            owned = [(namespace, partition) for partition in self.partitions_of(database)]
            insert_many(connection, partitions, ("namespace", "partition"), owned)


def _on(work: Callable[[Connection, Database], T], database: Database, connection: Connection) -> T:
    return work(connection, database)

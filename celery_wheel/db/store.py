"""The databases of `wheel_url`, as one whole."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar

from sqlalchemy import Connection

from celery_wheel.base.clock import Clock
from celery_wheel.base.errors import ConfigError, StoreError
from celery_wheel.base.ids import partition_of
from celery_wheel.db import placement
from celery_wheel.db.database import CLOCK_STALE_S, Database, SqlFunction
from celery_wheel.db.watchdog import in_background
from celery_wheel.settings import Settings
from celery_wheel.store import migrations

T = TypeVar("T")
P = ParamSpec("P")

# How long the server lets any process but a node be silent in a transaction.
CLIENT_PATIENCE_S = 60
# When any database can answer, the next is asked after this long.
_SILENT_S = 1


class Store:
    """The databases that hold one namespace. Partition `p` lives in database `p % len(databases)`."""

    def __init__(
        self, urls: Sequence[str], settings: Settings, clock: Clock, patience_s: float = CLIENT_PATIENCE_S
    ) -> None:
        self.clock = clock
        kind: Callable[..., Database] = Database
        if settings.django_database:
            from celery_wheel.db.django_database import DjangoDatabase

            kind = DjangoDatabase
        self.databases = [
            kind(url, settings, clock, position, patience_s, self._prepare, self._confirm)
            for position, url in enumerate(urls)
        ]
        placement.check_list(self.databases, "wheel_url")
        self._id: str | None = None
        self._naming = threading.Lock()

    @property
    def id(self) -> str:
        """The random name of this namespace of this store. Run ids derive from it."""
        if self._id is None:
            self._ask_any(lambda database: database.execute(lambda _: None))
        assert self._id is not None
        return self._id

    @property
    def known_id(self) -> str | None:
        """The same as `id`, but it asks no database, and so is None until one has been reached."""
        return self._id

    def now_us(self) -> int:
        """Return the cluster's time, from the first database that answers."""
        if self.clock.age_s > CLOCK_STALE_S:
            return self._ask_any(lambda database: database.now_us())
        return self.clock.now_us()

    def of_partition(self, partition: int) -> Database:
        """Return the database that holds a partition."""
        return self.databases[partition % len(self.databases)]

    def of_name(self, name: str) -> Database:
        """Return the database that holds the schedule or key of this name."""
        return self.of_partition(partition_of(name))

    def partitions_of(self, database: Database) -> range:
        """Return the partitions that a database holds."""
        return placement.share_of(database.position, len(self.databases))

    def spread(self, items: Iterable[T], partition: Callable[[T], int]) -> dict[Database, list[T]]:
        """Group items by the database that holds each one's partition."""
        shares = defaultdict(list)
        for item in items:
            shares[self.of_partition(partition(item))].append(item)
        return shares

    def gather(self, read: SqlFunction[P, Iterable[T]], /, *args: P.args, **keywords: P.kwargs) -> list[T]:
        """Call `read` on every database as `Database.call` does, and return all that they answer in one list."""
        return [one for database in self.databases for one in database.call(read, *args, **keywords)]

    def transact(self, some: Iterable[Database], work: Callable[[Connection, Database], T]) -> list[T]:
        """Run `work` in a transaction in each of `some`. None commits until the work has succeeded in all."""

        def from_here(databases: list[Database], begun: dict[Database, Connection]) -> list[T]:
            if not databases:
                # While the later ones worked, an earlier one may have failed, or ended its idle session.
                for database, connection in list(begun.items())[:-1]:
                    with database.translated_errors():
                        connection.exec_driver_sql("SELECT 1").close()
                return []
            first, *rest = databases

            def in_first(connection: Connection) -> list[T]:
                result = work(connection, first)
                if rest:
                    # This sends any write that is held back, so that locks are taken in the order of the list.
                    connection.exec_driver_sql("SELECT 1").close()
                return [result, *from_here(rest, {**begun, first: connection})]

            return first.transact(in_first)

        return from_here(sorted(some, key=lambda database: database.position), {})

    def close(self) -> None:
        """Close the idle connections of every database."""
        for database in self.databases:
            database.close()

    def _prepare(self, database: Database, connection: Connection) -> None:
        migrations.upgrade(connection, database.label)
        place = placement.read(connection, database)
        if place is None or place.state == "founding":
            place = placement.create(self.databases, database, connection)
        with self._naming:
            placement.check(place, database, len(self.databases), self._id or place.store_id)
            self._id = place.store_id

    def _confirm(self, database: Database, connection: Connection) -> bool:
        # To a process that is under way this is an outage, in which a write may or may not have been committed.
        asked_us = self.clock.local_us()
        if (place := placement.read(connection, database)) is None:
            raise StoreError(f"{database.label} has been emptied. Restore its backup.")
        try:
            placement.check(place, database, len(self.databases), self.id)
        except ConfigError as error:
            raise StoreError(str(error)) from None
        database.observe_clock(place.now_us, asked_us)
        return not place.is_read_only

    def _ask_any(self, ask: Callable[[Database], T]) -> T:
        """Ask each database in turn until one answers, without waiting out one that is silent."""
        if len(self.databases) == 1:
            return ask(self.databases[0])
        answers: list[Future[T]] = []
        for database in self.databases:
            # With the caller's context, which says whether it is to fail fast.
            answers.append(answer := in_background(partial(copy_context().run, ask, database)))
            with suppress(StoreError, futures.TimeoutError):
                return answer.result(_SILENT_S)
        for answer in futures.as_completed(answers):
            with suppress(StoreError):
                return answer.result()
        return answers[0].result()

"""One SQL database, as one namespace sees it."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, Table, select
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.sql import ColumnElement

from celery_wheel.base.clock import Clock
from celery_wheel.base.errors import StoreError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.engine import (
    ANSWER_TIMEOUT_S,
    DatabaseNow,
    label_of,
    open_engine,
    parse_url,
    session_statements,
)
from celery_wheel.db.forking import between_forks
from celery_wheel.settings import Settings

T = TypeVar("T")

_DEADLOCKS = {1213, "40001", "40P01"}
_DEADLOCK_TRIES = 8
CLOCK_STALE_S = 30
# How long a process trusts that the data is not being moved. A move waits for longer before it copies.
LEASE_S = 3.0


class Database:
    """Opens nothing until it is used, and is safe across fork. Every failure becomes a `StoreError`."""

    def __init__(
        self,
        url: str,
        settings: Settings,
        clock: Clock,
        position: int,
        patience_s: float,
        prepare: "Callable[[Database, Connection], None]",
        confirm: "Callable[[Database, Connection], None]",
    ) -> None:
        self.url = parse_url(url)
        self.label = label_of(self.url)
        self.namespace = settings.namespace
        self.clock = clock
        self.position = position
        self.patience_s = patience_s
        self._engine = open_engine(self.url, settings.engine_options, clock.host_us, patience_s)
        self._prepare, self._confirm = prepare, confirm
        self._confirmed_us = 0
        self._prepared = False
        self._preparing = threading.RLock()
        self._pid = os.getpid()

    @property
    def engine(self) -> Engine:
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._engine.dispose(close=False)
            self._preparing = threading.RLock()
        return self._engine

    @property
    def joins_caller(self) -> bool:
        """Whether a write made now would be undone with a transaction that the calling thread has open."""
        return False

    def holds(self, table: Table) -> ColumnElement[bool]:
        """The condition that every statement carries."""
        return table.c.namespace == self.namespace

    @contextmanager
    def connect_as_it_is(self) -> Iterator[Connection]:
        with self.translated_errors(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Each statement commits by itself. The first use brings the tables up to date."""
        with self.translated_errors(), between_forks(self._engine), self.engine.connect() as connection:
            if not self._prepared:
                with self._preparing:
                    if not self._prepared:
                        self._first_use(connection)
            self._renew_lease(connection)
            yield connection
            # Only work that ended within a lease, or before a new one, is sure to be seen by a move.
            self._renew_lease(connection)

    def confirm_place(self) -> None:
        """Call this after a write on a connection that is not ours. It raises if a move might miss the write."""
        if not self._prepared or not self._has_lease():
            with Database.connect(self):
                pass

    def _has_lease(self) -> bool:
        return self.clock.local_us() - self._confirmed_us < LEASE_S * SECOND_US

    def _renew_lease(self, connection: Connection) -> None:
        if not self._has_lease():
            asked_us = self.clock.local_us()
            self._confirm(self, connection)
            self._confirmed_us = asked_us

    def _first_use(self, connection: Connection) -> None:
        def wait_for_us(patience_s: float) -> None:
            for statement in session_statements(connection.dialect.name, patience_s):
                connection.exec_driver_sql(statement)

        self._confirmed_us = self.clock.local_us()
        try:
            # Loading the migrations can keep a busy host silent for longer than a node is given.
            wait_for_us(ANSWER_TIMEOUT_S)
            self._prepare(self, connection)
            wait_for_us(self.patience_s)
        except BaseException:
            connection.invalidate()
            raise
        self.read_clock(connection)
        self._prepared = True

    def execute(self, work: Callable[[Connection], T]) -> T:
        """Run statements that each commit by themselves. After a deadlock, `work` is called again."""
        for tries in count(1):
            with self.connect() as connection:
                try:
                    return work(connection)
                except DBAPIError as error:
                    if tries == _DEADLOCK_TRIES or _code_of(error) not in _DEADLOCKS:
                        raise
            time.sleep(random.uniform(0, 0.005 * tries))
        raise AssertionError

    def transact(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in one transaction. After a deadlock it is called again, so it must do nothing but SQL."""

        def in_transaction(connection: Connection) -> T:
            with transaction(connection):
                return work(connection)

        return self.execute(in_transaction)

    def now_us(self) -> int:
        if self.clock.age_s > CLOCK_STALE_S:
            self.execute(self.read_clock)
        return self.clock.now_us()

    def read_clock(self, connection: Connection) -> int:
        asked_us = self.clock.local_us()
        database_us = connection.scalars(select(DatabaseNow())).one()
        self.observe_clock(database_us, asked_us)
        return database_us

    def skew_us(self, connection: Connection) -> int:
        """How far this host's clock is ahead of the database's."""
        return self.clock.host_us() - connection.scalars(select(DatabaseNow())).one()

    def observe_clock(self, database_us: int, asked_us: int) -> None:
        # The first database keeps the cluster's time. The others stand in only while it is silent.
        if self.position == 0 or self.clock.age_s > CLOCK_STALE_S:
            self.clock.observe(database_us, asked_us)

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        try:
            yield
        except SQLAlchemyError as error:
            cause = " ".join(str(getattr(error, "orig", None) or error).split())
            raise StoreError(f"The database {self.label} failed: {cause}") from None


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    try:
        # SQLite has no row locks, so a transaction takes its one write lock at the start.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.dialect.name == "sqlite" else "BEGIN")
        yield
        connection.exec_driver_sql("COMMIT")
    except BaseException:
        _roll_back(connection)
        raise


def _roll_back(connection: Connection) -> None:
    with suppress(SQLAlchemyError):
        connection.exec_driver_sql("ROLLBACK")
        return
    # Whatever state it is in, it must not return to the pool.
    connection.invalidate()


def _code_of(error: DBAPIError) -> Any:
    arguments = error.orig.args if error.orig else ()
    return (
        arguments[0] if arguments and isinstance(arguments[0], int) else getattr(error.orig, "sqlstate", None)
    )

"""One SQL database, as one namespace sees it."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, Engine, Table, select, update
from sqlalchemy.exc import DBAPIError, SQLAlchemyError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError
from sqlalchemy.sql import ColumnElement

from celery_wheel.base.clock import Clock
from celery_wheel.base.errors import StoreError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.breaker import Breaker, unlimited
from celery_wheel.db.drivers import driver_of
from celery_wheel.db.engine import label_of, open_engine, parse_url, set_patience
from celery_wheel.db.failures import Failure, failure_of, store_error
from celery_wheel.db.forking import between_forks
from celery_wheel.db.functions import DatabaseNow
from celery_wheel.db.pooling import PoolGuard
from celery_wheel.db.watchdog import TICK_S, Watchdog, in_background
from celery_wheel.settings import Settings
from celery_wheel.store.schema import runs
from celery_wheel.store.transactions import ANSWER_TIMEOUT_S, transaction

T = TypeVar("T")
P = ParamSpec("P")
# The shape of most functions in the `sql` modules.
SqlFunction = Callable[Concatenate[Connection, "Database", P], T]

# How often work is tried in all, by how it failed.
_TRIES = {Failure.DEADLOCK: 8, Failure.READ_ONLY: 2}
CLOCK_STALE_S = 30


class _TryAgainError(Exception):
    """Leaves `connect` after a failure that `execute` will retry."""


class Database:
    """One database of the store. It opens nothing until it is used, and is safe across fork.

    Every failure becomes a `StoreError`. `prepare` is called at the first use. `confirm` is called to renew the
    lease: it raises if the data is no longer here, and otherwise says whether the server takes writes.
    """

    def __init__(
        self,
        url: str,
        settings: Settings,
        clock: Clock,
        position: int,
        patience_s: float,
        prepare: "Callable[[Database, Connection], None]",
        confirm: "Callable[[Database, Connection], bool]",
    ) -> None:
        self.url = parse_url(url)
        self.label = label_of(self.url)
        self.namespace = settings.namespace
        self.clock = clock
        self.position = position
        self.patience_s = patience_s
        # How long it trusts that the data is not being moved. A move waits for longer before it copies.
        self.lease_s = 3.0
        self._breaker = Breaker(self.label, settings.database_timeout, self._probe)
        options = dict(settings.engine_options)
        self._pool_timeout_s = options.get("pool_timeout") or ANSWER_TIMEOUT_S
        if "poolclass" not in options:
            # A full pool is waited for a tick at a time, as a silent server is.
            options["pool_timeout"] = TICK_S
        self._engine = open_engine(self.url, options, clock.host_us, patience_s, self._breaker)
        self._pool = PoolGuard(self._engine, patience_s)
        self._prepare, self._confirm = prepare, confirm
        self._confirmed_us = 0
        self._prepared = False
        self._preparing = threading.RLock()
        self._pid = os.getpid()

    @property
    def engine(self) -> Engine:
        """The engine of this process. A forked one leaves its parent's connections alone."""
        if self._pid != os.getpid():
            self._pid = os.getpid()
            self._engine.dispose(close=False)
            self._preparing = threading.RLock()
            self._breaker.reset()
        return self._engine

    @property
    def joins_caller(self) -> bool:
        """Whether a write made now would be undone with a transaction that the calling thread has open."""
        return False

    def rows_of(self, table: Table) -> ColumnElement[bool]:
        """Return the condition that a row is of this namespace, which every statement carries."""
        return table.c.namespace == self.namespace

    @contextmanager
    def connect_as_it_is(self) -> Iterator[Connection]:
        """Lend a connection, without making the tables or checking that the data is here."""
        with self.translated_errors(), self._take_from_pool() as connection:
            yield connection

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Lend a connection on which each statement commits by itself. The first use brings the tables up to date."""
        engine = self.engine
        self._breaker.check()
        with (
            self.translated_errors(),
            between_forks(engine),
            self._check_out() as connection,
            self._limiting_sqlite(connection),
        ):
            yield connection
            # Only work that ended within a lease, or before a new one, is sure to be seen by a move.
            self._renew_lease(connection)

    @contextmanager
    def aside(self) -> Iterator[Connection | None]:
        """Lend a connection that is outside any transaction of the caller's, or None if there can be none."""
        with Database.connect(self) as connection:
            yield connection

    def execute(self, work: Callable[[Connection], T]) -> T:
        """Run statements that each commit by themselves. After a deadlock or a fail-over, `work` is called again."""
        for tries in count(1):
            with suppress(_TryAgainError), self.connect() as connection:
                try:
                    return work(connection)
                except DBAPIError as error:
                    if tries >= _TRIES.get(self._learn_from(error), 1):
                        raise
                    raise _TryAgainError from None
            time.sleep(random.uniform(0, 0.005 * tries))
        raise AssertionError

    def transact(self, work: Callable[[Connection], T]) -> T:
        """Run `work` in one transaction. It may be called again, as in `execute`, so it must do nothing but SQL."""

        def in_transaction(connection: Connection) -> T:
            with transaction(connection):
                return work(connection)

        return self.execute(in_transaction)

    def call(self, work: SqlFunction[P, T], /, *args: P.args, **keywords: P.kwargs) -> T:
        """Call `work` with a connection, this database and these arguments, by way of `execute`."""
        return self.execute(lambda connection: work(connection, self, *args, **keywords))

    def call_in_transaction(self, work: SqlFunction[P, T], /, *args: P.args, **keywords: P.kwargs) -> T:
        """Call `work` as `call` does, but by way of `transact`."""
        return self.transact(lambda connection: work(connection, self, *args, **keywords))

    def on_commit(self, callback: Callable[[], object]) -> None:
        """Call `callback` once what the calling thread has written is committed, which here it already is."""
        callback()

    def confirm_place(self) -> None:
        """Raise if a move might miss a write that was just made on a connection that is not ours."""
        if not self._prepared or not self._has_lease():
            with Database.connect(self):
                pass

    def try_writing(self, connection: Connection) -> None:
        """Change no row, but wait or fail as a write would."""
        connection.execute(update(runs).where(runs.c.id == "").values(attempt=0))

    def now_us(self) -> int:
        """Return the cluster's time. The database is asked only if it has not been for a while."""
        if self.clock.age_s > CLOCK_STALE_S:
            # Renewing the lease reads the clock too, so this is seldom a trip of its own.
            self.execute(lambda sql: self.clock.age_s > CLOCK_STALE_S and self.read_clock(sql))
        return self.clock.now_us()

    def read_clock(self, connection: Connection) -> int:
        """Ask the database for its time, and set our clock by it."""
        asked_us = self.clock.local_us()
        database_us = connection.scalars(select(DatabaseNow())).one()
        self.observe_clock(database_us, asked_us)
        return database_us

    def skew_us(self, connection: Connection) -> int:
        """Return how far this host's clock is ahead of the database's."""
        return self.clock.host_us() - connection.scalars(select(DatabaseNow())).one()

    def observe_clock(self, database_us: int, asked_us: int) -> None:
        """Set our clock by an answer that has just come. The first database leads, and others stand in for it."""
        if self.position == 0 or self.clock.age_s > CLOCK_STALE_S:
            self.clock.observe(database_us, asked_us)

    def close(self) -> None:
        """Close the idle connections, and stop probing. It may be used again afterwards."""
        self.engine.dispose()
        self._breaker.reset()

    @contextmanager
    def translated_errors(self) -> Iterator[None]:
        """Turn SQLAlchemy's errors into a `StoreError` that shows no password and no value."""
        try:
            yield
        except SQLAlchemyError as error:
            self._learn_from(error)
            raise store_error(self.label, error) from None

    def _learn_from(self, error: SQLAlchemyError) -> Failure:
        if (failure := failure_of(error)) is Failure.READ_ONLY:
            self._pool.discard_all()
        return failure

    def _check_out(self) -> Connection:
        """Take a connection, or a second one if renewing the lease shows the first to be dead or read-only."""
        if not self._prepared:
            self._await_first_use()
        for is_last in (False, True):
            with ExitStack() as unless_chosen:
                connection = unless_chosen.enter_context(self._take_from_pool())
                try:
                    if self._renew_lease(connection) or is_last:
                        unless_chosen.pop_all()
                        return connection
                except DBAPIError as error:
                    if is_last or not error.connection_invalidated:
                        raise
        raise AssertionError

    def _take_from_pool(self) -> Connection:
        """Take a connection. While all are in use, a caller with a fallback waits only for its timeout."""
        until_s = time.monotonic() + self._pool_timeout_s
        while True:
            with suppress(PoolTimeoutError):
                return self.engine.connect()
            self._breaker.check()
            if time.monotonic() >= until_s or self._breaker.spend(TICK_S):
                raise StoreError(
                    f"The database {self.label} failed: all of this process's connections are in use."
                )

    def _has_lease(self) -> bool:
        return self.clock.local_us() - self._confirmed_us < self.lease_s * SECOND_US

    def _renew_lease(self, connection: Connection) -> bool:
        """Confirm that the data is here, unless that was done lately. Returns False if the server is read-only."""
        if self._has_lease():
            return True
        asked_us = self.clock.local_us()
        is_writable = self._confirm(self, connection)
        self._confirmed_us = asked_us
        if not is_writable:
            # A process that only reads would otherwise stay with a former primary for ever.
            self._pool.discard_all()
        return is_writable

    def _await_first_use(self) -> None:
        """Prepare the database. A migration is never broken off, but a caller with a fallback stops waiting."""
        if budget := self._breaker.budget:
            self._take_from_pool().close()
        if not (budget and budget.has_fallback):
            with unlimited():
                self._first_use()
            return
        try:
            Watchdog(self._breaker, ANSWER_TIMEOUT_S, lambda: True).wait_for(in_background(self._first_use))
        except TimeoutError as error:
            raise StoreError(f"The database {self.label} is not ready: {error}") from None

    def _first_use(self) -> None:
        with between_forks(self._engine), self._preparing:
            if self._prepared:
                return
            with self._take_from_pool() as connection:
                self._confirmed_us = self.clock.local_us()
                try:
                    # Loading the migrations can keep a busy host silent for longer than a node is given.
                    set_patience(connection, ANSWER_TIMEOUT_S)
                    driver_of(connection.dialect.name).refuse_if_unfit(connection, self.label)
                    self._prepare(self, connection)
                    set_patience(connection, self.patience_s)
                except BaseException:
                    connection.invalidate()
                    raise
                self.read_clock(connection)
            self._prepared = True

    @contextmanager
    def _limiting_sqlite(self, connection: Connection) -> Iterator[None]:
        """Hold a caller with a fallback to its timeout. SQLite waits for a lock where no watchdog sees it."""
        budget, timeout_s = self._breaker.budget, self._breaker.timeout_s
        if not (budget and budget.has_fallback and timeout_s and connection.dialect.name == "sqlite"):
            yield
            return
        raw: Any = connection.connection.dbapi_connection
        (usual_ms,) = raw.execute("PRAGMA busy_timeout").fetchone()
        raw.execute(f"PRAGMA busy_timeout = {round(timeout_s * 1000)}").close()
        try:
            yield
        except DBAPIError as error:
            if failure_of(error) is Failure.FILE_LOCKED:
                self._breaker.trip(f"it was locked for {timeout_s:g} s", is_silent=False)
            raise
        finally:
            if not connection.invalidated:
                raw.execute(f"PRAGMA busy_timeout = {usual_ms}").close()

    def _probe(self) -> None:
        """Raise unless the database takes a write in well under the time that a caller gives it."""
        with Database.connect(self) as connection:
            began_s = time.monotonic()
            self.try_writing(connection)
            if time.monotonic() - began_s > (self._breaker.timeout_s or 0) / 4:
                raise StoreError(f"The database {self.label} is slow.")

"""Reads and locks runs in a transaction that may be a caller's own, without holding up anyone else.

A caller's transaction can stay open for any time, at any isolation level. Above READ COMMITTED, MySQL locks the
gaps of each index that it searches, and keeps the lock of each row that it looked at. So on a caller's connection
nothing is searched for, and only rows that are known to exist and to be waiting are locked, by their ids.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from sqlalchemy import Connection

from celery_wheel.base.errors import ConflictError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.sql import partitions
from celery_wheel.db.borrowing import within
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, using
from celery_wheel.db.store import Store
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql import rows
from celery_wheel.store.schema import runs
from celery_wheel.store.transactions import transaction

T = TypeVar("T")

# A node may take a run that is due this soon at any moment.
_SOON_US = 10 * SECOND_US
_WAITING = using(rows.SELECT_SMALL, runs).where(rows.IS_LISTED, runs.c.state == "waiting").order_by(runs.c.id)


@dataclass(frozen=True)
class Transaction:
    """A connection on which a call does its work, and whether the caller decides when that commits."""

    connection: Connection
    database: Database
    is_callers: bool = False

    @classmethod
    def on(cls, connection: Connection, database: Database) -> "Transaction":
        """Wrap a connection that `database` has lent, which is the caller's inside Django's `atomic()`."""
        return cls(connection, database, joins_open_transaction(database))

    @property
    def locks_gaps(self) -> bool:
        return self.connection.dialect.name in ("mysql", "mariadb")

    def look(self, query: Query, **values: Any) -> list[RunRecord]:
        """Search for runs, including those that this transaction has written, and lock nothing.

        For a caller on MySQL it also shows what others have not yet committed, so lock a run before relying on it.
        """
        with self.searching() as connection:
            return rows.records(connection.execute(query, values))

    @contextmanager
    def searching(self) -> Iterator[Connection]:
        """Lend the connection on which `look` searches. At least one statement must be run on it."""
        if self.is_callers and self.locks_gaps:
            with self._beside() as own:
                yield own or self.connection
        else:
            yield self.connection

    def lock_waiting(self, found: Sequence[RunRecord]) -> list[RunRecord]:
        """Lock those of some runs that are still waiting, and return them as they now stand."""
        connection, database = self.connection, self.database
        ids, locked = {run.id for run in found}, list[RunRecord]()
        until_us = database.clock.now_us() + _SOON_US
        soon = [run for run in found if (run.next_check_us or until_us) < until_us]
        if soon and self.is_callers and connection.dialect.name != "sqlite":
            # A run that a node took just before our lock would stay locked, and its worker could not claim it.
            # So the nodes are kept out of these partitions for the moment between the look and the lock.
            with self._beside() as own:
                if own is not None:
                    partitions.lock(own, database, {run.partition for run in soon})
                    seen = rows.by_ids(own if self.locks_gaps else connection, database, _WAITING, ids)
                    ids = {run.id for run in seen}
                    locked = rows.by_ids(
                        connection, database, _WAITING.with_for_update(skip_locked=True), ids
                    )
        rest = ids - {run.id for run in locked}
        return locked + rows.by_ids(connection, database, _WAITING.with_for_update(), rest)

    def wait_for_cancellers(self, ids: Sequence[str]) -> None:
        """Wait until the cancellation of these runs, which `look` has shown, is committed or undone."""
        with self.database.aside() as own:
            uncommitted = rows.by_ids(own, self.database, _WAITING, ids) if own else []
        rows.read(self.connection, self.database, [run.id for run in uncommitted], lock=True)

    @contextmanager
    def _beside(self) -> Iterator[Connection | None]:
        """Open a short transaction of our own. On MySQL it sees what the caller has written."""
        with self.database.aside() as own:
            if own is None:
                yield None
                return
            if self.locks_gaps:
                own.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
            with transaction(own):
                yield own


def joins_open_transaction(database: Database) -> bool:
    """Whether a write now would join a caller's transaction that nodes and workers run beside.

    The transaction of a Django test is not one. It never commits, so nothing may be left until then.
    """
    if not database.joins_caller:
        return False
    with database.aside() as own:
        return own is not None


def refuse_in_open_transaction(store: Store, what: str) -> None:
    """Raise `ConflictError` inside Django's `atomic()`, for a change that must commit by itself."""
    if any(map(joins_open_transaction, store.databases)):
        raise ConflictError(
            f"{what} takes effect at once, so it cannot be part of an open transaction. "
            "Call it outside atomic(), or from transaction.on_commit."
        )


def in_callers(given: Any, store: Store, work: Callable[[Transaction], T]) -> T:
    """Run `work` on the SQLAlchemy connection or session that a caller gave."""
    return within(given, store, lambda connection, database: work(Transaction(connection, database, True)))

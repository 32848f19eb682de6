"""A store in one of Django's databases, which takes part in the calling thread's `transaction.atomic()`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

from django import db
from sqlalchemy import Connection, Engine, NullPool, create_engine

from celery_wheel.base.clock import Clock
from celery_wheel.base.errors import StoreError
from celery_wheel.compat.django_tests import is_under_test
from celery_wheel.db.database import Database
from celery_wheel.settings import Settings

T = TypeVar("T")

# By the driver that Django uses. It prefers psycopg to psycopg2, and our own connections need that installed.
_DIALECTS: dict[str, tuple[str, dict[str, Any]]] = {
    "sqlite3": ("sqlite", {"paramstyle": "format"}),
    "psycopg": ("postgresql+psycopg", {"use_native_hstore": False}),
    "MySQLdb": ("mysql+mysqldb", {}),
    "pymysql": ("mysql+pymysql", {}),
}


class DjangoDatabase(Database):
    """A database that uses Django's connection inside `atomic()`, and otherwise its own.

    Under test it uses only Django's, since that leads to the test database, or is blocked where there is none.
    """

    def __init__(self, url: str, settings: Settings, clock: Clock, *rest: Any) -> None:
        super().__init__(url, settings, clock, *rest)
        self._alias = settings.django_database

    @property
    def joins_caller(self) -> bool:
        return bool(db.connections[self._alias].in_atomic_block)

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        django = db.connections[self._alias]
        if not self._borrows(django):
            with super().connect() as connection:
                yield connection
            return
        if not self._prepared and not self._is_only_way(django):
            # Making the tables must not be rolled back, nor commit the caller's work as it would in MySQL.
            with super().connect():
                pass
        with self._borrow(django) as connection:
            if not self._prepared:
                self._prepare(self, connection)
                self.read_clock(connection)
                self._prepared = True
            # A savepoint, so that a failure of ours leaves the caller's transaction usable.
            with db.transaction.atomic(self._alias):
                yield connection
                self.confirm_place()

    @contextmanager
    def aside(self) -> Iterator[Connection | None]:
        if self._is_only_way(db.connections[self._alias]):
            yield None
        else:
            with super().aside() as connection:
                yield connection

    def on_commit(self, callback: Callable[[], object]) -> None:
        if self.joins_caller:
            db.transaction.on_commit(callback, using=self._alias)
        else:
            callback()

    def confirm_place(self) -> None:
        if not self._is_only_way(db.connections[self._alias]):
            super().confirm_place()

    def execute(self, work: Callable[[Connection], T]) -> T:
        if not self._borrows(db.connections[self._alias]):
            return super().execute(work)
        # A deadlock may have undone the caller's work too, so only the caller can try again.
        with self.connect() as connection:
            return work(connection)

    def transact(self, work: Callable[[Connection], T]) -> T:
        return self.execute(work) if self._borrows(db.connections[self._alias]) else super().transact(work)

    def _borrows(self, django: Any) -> bool:
        return django.in_atomic_block or self._is_only_way(django)

    def _is_only_way(self, django: Any) -> bool:
        """Whether Django's connection is the only one that leads to the database."""
        return is_under_test() or (django.vendor == "sqlite" and django.is_in_memory_db())

    @contextmanager
    def _borrow(self, django: Any) -> Iterator[Connection]:
        try:
            django.cursor().close()
            django.validate_no_broken_transaction()
        except Exception as error:  # Each test framework blocks a database with an error of its own.
            raise StoreError(f"The Django database {self._alias!r} cannot be used: {error}") from None
        if django.vendor == "sqlite":
            django.connection.create_function("wheel_now_us", 0, self.clock.host_us)
        try:
            with self.translated_errors(), self._borrowing.connect() as connection:
                yield connection
        except db.Error as error:
            raise StoreError(f"The Django database {self._alias!r} failed: {error}") from None

    @cached_property
    def _borrowing(self) -> Engine:
        dialect, options = _DIALECTS[db.connections[self._alias].Database.__name__.partition(".")[0]]
        return create_engine(
            f"{dialect}://",
            creator=lambda: _BorrowedConnection(db.connections[self._alias]),
            poolclass=NullPool,
            **options,
        )


class _BorrowedConnection:
    """Wraps Django's connection so that SQLAlchemy can run statements on it, and cannot end or set up anything."""

    def __init__(self, django: Any) -> None:
        self._django = django

    def cursor(self) -> Any:
        # The driver's own, whose errors SQLAlchemy knows.
        return self._django.cursor().cursor

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    commit = rollback = close = create_function = add_notice_handler = _ignore

    def __getattr__(self, name: str) -> Any:
        return getattr(self._django.connection, name)

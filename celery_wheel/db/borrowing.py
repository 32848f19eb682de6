"""`connection=`: working inside a caller's own transaction."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection

from celery_wheel.base.errors import InvalidError
from celery_wheel.db.database import Database
from celery_wheel.db.store import Store

T = TypeVar("T")


def within(given: Any, store: Store, work: Callable[[Connection, Database], T]) -> T:
    """`given` is a SQLAlchemy connection or session. Nothing is committed, and a deadlock is the caller's."""
    if len(store.databases) > 1:
        raise InvalidError(
            "connection cannot be used while wheel_url lists several databases, since the run may belong in "
            "any of them. Call this after the commit.",
            "connection",
        )
    (database,) = store.databases
    with database.translated_errors():
        is_session = not isinstance(given, Connection) and hasattr(given, "get_bind")
        connection = given.connection() if is_session else given
        if not isinstance(connection, Connection):
            raise InvalidError(
                f"connection must be a SQLAlchemy Connection or Session, not {type(given).__name__}.",
                "connection",
            )
        if connection.dialect.name.replace("mariadb", "mysql") != database.url.get_backend_name():
            raise InvalidError(
                f"connection is to {connection.dialect.name}, but must be to {database.label}.", "connection"
            )
        database.confirm_place()
        result = work(connection, database)
        database.confirm_place()
        return result

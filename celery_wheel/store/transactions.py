"""Transactions on our own connections, and how long a statement may wait. Migrations use these too."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError

# How long a server may say nothing, unless it shows that it is working.
ANSWER_TIMEOUT_S = 30
LOCK_TIMEOUT_S = 25


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    """Make the block one transaction. BEGIN costs no round trip of its own."""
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

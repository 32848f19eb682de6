"""Alembic migrations, with version tables of their own so that they sit beside an app's.

Two numbers are stored. The revision is the last migration that was applied. The version is the oldest revision
whose code can still use the tables, and a process refuses them if that is above its own `HEAD`. A migration that
only adds leaves the version alone, so the release before it can still start, in a rolling deploy or a rollback.
"""

import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection, column, inspect, select, table
from sqlalchemy.exc import OperationalError

from celery_wheel.base.errors import ConfigError, StoreError
from celery_wheel.store.transactions import ANSWER_TIMEOUT_S, LOCK_TIMEOUT_S, transaction

logger = logging.getLogger(__name__)

# Revisions are numbered in order, so this is all that a process needs to know when nothing has changed.
HEAD = "0002"
REVISION_TABLE = "celery_wheel_revision"
VERSION_TABLE = "celery_wheel_version"
_LOCK_NUMBER = int.from_bytes(b"wheel", "big")
_DEADLOCK_DETECTED = "40P01"
_MOST_TRIES = 20
# Alembic keeps its connection in a global, and each database of a list is opened by threads of its own.
_alembic_lock = threading.Lock()


def stored_version(connection: Connection) -> str | None:
    """Return the last migration that was applied, or None if there are no tables."""
    # The first release kept only one number.
    return _number_in(connection, REVISION_TABLE) or _number_in(connection, VERSION_TABLE)


def is_too_new(connection: Connection) -> bool:
    """Whether a later release has changed the tables in a way that this one cannot work with."""
    return (_number_in(connection, VERSION_TABLE) or "") > HEAD


def _number_in(connection: Connection, name: str) -> str | None:
    # `has_table` describes the table, which MariaDB refuses while another process is creating it.
    if name not in inspect(connection).get_table_names():
        return None
    number: str | None = connection.scalar(select(table(name, column("version_num"))))
    return number


def upgrade(connection: Connection, label: str) -> None:
    """Bring the tables up to date. It is safe when several processes start at once."""
    if is_too_new(connection):
        raise ConfigError(
            f"The tables in {label} have version {_number_in(connection, VERSION_TABLE)}, and this release of "
            f"celery_wheel knows only {HEAD}. Upgrade celery_wheel, or point wheel_url at another database."
        )
    if (stored_version(connection) or "") >= HEAD:
        return
    logger.info("Bringing the tables in %s to version %s.", label, HEAD)
    alembic_logger = logging.getLogger("alembic")
    level = alembic_logger.level
    alembic_logger.setLevel(logging.WARNING)
    try:
        _run_alembic(connection)
    finally:
        alembic_logger.setLevel(level)


def _run_alembic(connection: Connection) -> None:
    # Importing Alembic takes longer than most commands do.
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    for tries_left in reversed(range(_MOST_TRIES)):
        try:
            with _alembic_lock, _alone(connection):
                command.upgrade(config, HEAD)
            return
        except OperationalError as error:
            # On PostgreSQL it holds each table that it has altered, and running processes lock them in any order.
            if not tries_left or getattr(error.orig, "sqlstate", None) != _DEADLOCK_DETECTED:
                raise


@contextmanager
def _alone(connection: Connection) -> Iterator[None]:
    if connection.dialect.name == "mysql":
        # MySQL commits at each DDL statement, so the lock has to outlive transactions.
        name = "CONCAT('celery_wheel.', CRC32(DATABASE()))"
        if not connection.exec_driver_sql(f"SELECT GET_LOCK({name}, {LOCK_TIMEOUT_S})").scalar():
            raise StoreError("Another process is still migrating the tables.")
        try:
            yield
        finally:
            if not connection.invalidated:
                connection.exec_driver_sql(f"SELECT RELEASE_LOCK({name})")
        return
    if connection.dialect.name == "sqlite":
        _use_write_ahead_log(connection)
    with transaction(connection):
        if connection.dialect.name == "postgresql":
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK_NUMBER})")
        yield


def _use_write_ahead_log(connection: Connection) -> None:
    """Let readers go on beside SQLite's writer. This statement does not wait for a lock, so it is repeated."""
    given_up_s = time.monotonic() + ANSWER_TIMEOUT_S
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
            return
        except OperationalError as error:
            busy = isinstance(error.orig, sqlite3.OperationalError) and "locked" in str(error.orig)
            if not busy or time.monotonic() > given_up_s:
                raise
            time.sleep(0.01)

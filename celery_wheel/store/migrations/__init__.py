"""Alembic migrations, with a version table of their own so that they sit beside an app's."""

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
from celery_wheel.db.database import transaction
from celery_wheel.db.engine import ANSWER_TIMEOUT_S, LOCK_TIMEOUT_S

logger = logging.getLogger(__name__)

# Revisions are numbered in order, so this is all that a process needs to know when nothing has changed.
HEAD = "0001"
VERSION_TABLE = "celery_wheel_version"
_LOCK_NUMBER = int.from_bytes(b"wheel", "big")
# Alembic keeps its connection in a global, and each database of a list is opened by threads of its own.
_alembic_lock = threading.Lock()


def stored_version(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(select(table(VERSION_TABLE, column("version_num"))))
    return version


def upgrade(connection: Connection, label: str) -> None:
    """Safe when several processes start at once."""
    version = stored_version(connection)
    if version == HEAD:
        return
    if version is not None and version > HEAD:
        raise ConfigError(
            f"The tables in {label} have version {version}, and this release of celery_wheel knows only "
            f"{HEAD}. Upgrade celery_wheel, or point wheel_url at another database."
        )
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
    with _alembic_lock, _alone(connection):
        command.upgrade(config, HEAD)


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
    """So that readers never wait for the writer. Unlike other statements, this one does not wait for a lock."""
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

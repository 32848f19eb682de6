"""Engines, set up alike on every kind of database."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from sqlalchemy import URL, BigInteger, Engine, create_engine, event, make_url
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler
from sqlalchemy.exc import ArgumentError, DisconnectionError
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from celery_wheel.base.errors import ConfigError, StoreError

_DRIVERS = {
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "postgresql": "postgresql+psycopg",
    "postgres": "postgresql+psycopg",
    "sqlite": "sqlite",
}
CONNECT_TIMEOUT_S = 5
ANSWER_TIMEOUT_S = 30
# The server gives up first, and says why.
LOCK_TIMEOUT_S = ANSWER_TIMEOUT_S - 5
_PING_AFTER_S = 0.9


class DatabaseNow(FunctionElement[int]):
    type = BigInteger()
    inherit_cache = True


@compiles(DatabaseNow)
def _now(_: DatabaseNow, compiler: Any, **__: object) -> str:
    return {
        "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
        "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000000 AS BIGINT)",
        "sqlite": "wheel_now_us()",
    }[compiler.dialect.name]


class _HintingSQLiteCompiler(SQLiteCompiler):
    """SQLAlchemy's own drops a hint that names an index."""

    def get_from_hint_text(self, table: Any, text: str | None) -> str | None:
        return text


def parse_url(text: str) -> URL:
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise ConfigError(
            "wheel_url is not a URL such as mysql+pymysql://user:password@host/database."
        ) from None
    driver = _DRIVERS.get(url.get_backend_name())
    if driver is None:
        raise ConfigError(
            f"wheel_url begins with {url.drivername}, but must name mysql, postgresql or sqlite."
        )
    if driver != "sqlite" and "@" in f"{url.host}{url.database}{url.query}":
        # What was taken for the host is then part of the password, so it must not be shown.
        raise ConfigError("wheel_url has more than one '@'. Write an '@' in the password as %40.")
    if url.database in (None, "", ":memory:"):
        raise ConfigError(
            "wheel_url names no database. Add the database's name, or for SQLite a file's path."
        )
    return url.set(drivername=driver)


def label_of(url: URL) -> str:
    """Without the password, or the query, which can hold one."""
    return url.set(query={}).render_as_string()


def open_engine(
    url: URL, options: Mapping[str, Any], host_us: Callable[[], int], patience_s: float
) -> Engine:
    """Statements commit by themselves unless a transaction is begun in SQL, so a read costs one round trip.

    The server ends a session that falls silent for `patience_s`, which frees the locks of a frozen process.
    """
    kind = url.get_backend_name()
    pooling = {} if "poolclass" in options else {"pool_size": 4, "max_overflow": 8, "pool_use_lifo": True}
    settings: dict[str, Any] = {**pooling, **options}
    settings |= {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True, "hide_parameters": True}
    defaults = {name: value for name, value in _connect_arguments(kind).items() if name not in url.query}
    try:
        settings["connect_args"] = {**defaults, **options.get("connect_args", {})}
        engine = create_engine(url, **settings)
    except ImportError:
        raise ConfigError(
            "wheel_url names PostgreSQL, which needs the extra celery-wheel[postgresql]."
        ) from None
    except (TypeError, ArgumentError) as error:
        raise ConfigError(f"wheel_engine_options was refused: {error}") from None

    if kind == "sqlite":
        engine.dialect.statement_compiler = _HintingSQLiteCompiler

    @event.listens_for(engine, "do_connect")
    def connect(dialect: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        try:
            if kind == "postgresql":
                from celery_wheel.compat.psycopg import TimedConnection

                return TimedConnection.open(*arguments, **keywords)
            return dialect.connect(*arguments, **keywords)
        except TypeError as error:
            raise ConfigError(
                f"The driver refused an option in wheel_url or wheel_engine_options: {error}"
            ) from None
        except OSError as error:
            raise StoreError(f"A TLS file for the database {label_of(url)} cannot be used: {error}") from None

    @event.listens_for(engine, "connect")
    def set_up(connection: Any, _: Any) -> None:
        if kind == "sqlite":
            connection.create_function("wheel_now_us", 0, host_us)
        cursor = connection.cursor()
        for statement in session_statements(kind, patience_s):
            cursor.execute(statement)
        cursor.close()

    @event.listens_for(engine, "checkin")
    def note_time(_: Any, record: Any) -> None:
        record.info["used_s"] = time.monotonic()

    @event.listens_for(engine, "checkout")
    def ping_if_idle(connection: Any, record: Any, _: Any) -> None:
        # The pool's own pre-ping would double the round trips of a busy connection.
        if time.monotonic() - record.info.get("used_s", math.inf) > _PING_AFTER_S:
            try:
                engine.dialect.do_ping(connection)
            except engine.dialect.loaded_dbapi.Error as error:
                raise DisconnectionError from error

    return engine


def _connect_arguments(kind: str) -> dict[str, Any]:
    timeouts = {"connect_timeout": CONNECT_TIMEOUT_S, "read_timeout": ANSWER_TIMEOUT_S}
    if kind == "mysql":
        return {"charset": "utf8mb4", "write_timeout": ANSWER_TIMEOUT_S, **timeouts}
    if kind == "postgresql":
        keepalives = {
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "tcp_user_timeout": ANSWER_TIMEOUT_S * 1000,
        }
        # A prepared statement settles on one plan, which suits a table of the size that it had at the time.
        return {"prepare_threshold": None, **timeouts, **keepalives}
    return {"timeout": ANSWER_TIMEOUT_S}


def session_statements(kind: str, patience_s: float) -> list[str]:
    patience_s = math.ceil(patience_s)
    if kind == "mysql":
        return [
            # Without gap locks, one open transaction does not hold up another's insert.
            "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
            f"SET SESSION wait_timeout = {patience_s}, net_read_timeout = {patience_s}, "
            f"net_write_timeout = {patience_s}, innodb_lock_wait_timeout = {LOCK_TIMEOUT_S}",
        ]
    if kind == "postgresql":
        return [
            f"SET default_transaction_isolation = 'read committed'; SET lock_timeout = '{LOCK_TIMEOUT_S}s'; "
            f"SET idle_in_transaction_session_timeout = '{patience_s}s'"
        ]
    return []

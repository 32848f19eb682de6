"""Reads a database URL, and makes an engine for it that behaves alike on every kind of database."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler
from sqlalchemy.exc import ArgumentError

from celery_wheel.base.errors import ConfigError, StoreError
from celery_wheel.db.breaker import Breaker
from celery_wheel.db.drivers import driver_of
from celery_wheel.db.drivers.base import Session
from celery_wheel.db.watchdog import Watchdog, in_background
from celery_wheel.store.transactions import ANSWER_TIMEOUT_S

_DRIVER_NAMES = {
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "postgresql": "postgresql+psycopg",
    "postgres": "postgresql+psycopg",
    "sqlite": "sqlite",
}
_SECOND_URL = re.compile(rf"://.*\W({'|'.join(_DRIVER_NAMES)})(\+\w+)?://", re.DOTALL | re.IGNORECASE)
# As SQLAlchemy reads them: a user's name may hold an '@', and the password ends at the first.
_SCHEME_AND_ACCOUNT = re.compile(r"[^:]*://([^:/]*(:[^@]*)?@)?")
_SESSION = "celery_wheel_session"


def parse_url(text: str) -> URL:
    """Read one URL. No error repeats any of it, since a password may have been taken for another part."""
    if _SECOND_URL.search(text):
        raise ConfigError(
            "wheel_url has several URLs in one string. Give them as a list, with one URL in each item."
        )
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise ConfigError(
            "wheel_url is not a URL such as mysql+pymysql://user:password@host/database."
        ) from None
    driver_name = _DRIVER_NAMES.get(url.get_backend_name())
    if driver_name is None:
        raise ConfigError(
            f"wheel_url begins with {url.drivername}, but must name mysql, postgresql or sqlite."
        )
    if driver_name != "sqlite" and "@" in _SCHEME_AND_ACCOUNT.sub("", text, count=1):
        raise ConfigError("wheel_url has more than one '@'. Write an '@' in the password as %40.")
    if url.database in (None, "", ":memory:"):
        raise ConfigError(
            "wheel_url names no database. Add the database's name, or for SQLite a file's path."
        )
    return url.set(drivername=driver_name)


def label_of(url: URL) -> str:
    """Return a URL as it may be shown: without the password, or the query, which can hold one."""
    return url.set(query={}).render_as_string()


def open_engine(
    url: URL,
    options: Mapping[str, Any],
    host_us: Callable[[], int],
    patience_s: float,
    breaker: Breaker | None = None,
) -> Engine:
    """Make an engine whose statements commit by themselves, unless a transaction is begun in SQL.

    The server ends a transaction that falls silent for `patience_s`, which frees the locks of a frozen process.
    """
    kind = url.get_backend_name()
    try:
        driver = driver_of(kind)
    except ImportError:
        raise ConfigError(
            "wheel_url names PostgreSQL, which needs the extra celery-wheel[postgresql]."
        ) from None
    pooling = {} if "poolclass" in options else {"pool_size": 4, "max_overflow": 8, "pool_use_lifo": True}
    settings: dict[str, Any] = {**driver.engine_options, **pooling, **options}
    settings |= {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True, "hide_parameters": True}
    defaults = {name: value for name, value in driver.connect_arguments.items() if name not in url.query}
    try:
        settings["connect_args"] = {**defaults, **options.get("connect_args", {})}
        engine = create_engine(url, **settings)
    except (TypeError, ArgumentError) as error:
        raise ConfigError(f"wheel_engine_options was refused: {error}") from None

    if kind == "sqlite":
        engine.dialect.statement_compiler = _HintingSQLiteCompiler

    @event.listens_for(engine, "do_connect")
    def connect(_: Any, record: Any, arguments: Any, keywords: Any) -> Any:
        session = record.info[_SESSION] = Session()
        return _connect(url, arguments, dict(keywords), session, breaker)

    @event.listens_for(engine, "connect")
    def set_up(raw: Any, record: Any) -> None:
        session = record.info.setdefault(_SESSION, Session())
        session.patience_s = math.ceil(patience_s)
        driver.set_up(raw, session)
        if kind == "sqlite":
            raw.create_function("wheel_now_us", 0, host_us)

    return engine


def set_patience(connection: Connection, patience_s: float) -> None:
    """Change `open_engine`'s `patience_s` for one connection."""
    raw, session = connection.connection.dbapi_connection, connection.info[_SESSION]
    try:
        driver_of(connection.dialect.name).set_patience(raw, session, math.ceil(patience_s))
    except connection.dialect.loaded_dbapi.Error as error:
        raise StoreError(f"The database {label_of(connection.engine.url)} failed: {error}") from None


def _connect(
    url: URL, arguments: Sequence[Any], keywords: dict[str, Any], session: Session, breaker: Breaker | None
) -> Any:
    """Open a connection with a watchdog of its own."""
    driver, label = driver_of(url.get_backend_name()), label_of(url)

    def open_with(watchdog: Watchdog) -> Any:
        return driver.connect(arguments, keywords, watchdog.on_silence)

    def is_working() -> bool:
        with closing(open_with(Watchdog(None, timeout_s))) as second:
            return driver.is_running(second, session.tag)

    try:
        timeout_s = float(keywords.pop("read_timeout", None) or ANSWER_TIMEOUT_S)
        open_watched = partial(open_with, Watchdog(breaker, timeout_s, is_working))
        if not breaker or not breaker.budget or url.get_backend_name() == "sqlite":
            return open_watched()
        breaker.check()
        # No library's own timeout covers looking up the name, connecting and logging in together.
        opening = in_background(open_watched)
        try:
            return Watchdog(breaker, timeout_s).wait_for(opening)
        except BaseException:
            opening.add_done_callback(_close_late)
            raise
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"The driver refused an option in wheel_url or wheel_engine_options: {error}"
        ) from None
    except TimeoutError as error:
        raise StoreError(f"The database {label} failed: {error}") from None
    except OSError as error:
        raise StoreError(f"A TLS file for the database {label} cannot be used: {error}") from None


def _close_late(opening: Future[Any]) -> None:
    if not opening.exception():
        opening.result().close()


class _HintingSQLiteCompiler(SQLiteCompiler):
    """Compiles as SQLAlchemy's own does, but keeps a hint that names an index."""

    def get_from_hint_text(self, table: Any, text: str | None) -> str | None:
        return text

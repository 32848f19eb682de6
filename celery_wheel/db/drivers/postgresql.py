"""PostgreSQL, through psycopg.

A pooler such as PgBouncer lends each transaction a session that others use too, so nothing is set on the session.
Our settings are local to each transaction, and are sent in one message with its first statement. That needs the
simple protocol, and so psycopg binds the values on our side.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from psycopg import ClientCursor
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from celery_wheel.base.errors import ConfigError
from celery_wheel.compat.psycopg import WatchedConnection
from celery_wheel.db.drivers.base import CONNECT_TIMEOUT_S, Driver, OnSilence, Session
from celery_wheel.store.transactions import ANSWER_TIMEOUT_S, LOCK_TIMEOUT_S

_ISOLATION = "ISOLATION LEVEL READ COMMITTED"
_LOCK_TIMEOUT = f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_S}s'"
# Others, such as VACUUM, cannot share a message, since the statements of one message are one transaction.
_READS_OR_WRITES = re.compile(r"[\s(]*(SELECT|INSERT|UPDATE|DELETE|WITH)\b", re.IGNORECASE)


class _Cursor(ClientCursor[Any]):
    """Sends statements as the connection's `Session` says, with our settings at the start of each transaction."""

    def __init__(self, connection: Any, *, session: Session, **options: Any) -> None:
        super().__init__(connection, **options)
        self._session = session

    def execute(self, query: Any, params: Any = None, **options: Any) -> Any:
        session, text = self._session, self.mogrify(query, params)
        if not (statements := session.statements_for(text)):
            return self
        message = [*self._opening(text), *statements]
        session.owes_begin = False
        try:
            super().execute("; ".join(message), **options)
        except BaseException as error:
            # The server itself refuses to go on, unless a syntax error kept the transaction from beginning.
            if len(statements) > 1 or (session.in_transaction and self._is_idle()):
                session.failure = error
            raise
        for _ in range(len(message) - 1):
            self.nextset()
        return self

    def executemany(self, query: Any, *arguments: Any, **options: Any) -> None:
        with self._in_transaction():
            super().executemany(f"/* {self._session.tag} */ {query}", *arguments, **options)

    @contextmanager
    def copy(self, statement: Any, *arguments: Any, **options: Any) -> Iterator[Any]:
        tagged = f"/* {self._session.tag} */ {statement}"
        with self._in_transaction(), super().copy(tagged, *arguments, **options) as copy:
            yield copy

    def _opening(self, text: str) -> list[str]:
        if self._session.owes_begin:
            patience = f"SET LOCAL idle_in_transaction_session_timeout = '{self._session.patience_s}s'"
            return [f"BEGIN {_ISOLATION}", _LOCK_TIMEOUT, patience]
        if self._is_idle() and _READS_OR_WRITES.match(text):
            return [f"SET TRANSACTION {_ISOLATION}", _LOCK_TIMEOUT]
        return []

    @contextmanager
    def _in_transaction(self) -> Iterator[None]:
        """Send what is held back, or begin a transaction if there is none, for work that cannot share a message."""
        session = self._session
        if is_own := self._is_idle() and not session.in_transaction:
            self.connection.execute("BEGIN")
        if session.owes_begin or session.held:
            self.connection.execute("")
        try:
            yield
            if is_own:
                self.connection.execute("COMMIT")
        except BaseException:
            if is_own and not self.connection.closed:
                self.connection.execute("ROLLBACK")
            raise

    def _is_idle(self) -> bool:
        return self.connection.pgconn.transaction_status == TransactionStatus.IDLE


class PostgreSQL(Driver):
    """The driver for PostgreSQL."""

    connect_arguments: ClassVar = {
        "connect_timeout": CONNECT_TIMEOUT_S,
        "client_encoding": "utf8",
        "keepalives_idle": 10,
        "keepalives_interval": 5,
        "tcp_user_timeout": ANSWER_TIMEOUT_S * 1000,
        # A prepared statement stays on the session, and settles on a plan for the table's size at the time.
        "prepare_threshold": None,
    }
    engine_options: ClassVar = {"use_native_hstore": False}

    def connect(self, arguments: Sequence[Any], keywords: Mapping[str, Any], on_silence: OnSilence) -> Any:
        given = {**keywords, "autocommit": True}
        if "," in str(given.get("host")):
            # Of several hosts, libpq would take the first that answers, even after it has become a standby.
            given.setdefault("target_session_attrs", "read-write")
        raw = WatchedConnection.connect(*arguments, **given)
        raw.on_silence = on_silence
        return raw

    def set_up(self, raw: Any, session: Session) -> None:
        raw.cursor_factory = partial(_Cursor, session=session)

    def is_running(self, raw: Any, tag: str) -> bool:
        query = (
            "SELECT 1 FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND state = 'active' "
            "AND wait_event_type IS DISTINCT FROM 'Client' AND strpos(query, %s) > 0"
        )
        return bool(raw.execute(query, [tag]).fetchall())

    def refuse_if_unfit(self, connection: Connection, label: str) -> None:
        try:
            for statement in ("BEGIN", "SELECT 1", "COMMIT"):
                connection.exec_driver_sql(statement).close()
        except DBAPIError as error:
            if "statement pooling" not in str(error.orig):
                raise
            raise ConfigError(
                f"{label} is behind a pooler in statement mode, which allows no transactions. "
                "Set its pool_mode to transaction or session."
            ) from None


DRIVER = PostgreSQL()

"""MySQL and MariaDB, through PyMySQL."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import pymysql
from pymysql.constants import CLIENT
from pymysql.cursors import Cursor
from sqlalchemy import Connection

from celery_wheel.base.errors import ConfigError
from celery_wheel.compat import pymysql as compat
from celery_wheel.db.drivers.base import CONNECT_TIMEOUT_S, Driver, OnSilence, Session
from celery_wheel.db.functions import MYSQL_IS_READ_ONLY
from celery_wheel.db.watchdog import TICK_S
from celery_wheel.store.transactions import LOCK_TIMEOUT_S

# The first versions with SKIP LOCKED and with the collation that names are stored in.
_OLDEST = {"MariaDB": (10, 6), "MySQL": (8, 0, 17)}


class _Cursor(Cursor):
    """Sends statements as the connection's `Session` says, several to a message."""

    def __init__(self, connection: Any, session: Session) -> None:
        super().__init__(connection)
        self._session = session

    def execute(self, query: Any, args: Any = None) -> int:
        session = self._session
        # `executemany` passes bytes.
        text = query if isinstance(query, str) else query.decode(errors="surrogateescape")
        if not (statements := session.statements_for(self.mogrify(text, args))):
            return 0
        begin = ["BEGIN"] if session.owes_begin else []
        session.owes_begin = False
        done = 0
        try:
            super().execute("; ".join([*begin, *statements]))
            while (done := done + 1) < len(begin) + len(statements):
                self.nextset()
        except BaseException as error:
            if done < len(begin) + len(statements) - 1:
                session.failure = error
            raise
        return self.rowcount


class MySQL(Driver):
    """The driver for MySQL and MariaDB."""

    connect_arguments: ClassVar = {"charset": "utf8mb4", "connect_timeout": CONNECT_TIMEOUT_S}

    def connect(self, arguments: Sequence[Any], keywords: Mapping[str, Any], on_silence: OnSilence) -> Any:
        given = {**keywords, "autocommit": True}
        given["client_flag"] = given.get("client_flag", 0) | CLIENT.MULTI_STATEMENTS
        # These hold only for logging in, which PyMySQL's connect_timeout does not cover.
        given["read_timeout"] = given["write_timeout"] = 2 * given["connect_timeout"]
        if isinstance(password := given.get("password"), str):
            # PyMySQL would use Latin-1, but the account was made by a client that spoke UTF-8.
            given["password"] = password.encode()
        try:
            raw = pymysql.connect(*arguments, **given)
        except UnicodeEncodeError:
            raise ConfigError(
                "PyMySQL cannot read this password from an option file. Give it in the URL or the settings."
            ) from None
        except RuntimeError as error:
            raise ConfigError(f"This MySQL account needs a package that is not installed: {error}") from None
        compat.watch(raw, TICK_S, on_silence)
        return raw

    def set_up(self, raw: Any, session: Session) -> None:
        with raw.cursor() as cursor:
            cursor.execute(f"SELECT {MYSQL_IS_READ_ONLY}")
            # Otherwise an account with SUPER would go on writing to a former primary.
            access = ", READ ONLY" if cursor.fetchone()[0] else ""
            # Without gap locks, one open transaction does not hold up another's insert.
            cursor.execute(f"SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED{access}")
        self.set_patience(raw, session, session.patience_s)
        if raw.client_flag & CLIENT.MULTI_STATEMENTS:
            raw.cursorclass = partial(_Cursor, session=session)

    def set_patience(self, raw: Any, session: Session, patience_s: int) -> None:
        with raw.cursor() as cursor:
            cursor.execute(
                f"SET SESSION wait_timeout = {patience_s}, net_read_timeout = {patience_s}, "
                f"net_write_timeout = {patience_s}, innodb_lock_wait_timeout = {LOCK_TIMEOUT_S}, "
                f"lock_wait_timeout = {LOCK_TIMEOUT_S}"
            )

    def fileno(self, raw: Any) -> int:
        return compat.fileno(raw)

    def is_running(self, raw: Any, tag: str) -> bool:
        query = "SELECT 1 FROM information_schema.processlist WHERE id <> CONNECTION_ID() AND INSTR(info, %s)"
        with raw.cursor() as cursor:
            return bool(cursor.execute(query, [tag]))

    def refuse_if_unfit(self, connection: Connection, label: str) -> None:
        name = "MariaDB" if getattr(connection.dialect, "is_mariadb", False) else "MySQL"
        if (version := connection.dialect.server_version_info or ()) < _OLDEST[name]:
            raise ConfigError(
                f"{label} is {name} {'.'.join(map(str, version[:3]))}. "
                f"Upgrade it to {'.'.join(map(str, _OLDEST[name]))} or later."
            )
        query = "SHOW VARIABLES WHERE Variable_name IN ('log_bin', 'binlog_format')"
        variables: dict[str, str] = dict(connection.exec_driver_sql(query).all())
        if variables.get("log_bin") == "ON" and variables.get("binlog_format") == "STATEMENT":
            raise ConfigError(
                f"{label} has binlog_format=STATEMENT, which refuses writes at READ COMMITTED. "
                "Set the server's binlog_format to ROW or MIXED."
            )


DRIVER = MySQL()

"""Ending the database sessions of a frozen node, whose open transactions hold locks that others need.

The server ends a silent transaction by itself, but only after seconds. So each node marks its sessions with its
id, and another node ends them by that mark. Both servers let a user do that to its own sessions.
"""

from contextlib import suppress
from hashlib import blake2b
from typing import Any

from sqlalchemy import Connection, event, text
from sqlalchemy.exc import OperationalError

from celery_wheel.db.database import Database
from celery_wheel.db.drivers.base import Session
from celery_wheel.store.schema import partitions

# PostgreSQL shows a session's last statement, which begins with the session's tag in a comment.
_END_MARKED = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = current_user "
    "AND xact_start IS NOT NULL AND strpos(query, '/* ' || :mark) > 0"
)
# A named lock is the one mark on an idle session that MySQL shows to a user who has no special privilege.
_MARKED_IN_MYSQL = text(
    "SELECT id FROM information_schema.processlist WHERE IS_USED_LOCK(CONCAT(:mark, ' ', id)) = id"
)
# PostgreSQL's own timeout does not end a session that fell silent halfway through sending a statement.
_END_SILENT_OWNERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid) "
    f"WHERE relation = '{partitions.name}'::regclass AND mode = 'RowShareLock' "
    "AND datname = current_database() AND usename = current_user AND wait_event_type = 'Client' "
    "AND state_change < clock_timestamp() - make_interval(secs => :patience_s)"
)


def mark_sessions(database: Database, node_id: str) -> None:
    """Mark every connection that is opened from now on as this node's."""
    engine, mark = database.engine, _mark_of(node_id)

    def extend_tag(_connection: Any, record: Any) -> None:
        for session in record.info.values():
            if isinstance(session, Session):
                session.tag = f"{mark} {session.tag}"

    def take_named_lock(connection: Any, _record: Any) -> None:
        # Galera may refuse named locks. The server's timeout is then all that frees a frozen node's rows.
        with suppress(engine.dialect.loaded_dbapi.DatabaseError), connection.cursor() as cursor:
            cursor.execute("DO GET_LOCK(CONCAT(%s, ' ', CONNECTION_ID()), 0)", (mark,))

    if engine.dialect.name == "postgresql":
        event.listen(engine, "connect", extend_tag)
    elif engine.dialect.name == "mysql":
        event.listen(engine, "connect", take_named_lock)


def end_sessions(connection: Connection, node_id: str) -> None:
    """Roll back whatever transactions a node has open. If it is alive after all, it connects again."""
    values = {"mark": _mark_of(node_id)}
    if connection.dialect.name == "postgresql":
        connection.execute(_END_MARKED, values)
    elif connection.dialect.name == "mysql":
        for session_id in connection.scalars(_MARKED_IN_MYSQL, values).all():
            # It may have ended meanwhile, or belong to another user.
            with suppress(OperationalError):
                connection.exec_driver_sql(f"KILL CONNECTION {session_id:d}")


def end_silent_owners(connection: Connection, database: Database) -> None:
    """Free the partitions that an unmarked session has kept locked for too long. MySQL does so by itself."""
    if connection.dialect.name == "postgresql":
        connection.execute(_END_SILENT_OWNERS, {"patience_s": database.patience_s})
        # One that has only just frozen is ended at the next try.
        connection.exec_driver_sql(f"SET LOCAL lock_timeout = {round(database.patience_s * 1000)}")


def _mark_of(node_id: str) -> str:
    return f"node {blake2b(node_id.encode(), digest_size=8).hexdigest()}"

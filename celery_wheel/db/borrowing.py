"""Runs our statements inside a caller's own transaction, for the keyword `connection=`."""

from collections.abc import Callable
from typing import Any, TypeVar

from sqlalchemy import Connection, event

from celery_wheel.base.errors import InvalidError
from celery_wheel.db.database import Database
from celery_wheel.db.store import Store

T = TypeVar("T")

_CALLBACKS = "celery_wheel_callbacks"


def within(given: Any, store: Store, work: Callable[[Connection, Database], T]) -> T:
    """Run `work` on the caller's SQLAlchemy connection or session. Nothing is committed or tried again."""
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


def after_commit(given: Any, database: Database, callback: Callable[[], object]) -> None:
    """Call `callback` once the write just made on `given` is committed, and never if it is rolled back.

    With None for `given` that is now, or at the end of Django's `atomic()`. A bare `Connection` tells nobody
    that it has committed, so for one of those `callback` is never called.
    """
    if given is None:
        database.on_commit(callback)
    elif not isinstance(given, Connection):
        session = given() if callable(given) else given  # A scoped_session stands for the thread's own.
        if _CALLBACKS not in session.info:
            session.info[_CALLBACKS] = _SessionCallbacks(session)
        session.info[_CALLBACKS].add(session, callback)


class _SessionCallbacks:
    """What is to be called when one session commits, each with the transaction or savepoint that asked."""

    def __init__(self, session: Any) -> None:
        self._waiting: list[tuple[Any, Callable[[], object]]] = []
        event.listen(session, "after_commit", self._on_commit)
        event.listen(session, "after_soft_rollback", self._on_rollback)
        event.listen(session, "after_transaction_end", self._on_end)

    def add(self, session: Any, callback: Callable[[], object]) -> None:
        self._waiting.append((session.get_nested_transaction() or session.get_transaction(), callback))

    def _on_commit(self, session: Any) -> None:
        if not session.in_nested_transaction():
            waiting, self._waiting = self._waiting, []
            for _, callback in waiting:
                callback()

    def _on_rollback(self, _: Any, undone: Any) -> None:
        def is_undone(transaction: Any) -> bool:
            return transaction is not None and (transaction is undone or is_undone(transaction.parent))

        self._waiting = [(asker, callback) for asker, callback in self._waiting if not is_undone(asker)]

    def _on_end(self, _: Any, ended: Any) -> None:
        if ended.parent is None:
            self._waiting = []

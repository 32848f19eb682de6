"""Makes callers with the same key take turns on MySQL, and only them.

Elsewhere a unique index does that. In MySQL, an insert that meets its key in a unique index also locks the entry
after it and the gap between, and so would stop other keys and the nodes. Each key therefore has a row of its own to
lock, by primary key. The same happens if the key was in the index lately, so a run that reuses a key may be left
out of the unique index. The key's row then names it.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cache

from sqlalchemy import Connection, bindparam, delete, select, true, update
from sqlalchemy.exc import OperationalError

from celery_wheel.base.ids import digest_of
from celery_wheel.base.instants import SECOND_US
from celery_wheel.db.bulk import update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK, Query, chunks, together, using
from celery_wheel.runs.rules.record import RunRecord
from celery_wheel.runs.sql.transactions import Transaction
from celery_wheel.store.schema import key_locks, runs

# A row is renewed long before it could be pruned, so that it is sure to be there when a caller locks it.
_RENEWED_US = 12 * 3600 * SECOND_US
_KEPT_US = 2 * _RENEWED_US

_IS_LISTED = key_locks.c.digest.in_(bindparam("digests")) & (key_locks.c.namespace == bindparam("space"))
_LISTED = using(select(key_locks.c.digest), key_locks).where(_IS_LISTED).order_by(key_locks.c.digest)
_HAS_KEY = runs.c.key.in_(bindparam("keys")) & (runs.c.namespace == bindparam("space"))
_USED = using(select(runs.c.key), runs, "key").where(_HAS_KEY).distinct()
# What `pending` stands for: no node has ever taken the run for sending.
_WAS_NEVER_TAKEN = (
    (runs.c.state == "waiting") & (runs.c.attempt == 0) & runs.c.sent_us.is_(None) & runs.c.error.is_(None)
)


def holders(tx: Transaction, columns: Query, keys: Sequence[str]) -> list[RunRecord]:
    """Find the runs that hold these keys. `columns` is a select from the runs table."""
    query = _holders(columns, tx.locks_gaps)
    space = tx.database.namespace
    return [
        run for some in chunks(keys) for run in tx.look(query, keys=some, digests=_digests(some), space=space)
    ]


def lock(tx: Transaction, keys: Collection[str]) -> None:
    """Wait for every other transaction that has locked one of these keys, and keep them until this one ends."""
    if not tx.locks_gaps or not keys:
        return
    database, digests = tx.database, _digests(keys)
    if not tx.is_callers:
        _renew(tx.connection, database, digests)
        return
    # If the caller made the row and rolled back, whoever waited for it would be left holding a gap.
    is_fresh = key_locks.c.used_us > database.clock.now_us() - _RENEWED_US
    for some in chunks(digests):
        values = {"digests": some, "space": database.namespace}
        with database.aside() as aside:
            own = aside or tx.connection
            _renew(own, database, set(some).difference(own.scalars(_LISTED.where(is_fresh), values)))
        tx.connection.execute(_LISTED.with_for_update(), values).all()


def used(tx: Transaction, keys: Sequence[str]) -> set[str]:
    """Return those of these keys that any stored run was given."""
    with tx.searching() as connection:
        values = {"space": tx.database.namespace}
        return {key for some in chunks(keys) for key in connection.scalars(_USED, {"keys": some, **values})}


def place(tx: Transaction, new: Sequence[RunRecord], reused: Collection[str]) -> list[RunRecord]:
    """Return new runs as they are to be inserted on MySQL, where each is to hold its locked and free key."""
    # The first release finds a holder only in the unique index, so a run goes there whenever that is harmless.
    if len(reused) == 1 and not tx.is_callers and _lock_next_entry(tx.connection, *reused):
        return list(new)
    named = [{"digest": digest_of(run.key), "run": run.id} for run in new if run.key and run.key in reused]
    update_rows(tx.connection, key_locks, named, namespace=tx.database.namespace)
    return [run._replace(pending=None) if run.key in reused else run for run in new]


def index_holders(connection: Connection, database: Database) -> None:
    """Put every holder into the unique index, so that the keys' rows can be lost. Call it while nobody writes."""
    if Transaction(connection, database).locks_gaps:
        named = select(key_locks.c.run).where(database.rows_of(key_locks), key_locks.c.run.is_not(None))
        for some in chunks(list(connection.scalars(named))):
            statement = using(update(runs), runs).where(runs.c.id.in_(some), _WAS_NEVER_TAKEN)
            connection.execute(statement.prefix_with("IGNORE").values(pending=True))


def prune(connection: Connection, database: Database, now_us: int) -> bool:
    """Delete one batch of the rows of keys that are no longer used. Returns whether there may be more."""
    if not Transaction(connection, database).locks_gaps:
        return False
    old = using(select(key_locks.c.digest, key_locks.c.run), key_locks, "used").where(
        database.rows_of(key_locks)
    )
    old = (
        old.where(key_locks.c.used_us < now_us - _KEPT_US).limit(CHUNK // 4).with_for_update(skip_locked=True)
    )
    if not (named := {row.digest: row.run for row in connection.execute(old)}):
        return False
    holding = using(select(runs.c.id), runs).where(runs.c.id.in_(list(named.values())), _WAS_NEVER_TAKEN)
    kept = set(connection.scalars(holding))
    for statement, is_kept in ((update(key_locks).values(used_us=now_us), True), (delete(key_locks), False)):
        digests = [digest for digest, run in named.items() if (run in kept) == is_kept]
        connection.execute(statement.where(_IS_LISTED), {"digests": digests, "space": database.namespace})
    return len(named) == CHUNK // 4


@cache
def _holders(columns: Query, with_named: bool) -> Query:
    pending = using(columns, runs, "key").where(_HAS_KEY, runs.c.pending == true())
    named = using(using(columns, runs), key_locks).join_from(key_locks, runs, key_locks.c.run == runs.c.id)
    named = named.where(_IS_LISTED, _WAS_NEVER_TAKEN, runs.c.pending.is_(None))
    return together([pending, named]) if with_named else pending


def _lock_next_entry(connection: Connection, key: str) -> bool:
    """Take the lock that inserting a used key would wait for, if it is free. Returns whether it was."""
    following = using(select(runs.c.key), runs, "key").where(runs.c.key > key).order_by(runs.c.key).limit(1)
    try:
        connection.execute(following.with_for_update(read=True, nowait=True)).all()
    except OperationalError as error:
        if error.connection_invalidated:
            raise
        return False
    return True


def _renew(connection: Connection, database: Database, digests: Iterable[str]) -> None:
    """Make or renew the rows of keys, which also locks them."""
    named = [{"digest": digest} for digest in sorted(digests)]
    update_rows(connection, key_locks, named, namespace=database.namespace, used_us=database.clock.now_us())


def _digests(keys: Iterable[str]) -> list[str]:
    return sorted(set(map(digest_of, keys)))

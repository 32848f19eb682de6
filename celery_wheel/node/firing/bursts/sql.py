"""The statements by which a burst finds its schedules, and later checks that they have not changed."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, delete, func, select

from celery_wheel.db.database import Database
from celery_wheel.db.due import Scope, due_in
from celery_wheel.db.functions import Checksum
from celery_wheel.db.queries import Query, chunks, using
from celery_wheel.store.schema import runs, schedules

_NAME, _CHANGED_US, _NEXT_CHECK_US = schedules.c["name", "changed_us", "next_check_us"]
_CHECKSUM = Checksum(_NAME).label("checksum")


class Crowd(NamedTuple):
    """The schedules of one rank that are due at one instant, in some partitions."""

    at_us: int
    rank: int
    scope: Scope


def find_crowds(
    connection: Connection, database: Database, scope: Scope, from_us: int, until_us: int, at_least: int
) -> dict[Crowd, int]:
    """Return each crowd of at least so many schedules in a span of time, and its size."""
    query = due_in(schedules, scope, _NEXT_CHECK_US, schedules.c.rank, func.count())
    query = query.where(from_us < _NEXT_CHECK_US).group_by(schedules.c.rank, _NEXT_CHECK_US)
    values = {"namespace": database.namespace, "until_us": until_us}
    found = connection.execute(query.having(func.count() >= at_least), values)
    return {Crowd(at_us, rank, scope): size for at_us, rank, size in found}


def names_after(
    connection: Connection, database: Database, crowd: Crowd, after: str, limit: int
) -> dict[str, int | None]:
    """Return a page of a crowd's names, in order, each with its checksum if the database has those."""
    query = _in_crowd(database, crowd, _NAME, _CHECKSUM).where(after < _NAME)
    return dict(connection.execute(query.order_by(_NAME).limit(limit)).all())


def lock_unchanged(
    connection: Connection, database: Database, crowd: Crowd, changed_us: Mapping[str, int], checksum: int
) -> set[str]:
    """Lock a page of a crowd, given each schedule's last change. Returns the names of those that are not as given.

    That includes any that another transaction is changing. Every edit sets `changed_us`, and every firing moves the
    schedule out of its crowd, so sums show whether the rows need be read at all. A firing can also move another into
    the crowd, which was stored at the same moment, so `checksum` is the sum of the names' checksums.
    """
    in_page = _NAME.between(min(changed_us), max(changed_us))
    locking = _in_crowd(database, crowd, _NAME, _CHANGED_US).where(in_page).with_for_update(skip_locked=True)
    # The limit stops InnoDB from locking the row after the range, which another transaction of the burst needs.
    page = (
        locking.with_only_columns(_CHANGED_US, _CHECKSUM).order_by(_NAME).limit(len(changed_us)).subquery().c
    )
    summary = select(func.count(), func.sum(page.changed_us), func.sum(page.checksum))
    if tuple(connection.execute(summary).one()) == (len(changed_us), sum(changed_us.values()), checksum):
        return set()
    found = dict(connection.execute(locking).all())
    return {name for name, at_us in changed_us.items() if found.get(name) != at_us}


def remove_runs(connection: Connection, ids: Sequence[str]) -> None:
    """Take back runs that this transaction has inserted."""
    for some in chunks(ids, 500):
        connection.execute(delete(runs).where(runs.c.id.in_(some)))


def _in_crowd(database: Database, crowd: Crowd, *columns: Any) -> Query:
    query = using(select(*columns), schedules, "look").where(
        schedules.c.rank == crowd.rank, database.rows_of(schedules), crowd.at_us == _NEXT_CHECK_US
    )
    return crowd.scope.narrow(query, schedules)

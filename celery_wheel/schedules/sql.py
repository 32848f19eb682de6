"""Reading and writing schedules."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from sqlalchemy import Connection, bindparam, delete, select, update
from sqlalchemy.exc import IntegrityError

from celery_wheel.base.errors import StoreError
from celery_wheel.base.ids import partition_of
from celery_wheel.base.text import clip
from celery_wheel.db.database import Database
from celery_wheel.db.statements.bulk import Query, chunks, insert_many, update_many, using
from celery_wheel.db.statements.packed import read_packed
from celery_wheel.schedules.rules.definition import Definition
from celery_wheel.schedules.rules.stored import ScheduleState, StoredSchedule
from celery_wheel.schedules.rules.timetable import Progress
from celery_wheel.store.schema import groups, runs, schedules

_REST = StoredSchedule._fields[2:]
_READ = (*Definition._fields, *Progress._fields, *_REST)
_WRITTEN = (*_READ[1:], "partition", "state", "next_check_us")
_PROGRESS_AT, _REST_AT = len(Definition._fields), len(_READ) - len(_REST)

_SELECT = select(*(schedules.c[name] for name in _READ)).where(
    schedules.c.namespace == bindparam("namespace")
)
_BY_NAME = (
    using(_SELECT, schedules).where(schedules.c.name.in_(bindparam("names"))).order_by(schedules.c.name)
)
_LOCKED = _BY_NAME.with_for_update()
_DUE = _BY_NAME.where(schedules.c.next_check_us <= bindparam("until_us")).with_for_update(skip_locked=True)


class RacedError(StoreError):
    """Another transaction created the same schedule first. Begin again."""


@dataclass(frozen=True)
class ScheduleFilter:
    state: ScheduleState | None = None
    group: str | None = None
    task: str | None = None
    prefix: str | None = None
    contains: str | None = None
    # The last name to look at.
    until: str | None = None


def load(connection: Connection, database: Database, names: Sequence[str]) -> list[StoredSchedule]:
    return _by_name(connection, _BY_NAME, names, namespace=database.namespace)


def load_sorted(connection: Connection, database: Database, names: Sequence[str]) -> list[StoredSchedule]:
    """Like `load`. Looking up many sorted names costs more than listing their range, if that holds few."""
    if len(names) > 100:
        within = select(schedules.c.name).where(
            database.holds(schedules), schedules.c.name.between(names[0], names[-1])
        )
        stored = set(connection.scalars(using(within, schedules).limit(len(names))).all())
        if len(stored) < len(names):
            names = [name for name in names if name in stored]
    return load(connection, database, names)


def lock(connection: Connection, database: Database, names: Sequence[str]) -> list[StoredSchedule]:
    return _by_name(connection, _LOCKED, sorted(names), namespace=database.namespace)


def lock_group(connection: Connection, database: Database, group: str) -> None:
    """Its schedules' own locks would not do, since those that another is creating cannot be seen yet."""
    insert_many(connection, groups, ("namespace", "name"), [(database.namespace, group)])
    connection.execute(select(groups).where(database.holds(groups), groups.c.name == group).with_for_update())


def lock_due(
    connection: Connection, database: Database, names: Sequence[str], until_us: int
) -> list[StoredSchedule]:
    """Passes over those that another transaction is changing."""
    return _by_name(connection, _DUE, names, namespace=database.namespace, until_us=until_us)


def page(
    connection: Connection, database: Database, where: ScheduleFilter, after: str | None, limit: int
) -> list[StoredSchedule]:
    """In the order of their names."""
    query = _matching(_SELECT, where, after).limit(limit)
    return _read(connection.execute(query, {"namespace": database.namespace}))


def nth_name(
    connection: Connection, database: Database, where: ScheduleFilter, after: str | None, count: int
) -> list[str]:
    """The name with which a page of `count` would end, if there are so many."""
    query = _matching(select(schedules.c.name).where(database.holds(schedules)), where, after)
    return list(connection.scalars(query.offset(count - 1).limit(1)))


def _matching(query: Query, where: ScheduleFilter, after: str | None) -> Query:
    column = schedules.c
    exact = [name for name in ("task", "group", "state") if getattr(where, name) is not None]
    for name in exact:
        query = query.where(column[name] == getattr(where, name))
    if where.prefix:
        query = query.where(column.name >= where.prefix, column.name < where.prefix + "\U0010ffff")
    if where.contains:
        query = query.where(column.name.icontains(where.contains, autoescape=True))
    if after is not None:
        query = query.where(column.name > after)
    if where.until is not None:
        query = query.where(column.name <= where.until)
    # Few schedules are in any state but active, so that index narrows the search most.
    index = "state" if where.state not in (None, "active") else next(iter(exact), "PRIMARY")
    return using(query, schedules, index).order_by(column.name)


def names_in(connection: Connection, database: Database, group: str, needing_code: bool = False) -> list[str]:
    query = select(schedules.c.name).where(database.holds(schedules), schedules.c.group == group)
    return list(connection.scalars(query.where(schedules.c.needs_code) if needing_code else query))


def names_around(connection: Connection, database: Database, name: str) -> list[str]:
    """Where a misspelt name's original is likely to be."""
    column = schedules.c.name
    query = using(select(column), schedules).where(database.holds(schedules)).limit(40)
    before, after = (
        query.where(column < name).order_by(column.desc()),
        query.where(column > name).order_by(column),
    )
    return [*connection.scalars(before), *connection.scalars(after)]


def insert(connection: Connection, database: Database, new: Sequence[StoredSchedule], now_us: int) -> None:
    rows = _rows(database, new, now_us)
    try:
        insert_many(connection, schedules, ("namespace", "name", *_WRITTEN), rows, strict=True)
    except IntegrityError:
        raise RacedError("Others are creating schedules of the same names. Try again.") from None


def save(connection: Connection, database: Database, locked: Sequence[StoredSchedule], now_us: int) -> None:
    update_many(connection, schedules, _WRITTEN, _rows(database, locked, now_us))


def change(
    connection: Connection,
    database: Database,
    names: Sequence[str],
    changed: Callable[[StoredSchedule], StoredSchedule],
    now_us: int,
) -> list[StoredSchedule]:
    """Lock each, and write it back if `changed` returns another object. Returns them as they now are."""
    before = lock(connection, database, names)
    after = [changed(schedule) for schedule in before]
    save(
        connection, database, [new for old, new in zip(before, after, strict=True) if new is not old], now_us
    )
    return after


def flag(connection: Connection, database: Database, errors: dict[str, str | None], now_us: int) -> None:
    """Give schedules an error to show, or with None take it away."""

    def flagged(schedule: StoredSchedule) -> StoredSchedule:
        error = errors[schedule.definition.name]
        return schedule if error == schedule.error else schedule._replace(error=error and clip(error))

    change(connection, database, list(errors), flagged, now_us)


def check_again(connection: Connection, database: Database, names: Sequence[str], now_us: int) -> None:
    """Have the owner reconsider schedules that wait for a run which has now ended."""
    named = schedules.c.name.in_(names)
    statement = update(schedules).where(database.holds(schedules), named, schedules.c.next_check_us > now_us)
    connection.execute(using(statement, schedules).values(next_check_us=now_us))


def remove(connection: Connection, database: Database, names: Sequence[str]) -> None:
    for some in chunks(names, 500):
        connection.execute(delete(schedules).where(database.holds(schedules), schedules.c.name.in_(some)))


def forget_withdrawn(connection: Connection, ids: Sequence[str]) -> None:
    """Of these runs, remove those that were cancelled unsent, so that they can be added again."""
    unsent = delete(runs).where(
        runs.c.state == "cancelled", runs.c.sent_us.is_(None), runs.c.started_us.is_(None)
    )
    for some in chunks(ids, 500):
        found = using(select(runs.c.id), runs).where(runs.c.id.in_(some), runs.c.state == "cancelled")
        if cancelled := list(connection.scalars(found)):
            connection.execute(unsent.where(runs.c.id.in_(cancelled)))


def _by_name(
    connection: Connection, query: Query, names: Sequence[str], **values: object
) -> list[StoredSchedule]:
    found = []
    for some in chunks(names):
        execute = partial(connection.execute, parameters={"names": some, **values})
        found += _read(read_packed(connection, query, execute))
    return found


def _read(rows: Iterable[Any]) -> list[StoredSchedule]:
    return [
        StoredSchedule(
            Definition(*row[:_PROGRESS_AT]), Progress(*row[_PROGRESS_AT:_REST_AT]), *row[_REST_AT:]
        )
        for row in rows
    ]


def _rows(database: Database, some: Sequence[StoredSchedule], now_us: int) -> list[tuple[Any, ...]]:
    namespace = database.namespace
    return [
        (
            namespace,
            *one.definition,
            *one.progress,
            *one[2:],
            partition_of(one[0].name),
            *one.standing(now_us),
        )
        for one in some
    ]

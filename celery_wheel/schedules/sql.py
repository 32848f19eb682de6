"""Reading and writing schedules."""

from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter, itemgetter
from typing import Any

from sqlalchemy import Connection, bindparam, delete, select
from sqlalchemy.exc import IntegrityError

from celery_wheel.base.errors import StoreError
from celery_wheel.base.ids import partition_of
from celery_wheel.base.text import clip
from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, chunks, using
from celery_wheel.runs.rules.states import GRACE_US
from celery_wheel.runs.sql.searching import contains
from celery_wheel.schedules.blackouts import sql as blackouts
from celery_wheel.schedules.rules.definition import Definition
from celery_wheel.schedules.rules.stored import ScheduleState, StoredSchedule
from celery_wheel.schedules.rules.timetable import Progress
from celery_wheel.store.schema import groups, kept_runs, runs, schedules

# A stored schedule's own fields, beside its definition and its progress.
_OWN = tuple(name for name in StoredSchedule._fields if name not in ("definition", "progress"))
_READ = (*Definition._fields, *Progress._fields, *_OWN)
_definition_in, _progress_in, _own_in = (
    itemgetter(*map(_READ.index, names)) for names in (Definition._fields, Progress._fields, _OWN)
)
IS_NAMED = schedules.c.name.in_(bindparam("names")) & (schedules.c.namespace == bindparam("space"))
# The runs that a pause or a deletion withdraws.
IS_UNSENT = (runs.c.state == "waiting", runs.c.attempt == 0)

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
    """What a list of schedules is narrowed by."""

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
    """Load schedules by sorted names. Listing their range first is quicker, if few of them are stored."""
    if len(names) > 100:
        within = select(schedules.c.name).where(
            database.rows_of(schedules), schedules.c.name.between(names[0], names[-1])
        )
        stored = set(connection.scalars(using(within, schedules).limit(len(names))).all())
        if len(stored) < len(names):
            names = [name for name in names if name in stored]
    return load(connection, database, names)


def lock(connection: Connection, database: Database, names: Sequence[str]) -> list[StoredSchedule]:
    return _by_name(connection, _LOCKED, sorted(names), namespace=database.namespace)


def lock_with_unsent(
    connection: Connection, database: Database, name: str, now_us: int
) -> tuple[list[StoredSchedule], bool]:
    """Lock one schedule, and find in the same round trip whether it has runs that it has yet to send."""
    has_unsent = unsent_runs(database, now_us).where(runs.c.schedule == name).exists().label("has_unsent")
    values = {"names": [name], "namespace": database.namespace}
    found = connection.execute(_LOCKED.add_columns(has_unsent), values).all()
    return _read(found), any(row.has_unsent for row in found)


def lock_group(connection: Connection, database: Database, group: str) -> None:
    """Lock a group. Its schedules' locks would not do, since those that another is creating cannot be seen."""
    insert_rows(connection, groups, [{"name": group}], namespace=database.namespace)
    connection.execute(
        select(groups).where(database.rows_of(groups), groups.c.name == group).with_for_update()
    )


def lock_due(
    connection: Connection, database: Database, names: Sequence[str], until_us: int
) -> list[StoredSchedule]:
    """Lock those that are due. Passes over those that another transaction is changing."""
    return _by_name(connection, _DUE, names, namespace=database.namespace, until_us=until_us)


def page(
    connection: Connection, database: Database, where: ScheduleFilter, after: str | None, limit: int
) -> list[StoredSchedule]:
    """Read one page, in the order of the names."""
    query = _matching(_SELECT, where, after).limit(limit)
    return _read(connection.execute(query, {"namespace": database.namespace}))


def nth_name(
    connection: Connection, database: Database, where: ScheduleFilter, after: str | None, count: int
) -> list[str]:
    """Find the name with which a page of `count` would end, if there are so many."""
    query = _matching(select(schedules.c.name).where(database.rows_of(schedules)), where, after)
    return list(connection.scalars(query.offset(count - 1).limit(1)))


def _matching(query: Query, where: ScheduleFilter, after: str | None) -> Query:
    column = schedules.c
    exact = [name for name in ("task", "group", "state") if getattr(where, name) is not None]
    for name in exact:
        query = query.where(column[name] == getattr(where, name))
    if where.prefix:
        query = query.where(column.name >= where.prefix, column.name < where.prefix + "\U0010ffff")
    if where.contains:
        query = query.where(contains(column.name, where.contains))
    if after is not None:
        query = query.where(column.name > after)
    if where.until is not None:
        query = query.where(column.name <= where.until)
    # Few schedules are in any state but active, so that index narrows the search most.
    index = "state" if where.state not in (None, "active") else next(iter(exact), "PRIMARY")
    return using(query, schedules, index).order_by(column.name)


def names_in(connection: Connection, database: Database, group: str, needing_code: bool = False) -> list[str]:
    query = select(schedules.c.name).where(database.rows_of(schedules), schedules.c.group == group)
    return list(connection.scalars(query.where(schedules.c.needs_code) if needing_code else query))


def names_around(connection: Connection, database: Database, name: str) -> list[str]:
    """List the names that sort near one, among which a misspelt name's original is likely to be."""
    column = schedules.c.name
    query = using(select(column), schedules).where(database.rows_of(schedules)).limit(40)
    before, after = (
        query.where(column < name).order_by(column.desc()),
        query.where(column > name).order_by(column),
    )
    return [*connection.scalars(before), *connection.scalars(after)]


def insert(connection: Connection, database: Database, new: Sequence[StoredSchedule], now_us: int) -> None:
    """Add schedules. Raises `RacedError` if a name is taken."""
    try:
        insert_rows(
            connection, schedules, _rows(new, now_us), strict=True, namespace=database.namespace, turn_us=0
        )
    except IntegrityError:
        raise RacedError("Others are creating schedules of the same names. Try again.") from None


def save(connection: Connection, database: Database, locked: Sequence[StoredSchedule], now_us: int) -> None:
    update_rows(connection, schedules, _rows(locked, now_us), namespace=database.namespace)


def save_definitions(
    connection: Connection,
    database: Database,
    edits: Sequence[tuple[StoredSchedule, StoredSchedule]],
    created: Sequence[StoredSchedule],
    now_us: int,
) -> None:
    """Store edited schedules, each given as it was and as it is to be, and new ones, with the blackouts they use."""
    edited = [new for _, new in edits]
    save(connection, database, edited, now_us)
    insert(connection, database, created, now_us)
    blackouts.remove_uses(
        connection, database, [old.name for old, _ in edits if old.definition.blackout_names]
    )
    used = {one.name: names for one in (*edited, *created) if (names := one.definition.blackout_names)}
    blackouts.add_uses(connection, database, used)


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


def unsent_runs(database: Database, now_us: int) -> Query:
    """Select the ids of the runs that schedules have yet to send.

    A schedule adds a run only when that is due, so the index passes over its history and over future delays.
    """
    query = using(select(runs.c.id), runs, "state").where(database.rows_of(runs), *IS_UNSENT)
    return query.where(runs.c.due_us < now_us + GRACE_US)


def remove(connection: Connection, database: Database, names: Sequence[str]) -> None:
    for some in chunks(names, 500):
        connection.execute(delete(schedules).where(database.rows_of(schedules), schedules.c.name.in_(some)))
        connection.execute(
            delete(kept_runs).where(database.rows_of(kept_runs), kept_runs.c.schedule.in_(some))
        )
    blackouts.remove_uses(connection, database, names)


def forget_withdrawn(connection: Connection, database: Database, ids: Sequence[str]) -> set[str]:
    """Delete those of these runs that were cancelled unsent, so that they can be added again.

    Returns the ids of the others that exist.
    """
    is_withdrawn = (runs.c.state == "cancelled") & runs.c.sent_us.is_(None) & runs.c.started_us.is_(None)
    query = using(select(runs.c.id, is_withdrawn), runs).where(database.rows_of(runs))
    kept = set[str]()
    for some in chunks(ids, 500):
        found = connection.execute(query.where(runs.c.id.in_(some))).all()
        kept.update(id for id, withdrawn in found if not withdrawn)
        if gone := [id for id, withdrawn in found if withdrawn]:
            connection.execute(delete(runs).where(runs.c.id.in_(gone), is_withdrawn))
    return kept


def _by_name(
    connection: Connection, query: Query, names: Sequence[str], **values: object
) -> list[StoredSchedule]:
    return [
        one
        for some in chunks(names)
        for one in _read(connection.execute(query, {"names": some, **values}).all())
    ]


def _read(rows: Iterable[Any]) -> list[StoredSchedule]:
    return [
        StoredSchedule(
            Definition._make(_definition_in(row)), Progress._make(_progress_in(row)), *_own_in(row)
        )
        for row in map(tuple, rows)
    ]


# A whole row of the table. A dict for each would make storing a million schedules much slower.
_Row = namedtuple("_Row", (*_READ, "partition", "state", "next_check_us"))  # type: ignore[misc]
_own_of = attrgetter(*_OWN)


def _rows(some: Sequence[StoredSchedule], now_us: int) -> list[_Row]:
    return [
        _Row._make(
            (
                *one.definition,
                *one.progress,
                *_own_of(one),
                partition_of(one.definition.name),
                *one.state_and_next_check(now_us),
            )
        )
        for one in some
    ]

"""Searches that no index can answer, made cheap by reading only a bounded stretch of an index for each page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, Table, func, or_, select

from celery_wheel.base.page import Page, bad_cursor
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, together, using
from celery_wheel.db.store import Store
from celery_wheel.runs.rules.search import Position, position_of

MOST_READ = 10_000
_ENDED = "end"


class Scan(NamedTuple):
    """A walk in order of time along an index, whose name and first column is `column`, for each of `values`."""

    table: Table
    time: ColumnElement[int]
    column: str
    values: Sequence[str]
    conditions: Sequence[ColumnElement[bool]]
    oldest_first: bool = False
    since_us: int | None = None
    # For one page it reads at most so many rows for each value, in each database.
    most_read: int = MOST_READ


def contains(column: Any, text: str) -> ColumnElement[bool]:
    """Match any part of a column, in any case.

    SQLite, and PostgreSQL under our collation, lower only ASCII. So the text's other letters are lowered by name.
    """
    text, lowered = text.lower(), func.lower(column, type_=column.type)
    for letter in sorted(set(text)):
        if not letter.isascii() and len(capital := letter.upper()) == 1 and capital != letter:
            lowered = func.replace(lowered, capital, letter, type_=column.type)
    return lowered.contains(text, autoescape=True)


def find_ids(store: Store, scans: Sequence[Scan], after: str | None, limit: int) -> Page[str]:
    """Take each scan a step further, and return the ids of up to `limit` rows of each.

    The page may be short or empty, and yet have a `next`, which holds where every scan stopped.
    """
    cursors = [""] * len(scans) if after is None else after.split("~")
    if len(cursors) != len(scans):
        raise bad_cursor(after)
    page = Page[str]()
    for number, scan in enumerate(scans):
        if cursors[number] != _ENDED:
            found, stop = _step(store, scan, position_of(cursors[number] or None), limit)
            page += [one.id for one in found]
            cursors[number] = f"{stop.at_us}_{stop.id}" if stop else _ENDED
    page.next = None if set(cursors) <= {_ENDED} else "~".join(cursors)
    return page


def count(store: Store, scan: Scan, most: int) -> int:
    """Count the rows that meet a scan's conditions. It gives `most` once it has read so many, whatever they are."""

    def read(connection: Connection, database: Database) -> list[int]:
        (value,) = scan.values
        along = _along(database, scan, value, None)
        # The index alone tells that, where the conditions would fetch each row.
        if connection.execute(along.offset(most - 1).limit(1)).first():
            return [most]
        return [
            connection.scalar(select(func.count()).select_from(along.where(*scan.conditions).subquery())) or 0
        ]

    return min(sum(store.gather(read)), most)


def _step(
    store: Store, scan: Scan, after: Position | None, limit: int
) -> tuple[list[Position], Position | None]:
    """Return the next matching rows, and where to go on from unless that was all."""

    def read(connection: Connection, database: Database, narrow: Any) -> Sequence[Row[Any]]:
        queries = (narrow(_along(database, scan, value, after)) for value in scan.values)
        return connection.execute(together(queries)).all()

    def gather(narrow: Any) -> list[Position]:
        rows = store.gather(read, narrow=narrow)
        return sorted((Position._make(row) for row in rows), reverse=not scan.oldest_first)

    # This reads the index alone. Stopping at the nearest of these keeps the rows in order across pages.
    stop = next(iter(gather(lambda query: query.offset(scan.most_read - 1).limit(1))), None)
    conditions = [*scan.conditions, *([] if stop is None else _not_beyond(scan, stop))]
    found = gather(lambda query: query.where(*conditions).limit(limit + 1))
    return found[:limit], found[limit - 1] if len(found) > limit else stop


def _along(database: Database, scan: Scan, value: str, after: Position | None) -> Query:
    table, time, id = scan.table, scan.time, scan.table.c.id
    query = using(select(time, id), table, scan.column).where(
        database.rows_of(table), table.c[scan.column] == value
    )
    if scan.since_us is not None:
        query = query.where(time >= scan.since_us)
    if after and scan.oldest_first:
        query = query.where(time >= after.at_us, or_(time != after.at_us, id > after.id))
    elif after:
        query = query.where(time <= after.at_us, or_(time != after.at_us, id < after.id))
    return query.order_by(time, id) if scan.oldest_first else query.order_by(time.desc(), id.desc())


def _not_beyond(scan: Scan, stop: Position) -> list[ColumnElement[bool]]:
    time, id = scan.time, scan.table.c.id
    if scan.oldest_first:
        return [time <= stop.at_us, or_(time != stop.at_us, id <= stop.id)]
    return [time >= stop.at_us, or_(time != stop.at_us, id >= stop.id)]

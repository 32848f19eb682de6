"""Reads and writes the tables of limits. Whoever writes must hold `lock`."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, func, select

from celery_wheel.base.ids import digest_of
from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, chunks, together, using
from celery_wheel.limits.rules.ledger import KeyName, Place, Usage, round_of
from celery_wheel.limits.rules.needs import Need
from celery_wheel.store.schema import limit_keys, limit_places, limits, partitions

# The row of `limits` that stands for them all.
ALL = ""

HOLDS_VERSION = select(partitions.c.holds_version).where(
    partitions.c.namespace == bindparam("space"), partitions.c.partition == bindparam("of_partition")
)
_LOCK = select(HOLDS_VERSION.scalar_subquery()).where(
    limits.c.namespace == bindparam("space"), limits.c.name == ALL
)
_LOCK = _LOCK.with_for_update()
_IS_KEY, _IS_PLACE = limit_keys.c.digest.in_(bindparam("ids")), limit_places.c.ticket.in_(bindparam("ids"))
_USAGE = limit_keys.c["limit_name", "key", "running", "reserved", "waiting", "next_start_us", "next_check_us"]
_READ_KEYS = using(select(*_USAGE), limit_keys).where(_IS_KEY)
_DELETE_KEYS = delete(limit_keys).where(_IS_KEY)
SELECT_PLACES: Query = select(
    *limit_places.c["ticket", "needs", "rank", "since_us", "state", "shares", "round", "worker"]
)
_READ_PLACES = using(SELECT_PLACES, limit_places).where(_IS_PLACE)
_DELETE_PLACES = delete(limit_places).where(_IS_PLACE)
_IN_LINE_ORDER = limit_places.c["rank", "round", "since_us", "ticket"]
# A statement that asks many lines at once comes in these few sizes, so that each is compiled once.
_SIZES = (1, 2, 4, 8, 16, 32)


def lock(connection: Connection, database: Database) -> int | None:
    """Wait until no other transaction is changing any limit. Returns `holds_version`, to save a statement."""
    values = {"space": database.namespace, "of_partition": 0}
    while (row := connection.execute(_LOCK, values).first()) is None:
        insert_rows(connection, limits, [{"name": ALL, "seen_us": 0}], namespace=database.namespace)
    version: int | None = row[0]
    return version


def read_usages(
    connection: Connection, database: Database, keys: Iterable[KeyName]
) -> list[tuple[Usage, int | None]]:
    """Return the usage of each of these keys that has a row, and when it is to be checked."""
    found = _by_ids(connection, _READ_KEYS, [digest(database, *key) for key in keys])
    return [(Usage(*fields), next_check_us) for *fields, next_check_us in found]


def write_usages(
    connection: Connection,
    database: Database,
    kept: Sequence[tuple[Usage, int | None]],
    gone: Iterable[KeyName],
) -> None:
    for some in chunks(sorted(digest(database, *key) for key in gone)):
        connection.execute(_DELETE_KEYS, {"ids": some})
    rows = [
        {
            "digest": digest(database, usage.limit, usage.key),
            "limit_name": usage.limit,
            "key": usage.key,
            "running": usage.running,
            "reserved": usage.reserved,
            "waiting": usage.waiting,
            "next_start_us": usage.next_start_us,
            "next_check_us": next_check_us,
        }
        for usage, next_check_us in kept
    ]
    update_rows(connection, limit_keys, rows, namespace=database.namespace)


def read_places(connection: Connection, tickets: Collection[str]) -> list[Place]:
    return list(map(place_of, _by_ids(connection, _READ_PLACES, tickets)))


def write_places(
    connection: Connection, database: Database, kept: Sequence[Place], gone: Iterable[str]
) -> None:
    """Store places. Those that have just joined a fair line get their rounds here, in the order given."""
    for some in chunks(sorted(gone)):
        connection.execute(_DELETE_PLACES, {"ids": some})
    rows = [_row_of(database, place) for place in kept]
    if joining := [
        (place, row) for place, row in zip(kept, rows, strict=True) if row["lane"] and place.round is None
    ]:
        _give_rounds(connection, joining)
    update_rows(connection, limit_places, rows, namespace=database.namespace)


def first_in_lines(connection: Connection, database: Database, counts: Mapping[KeyName, int]) -> list[Place]:
    """Return so many places from the head of each key's line. Those of one line are in their order."""
    asked = [(digest(database, *key), count) for key, count in counts.items()]
    found = [row for _, rows in _ask_each(connection, _heads, asked, ("", 0)) for row in rows]
    return sorted(map(place_of, found), key=lambda one: (one.rank, one.round, one.since_us, one.ticket))


def place_of(row: Any) -> Place:
    """Make a place of a row of `SELECT_PLACES`."""
    ticket, needs, rank, since_us, state, shares, round, worker = row
    run, _, attempt = ticket.partition(":")
    return Place(run, int(attempt), _read_needs(needs), rank, since_us, state, shares, round, worker=worker)


def digest(database: Database, *parts: object) -> str:
    """Return the short name under which a key or a tenant's lane is indexed."""
    return _digest(database.namespace, *parts)


@lru_cache(maxsize=4096)
def _digest(*parts: object) -> str:
    return digest_of(json.dumps(parts))


@lru_cache(maxsize=4096)
def _read_needs(text: str) -> tuple[Need, ...]:
    return tuple(Need(*fields) for fields in json.loads(text))


def _row_of(database: Database, place: Place) -> dict[str, Any]:
    need = place.awaited
    return {
        "ticket": place.ticket,
        "needs": json.dumps(place.needs),
        "rank": place.rank,
        "since_us": place.since_us,
        "state": place.state,
        "shares": place.shares,
        "round": place.round or 0,
        "worker": place.worker,
        "holder": place.ticket if place.shares else None,
        "limit_name": need and need.limit,
        "line": need and digest(database, need.limit, need.key),
        "lane": digest(database, *need, place.rank) if need and need.tenant is not None else None,
    }


def _give_rounds(connection: Connection, joining: Sequence[tuple[Place, dict[str, Any]]]) -> None:
    lines = {(row["line"], row["rank"]) for _, row in joining}
    current = _values(connection, _first_rounds, list(lines))
    last = _values(connection, _last_rounds, list({(row["lane"],) for _, row in joining}))
    for place, row in joining:
        line, lane = (row["line"], row["rank"]), (row["lane"],)
        row["round"] = place.round = round_of(place, current[line], last[lane])
        last[lane] = max(place.round, last[lane] or 0)
        if current[line] is None:
            current[line] = place.round


@cache
def _heads(size: int) -> Query:
    line = using(SELECT_PLACES, limit_places, "line").order_by(*_IN_LINE_ORDER)
    each = [line.where(limit_places.c.line == _nth(n, 0)).limit(_nth(n, 1)) for n in range(size)]
    return together(each) if size > 1 else each[0]


@cache
def _first_rounds(size: int) -> Query:
    first = select(func.min(limit_places.c.round))
    each = (
        first.where(limit_places.c.line == _nth(n, 0), limit_places.c.rank == _nth(n, 1)) for n in range(size)
    )
    return select(*(one.scalar_subquery() for one in each))


@cache
def _last_rounds(size: int) -> Query:
    last = select(func.max(limit_places.c.round))
    return select(*(last.where(limit_places.c.lane == _nth(n, 0)).scalar_subquery() for n in range(size)))


def _nth(question: int, field: int) -> Any:
    return bindparam(f"q{question}_{field}")


def _ask_each(
    connection: Connection, query: Callable[[int], Query], asked: Sequence[Any], filler: tuple[Any, ...]
) -> Iterator[tuple[Sequence[Any], Sequence[Row[Any]]]]:
    """Put many questions in few statements, with one look into an index for each however long its line is."""
    for some in chunks(asked, _SIZES[-1]):
        size = next(size for size in _SIZES if size >= len(some))
        padded = [*some, *[filler] * (size - len(some))]
        values = {f"q{n}_{field}": value for n, one in enumerate(padded) for field, value in enumerate(one)}
        yield some, connection.execute(query(size), values).all()


def _values(
    connection: Connection, query: Callable[[int], Query], asked: Sequence[Any]
) -> dict[Any, int | None]:
    answers = _ask_each(connection, query, asked, asked[0])
    return {one: value for some, (row,) in answers for one, value in zip(some, row, strict=False)}


def _by_ids(connection: Connection, query: Query, ids: Collection[str]) -> list[Any]:
    return [row for some in chunks(sorted(ids)) for row in connection.execute(query, {"ids": some})]

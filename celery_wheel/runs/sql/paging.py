"""Reads pages of runs and of workflow runs, in order of time. Both tables are indexed alike."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Row, Table, bindparam, func, or_, select

from celery_wheel.db.database import Database
from celery_wheel.db.queries import Query, together, using
from celery_wheel.db.store import Store
from celery_wheel.runs.rules.search import Position, Search
from celery_wheel.store.schema import SMALL_RUN_COLUMNS, runs, workflow_runs

_TIME = {runs: runs.c.due_us, workflow_runs: workflow_runs.c.created_us}
_COLUMNS = {runs: SMALL_RUN_COLUMNS, workflow_runs: list(workflow_runs.c)}
_FAR_US = 2**62
# How many entries of an index are read to tell how many there are.
_SAMPLES = (500, 10_000)


def page(
    connection: Connection, database: Database, table: Table, search: Search, limit: int
) -> list[Row[Any]]:
    """Read the first `limit` rows by time, and return them in no order."""
    index = _best_index(connection, database, table, search)
    query = _page(table, tuple(search.states), tuple(search.equal), index, search.oldest_first)
    return list(connection.execute(query, {**_values(database, search), "limit": limit}))


def count(store: Store, table: Table, search: Search) -> Counter[str]:
    """Count the rows of a search in every database, for each state."""
    return sum((database.call(_count, table, search) for database in store.databases), Counter())


def _count(connection: Connection, database: Database, table: Table, search: Search) -> Counter[str]:
    index, state = _best_index(connection, database, table, search), table.c.state
    query = _in_span(table, index, state, func.count()).where(state.in_(search.states))
    query = query.where(*(table.c[name] == bindparam(name) for name in search.equal)).group_by(state)
    return Counter(dict(connection.execute(query, _values(database, search)).all()))


def _best_index(connection: Connection, database: Database, table: Table, search: Search) -> str:
    index = next(iter(search.equal), "state")
    # PostgreSQL chooses well by itself.
    if index in ("state", "key") or search.is_of_any_state or connection.dialect.name == "postgresql":
        return index
    return sparser_index(connection, database, table, search)


def sparser_index(
    connection: Connection,
    database: Database,
    table: Table,
    search: Search,
    samples: Sequence[int] = _SAMPLES,
) -> str:
    """Choose the index in which a search by one column and by state has fewer rows to pass over.

    A busy schedule's few failures are soonest found by their state, and a quiet one's by the schedule. Ever
    longer samples of both are read until one runs out. If neither does, the one that reaches further wins.
    MySQL left to itself reads a busy schedule's whole history, as the benchmark `paging` shows.
    """
    name = next(iter(search.equal))
    query = _reaches(table, tuple(search.states), name, search.oldest_first)
    sign = 1 if search.oldest_first else -1
    for sampled in samples:
        found = connection.execute(query, {**_values(database, search), "sampled": sampled}).one()
        by_name, *by_states = (_FAR_US if at_us is None else sign * at_us for at_us in found)
        if _FAR_US in (by_name, min(by_states)):
            break
    return "state" if min(by_states) > by_name else name


def _values(database: Database, search: Search) -> dict[str, object]:
    since_us = -_FAR_US if search.since_us is None else search.since_us
    until_us = _FAR_US if search.until_us is None else search.until_us
    if search.oldest_first:
        after = search.after or Position(-_FAR_US, "")
        since_us = max(since_us, after.at_us)
    else:
        after = search.after or Position(_FAR_US, "")
        until_us = min(until_us, after.at_us)
    span = {"since_us": since_us, "until_us": until_us, "after_us": after.at_us, "after_id": after.id}
    return {"namespace": database.namespace, **span, **search.equal}


@lru_cache(maxsize=128)
def _page(
    table: Table, states: tuple[str, ...], names: tuple[str, ...], index: str, oldest_first: bool
) -> Query:
    """Build the query of a page. Its ids are found first, as a rule in the index alone, and then their rows."""
    at_us, id, state = _TIME[table], table.c.id, table.c.state
    is_beyond = id > bindparam("after_id") if oldest_first else id < bindparam("after_id")
    query = _in_span(table, index, at_us, id).where(or_(at_us != bindparam("after_us"), is_beyond))
    query = query.where(*(table.c[name] == bindparam(name) for name in names))
    query = _ordered(query, oldest_first).limit(bindparam("limit"))
    # That index is in order of time only within one state.
    parts = [state == one for one in states] if index == "state" else [state.in_(states)]
    found = together(map(query.where, parts)).subquery().select()
    first = _ordered(found, oldest_first).limit(bindparam("limit")).subquery()
    return using(select(*_COLUMNS[table]).join_from(first, table, id == first.c.id), table)


@lru_cache(maxsize=128)
def _reaches(table: Table, states: tuple[str, ...], name: str, oldest_first: bool) -> Query:
    """Select the time that a sample of each index reaches, or null if there is less than a sample."""

    def reach(index: str, value: Any) -> Query:
        query = _in_span(table, index, _TIME[table]).where(table.c[index] == value)
        return _ordered(query, oldest_first).offset(bindparam("sampled")).limit(1).scalar_subquery()

    return select(reach(name, bindparam(name)), *(reach("state", state) for state in states))


def _in_span(table: Table, index: str, *columns: Any) -> Query:
    return using(select(*columns), table, index).where(
        table.c.namespace == bindparam("namespace"),
        _TIME[table].between(bindparam("since_us"), bindparam("until_us")),
    )


def _ordered(query: Query, oldest_first: bool) -> Query:
    """Order a query by all that it selects."""
    return query.order_by(*(column if oldest_first else column.desc() for column in query.selected_columns))

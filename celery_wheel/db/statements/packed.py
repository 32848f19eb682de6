"""Reading many wide rows. PyMySQL takes a microsecond for each value, so MySQL sends most of a row as one."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from sqlalchemy import Connection, CursorResult, func, null

from celery_wheel.db.statements.bulk import Query

# The server is slow to escape long text, and cannot put bytes in JSON.
_LOOSE = ("call", "message")


def read_packed(
    connection: Connection, query: Query, execute: Callable[[Query], CursorResult[Any]]
) -> Sequence[Sequence[Any]]:
    """The rows of a query that is made only once. From MySQL, a boolean comes as 0 or 1."""
    if connection.dialect.name != "mysql":
        return execute(query).all()
    packed_query, places = _packed(query)
    found = execute(packed_query).all()
    rows: list[list[Any]] = json.loads(f"[{','.join([one[0] for one in found])}]")
    for source, place in enumerate(places, 1):
        for row, one in zip(rows, found, strict=True):
            row[place] = one[source]
    return rows


@cache
def _packed(query: Query) -> tuple[Query, list[int]]:
    columns = list(query.selected_columns)
    places = [place for place, column in enumerate(columns) if column.name in _LOOSE]
    array = func.json_array(*(null() if column.name in _LOOSE else column for column in columns))
    return query.with_only_columns(array, *(columns[place] for place in places)), places

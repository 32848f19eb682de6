"""Statements over a list of run ids, which a worker repeats for every task and a node for every batch.

SQLAlchemy expands `IN` afresh at each call, and the driver then escapes each id. That costs twice as much as the
round trip, so the statement is compiled once and the ids are written into it.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, CursorResult, Dialect, literal_column
from sqlalchemy.sql.compiler import ExpandedState

from celery_wheel.db.statements.bulk import Query
from celery_wheel.db.statements.literals import literal_of, literals_of
from celery_wheel.store.schema import runs

_PLACE = "<ids>"
IS_LISTED = runs.c.id.bool_op("IN")(literal_column(f"({_PLACE})"))


def on_ids(
    connection: Connection, statement: Query, ids: Sequence[str], values: Mapping[str, Any]
) -> CursorResult[Any]:
    """`statement` has the condition `IS_LISTED`. In an update, a value named for a column sets it."""
    expanded = _expand(connection.dialect, statement, tuple(values))
    named = {**expanded.parameters, **values}
    parameters = (
        named if expanded.positiontup is None else tuple(named[name] for name in expanded.positiontup)
    )
    # An id that would need escaping was spoiled by hand, and must not hold up the others.
    listed = literals_of(tuple(ids)) or filter(None, map(literal_of, ids))
    return connection.exec_driver_sql(
        expanded.statement.replace(_PLACE, ",".join(listed) or "NULL"), parameters
    )


@lru_cache(maxsize=256)
def _expand(dialect: Dialect, statement: Query, names: tuple[str, ...]) -> ExpandedState:
    compiled = statement.compile(dialect=dialect, column_keys=[name for name in names if name in runs.c])
    expanded: ExpandedState = compiled.construct_expanded_state(dict.fromkeys(names))
    return expanded

"""Statements over a list of ids that a worker repeats for every task.

SQLAlchemy expands `IN` afresh at each call, which costs twice as much as the driver's whole round trip.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, Dialect, Update
from sqlalchemy.sql.compiler import ExpandedState, SQLCompiler


def update_ids(
    connection: Connection, statement: Update, ids: Sequence[str], values: Mapping[str, Any]
) -> int:
    """`statement` has the parameter `ids`, and those in `values`. Returns how many rows it matched."""
    expanded = _expand(connection.dialect, statement, len(ids), tuple(values))
    named = {
        **expanded.parameters,
        **values,
        **dict(zip(expanded.parameter_expansion["ids"], ids, strict=True)),
    }
    parameters = (
        named if expanded.positiontup is None else tuple(named[name] for name in expanded.positiontup)
    )
    return connection.exec_driver_sql(expanded.statement, parameters).rowcount


@lru_cache(maxsize=256)
def _expand(dialect: Dialect, statement: Update, count: int, names: tuple[str, ...]) -> ExpandedState:
    compiled = statement.compile(dialect=dialect)
    assert isinstance(compiled, SQLCompiler)
    return compiled.construct_expanded_state({**dict.fromkeys(names), "ids": [""] * count})

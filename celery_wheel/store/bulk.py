"""Writing many rows at once.

Rows go to the driver as plain tuples. SQLAlchemy's own handling of each row's parameters would cost as much as
all the rest of a burst's commit.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

from sqlalchemy import Connection, Dialect, String, Table, Update

T = TypeVar("T")
# A select of any columns. Its type's parameters differ between releases of SQLAlchemy.
Query = Any
Rows = Sequence[tuple[Any, ...]]

CHUNK = 2000


def chunks(items: Sequence[T], size: int = CHUNK) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def using(statement: Query, table: Table, index: str = "PRIMARY") -> Query:
    """Name MySQL's index. Its statistics lag behind a table that has just grown, and a scan locks every row."""
    name = index if index == "PRIMARY" else f"{table.name}_{index}"
    hint = f"FORCE INDEX ({name})"
    if isinstance(statement, Update):
        return statement.with_hint(hint, dialect_name="mysql")
    return statement.with_hint(table, hint, "mysql")


def insert_many(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    """A row that is there already, by any unique key, is left as it is."""
    if rows:
        connection.exec_driver_sql(_insert(connection.dialect, table, columns, ()), list(rows))


def update_many(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    """Each row is its primary key and then `columns`. The caller must have locked it, so that it exists.

    It is written as an insert that collides, since that is the only kind of statement that PyMySQL batches.
    """
    if not rows:
        return
    given = (*table.primary_key.columns.keys(), *columns)
    required = [c for c in table.c if c.name not in given and not c.nullable and c.server_default is None]
    fillers = tuple(
        "" if isinstance(column.type, String) else column.type.python_type() for column in required
    )
    statement = _insert(connection.dialect, table, (*given, *(c.name for c in required)), columns)
    connection.exec_driver_sql(statement, [row + fillers for row in rows])


@cache
def _insert(dialect: Dialect, table: Table, columns: tuple[str, ...], updated: tuple[str, ...]) -> str:
    quote = dialect.identifier_preparer.quote_identifier
    marks = ",".join(["?" if dialect.paramstyle == "qmark" else "%s"] * len(columns))
    insert = f"INSERT INTO {table.name} ({', '.join(map(quote, columns))}) VALUES ({marks})"
    names = list(map(quote, updated))
    if dialect.name == "mysql":
        changes = ", ".join(f"{name} = VALUES({name})" for name in names)
        return f"{insert} ON DUPLICATE KEY UPDATE {changes or 'namespace = namespace'}"
    if not names:
        return f"{insert} ON CONFLICT DO NOTHING"
    key = ", ".join(map(quote, table.primary_key.columns.keys()))
    return f"{insert} ON CONFLICT ({key}) DO UPDATE SET {', '.join(f'{n} = excluded.{n}' for n in names)}"

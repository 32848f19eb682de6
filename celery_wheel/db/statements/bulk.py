"""Writing many rows at once.

SQLAlchemy's handling of each row, and a driver's of each value, would each cost more than all the rest of a
burst's commit. So statements are put together here, a column at a time.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from itertools import chain
from typing import Any, TypeVar

from sqlalchemy import Connection, Dialect, String, Table, union_all
from sqlalchemy.exc import DBAPIError

from celery_wheel.db.statements.literals import literal_of, literals_of

T = TypeVar("T")
# A select of any columns. Its type's parameters differ between releases of SQLAlchemy.
Query = Any
Rows = Sequence[tuple[Any, ...]]

CHUNK = 2000
# At up to 4 bytes a character, a statement stays well within the 16 MB that MariaDB accepts.
_MOST_CHARACTERS = 1_000_000


def chunks(items: Sequence[T], size: int = CHUNK) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def using(statement: Query, table: Table, index: str = "PRIMARY") -> Query:
    """Name the index to read.

    MySQL's statistics lag behind a table that has just grown, and a scan locks every row. SQLite keeps none.
    """
    in_mysql = in_sqlite = f"{table.name}_{index}"
    if index == "PRIMARY":
        in_mysql, in_sqlite = index, f"sqlite_autoindex_{table.name}_1"
    for kind, hint in (("mysql", f"FORCE INDEX ({in_mysql})"), ("sqlite", f"INDEXED BY {in_sqlite}")):
        statement = statement.with_hint(text=hint, selectable=table, dialect_name=kind)
    return statement


def together(queries: Iterable[Query]) -> Query:
    """The rows of them all in one round trip, each query keeping its own order and limit."""
    return union_all(*(query.subquery().select() for query in queries))


def insert_many(
    connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows, strict: bool = False
) -> None:
    """A row that is there already, by any unique key, is left as it is, or with `strict` raises IntegrityError."""
    if strict and len(rows) > 1 and connection.dialect.name == "postgresql":
        _copy(connection, table, columns, rows)
        return
    ending = "" if strict else _on_conflict(connection.dialect, table, ())
    _write(connection, _insert(connection.dialect, table, columns), rows, ending)


def update_many(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    """Each row is its primary key and then `columns`. The caller must have locked it, so that it exists.

    It is written as an insert that collides, which is one statement for many rows on every database.
    """
    if not rows:
        return
    given = (*table.primary_key.columns.keys(), *columns)
    required = [c for c in table.c if c.key not in given and not c.nullable and c.server_default is None]
    fillers = tuple(
        "" if isinstance(column.type, String) else column.type.python_type() for column in required
    )
    insert = _insert(connection.dialect, table, (*given, *(c.key for c in required)))
    _write(
        connection, insert, [row + fillers for row in rows], _on_conflict(connection.dialect, table, columns)
    )


def _copy(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    """PostgreSQL takes twice as long over an INSERT. SQLAlchemy has no COPY, so this goes to the driver."""
    dialect, cursor = connection.dialect, connection.connection.cursor()
    statement = f"COPY {_target(dialect, table, columns)} FROM STDIN"
    try:
        with closing(cursor), cursor.copy(statement) as copy:
            for row in rows:
                copy.write_row(row)
    except dialect.loaded_dbapi.Error as error:
        raise DBAPIError.instance(statement, None, error, dialect.loaded_dbapi.Error) from error


def _write(connection: Connection, insert: str, rows: Rows, ending: str) -> None:
    if rows and connection.dialect.name == "sqlite":
        connection.exec_driver_sql(f"{insert} ({','.join('?' * len(rows[0]))}) {ending}", list(rows))
        return
    for some in chunks(rows):
        for values, parameters in _values(some):
            connection.exec_driver_sql(f"{insert} {values} {ending}", parameters)


def _values(rows: Rows) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """The rows as SQL, in pieces that fit a statement."""
    if len(rows) == 1:
        yield _one_row(rows[0])
        return
    columns = list(zip(*rows, strict=True))
    texts = (column for column in columns if isinstance(next(filter(None, column), 0), str | bytes))
    size = sum(sum(map(len, filter(None, column))) for column in texts)
    if size > _MOST_CHARACTERS:
        for some in chunks(rows, max(len(rows) * _MOST_CHARACTERS // size * 3 // 4, 1)):
            yield from _values(some)
        return
    cells, bound = [], []
    for column in columns:
        if (literals := literals_of(column)) is None:
            bound.append(column)
        cells.append(literals or ["%s"] * len(rows))
    values = f"({'),('.join(map(','.join, zip(*cells, strict=True)))})"
    yield values, tuple(chain.from_iterable(zip(*bound, strict=True)))


def _one_row(row: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    cells = [literal_of(value) or "%s" for value in row]
    return f"({','.join(cells)})", tuple(
        value for value, cell in zip(row, cells, strict=True) if cell == "%s"
    )


def _insert(dialect: Dialect, table: Table, columns: tuple[str, ...]) -> str:
    return f"INSERT INTO {_target(dialect, table, columns)} VALUES"


@cache
def _target(dialect: Dialect, table: Table, columns: tuple[str, ...]) -> str:
    return f"{table.name} ({', '.join(_stored_names(dialect, table, columns))})"


def _stored_names(dialect: Dialect, table: Table, columns: Iterable[str]) -> list[str]:
    return [dialect.identifier_preparer.quote_identifier(table.c[key].name) for key in columns]


@cache
def _on_conflict(dialect: Dialect, table: Table, updated: tuple[str, ...]) -> str:
    names = _stored_names(dialect, table, updated)
    if dialect.name in ("mysql", "mariadb"):
        changes = ", ".join(f"{name} = VALUES({name})" for name in names)
        return f"ON DUPLICATE KEY UPDATE {changes or 'namespace = namespace'}"
    if not names:
        return "ON CONFLICT DO NOTHING"
    key = ", ".join(_stored_names(dialect, table, table.primary_key.columns.keys()))
    return f"ON CONFLICT ({key}) DO UPDATE SET {', '.join(f'{n} = excluded.{n}' for n in names)}"

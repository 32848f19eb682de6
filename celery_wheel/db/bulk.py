"""Inserts and updates many rows with one statement.

SQLAlchemy's handling of each row, and a driver's of each value, would cost more than all the rest of a burst's
commit. So the statement is put together here, a column at a time. The benchmark `statements` times both ways.

In a transaction of ours, a small write that is not `strict` travels with the next statement or the COMMIT. It
takes its locks then, and its failure is raised there.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, Dialect, String, Table
from sqlalchemy.exc import DBAPIError

from celery_wheel.db.drivers.base import RESULT_UNUSED
from celery_wheel.db.queries import CHUNK

# All the rows of one call have the same fields or keys, which are the Python names of columns.
Rows = Sequence[NamedTuple] | Sequence[Mapping[str, Any]]
# The values of each column, in the order of the rows.
_Columns = dict[str, Sequence[Any]]

# At up to 4 bytes a character, a statement stays well within the 16 MB that MariaDB accepts.
_MOST_CHARACTERS = 1_000_000


def insert_rows(
    connection: Connection, table: Table, rows: Rows, /, *, strict: bool = False, **shared: Any
) -> None:
    """Insert rows. Each keyword gives a column the same value in all of them.

    A row that is there already, by any unique key, is left as it is. With `strict` it raises `IntegrityError`
    instead, which lets PostgreSQL take the rows by COPY, over twice as fast.
    """
    if not rows:
        return
    # A record may have many more fields than are set, and the server fills in the rest for less.
    given = _columns_of(rows, shared)
    columns = {name: values for name, values in given.items() if not _is_default(table.c[name], values)}
    if strict and len(rows) > 1 and connection.dialect.name == "postgresql":
        _copy(connection, table, columns)
    else:
        _insert(connection, table, columns, "" if strict else _on_conflict(connection.dialect, table, ()))


def update_rows(connection: Connection, table: Table, rows: Rows, /, **shared: Any) -> None:
    """Set the given columns of existing rows, found by their primary key. Keywords are as in `insert_rows`.

    The caller must have locked the rows. The statement is an insert that collides, since only that sets many
    rows to different values on every database, and so it would create a row that had been deleted.
    """
    if not rows:
        return
    columns = _columns_of(rows, shared)
    if missing := set(table.primary_key.columns.keys()) - columns.keys():
        raise ValueError(f"Rows of {table.name} cannot be found without {', '.join(sorted(missing))}.")
    updated = tuple(name for name in columns if not table.c[name].primary_key)
    columns = {name: [value] * len(rows) for name, value in _placeholders(table).items()} | columns
    _insert(connection, table, columns, _on_conflict(connection.dialect, table, updated))


def _columns_of(rows: Sequence[Any], shared: Mapping[str, Any]) -> _Columns:
    columns: _Columns
    if isinstance(first := rows[0], tuple):
        columns = dict(zip(rows[0]._fields, zip(*rows, strict=True), strict=True))
    else:
        columns = {name: [row[name] for row in rows] for name in first}
    return columns | {name: [value] * len(rows) for name, value in shared.items()}


def _is_default(column: Column[Any], values: Sequence[Any]) -> bool:
    """Whether every value is what the server stores in a column that an insert leaves out."""
    if values[0]:
        return False
    if column.server_default is None:
        return values.count(None) == len(values)
    return getattr(column.server_default, "arg", None) == "0" and values.count(0) == len(values)


@cache
def _placeholders(table: Table) -> dict[str, Any]:
    """Return a value for each column that an insert must name, even if it collides and stores none of them."""
    required = [column for column in table.c if not column.nullable and column.server_default is None]
    return {one.key: "" if isinstance(one.type, String) else one.type.python_type() for one in required}


def _copy(connection: Connection, table: Table, columns: _Columns) -> None:
    """Send the rows by PostgreSQL's COPY. SQLAlchemy has none, so this goes to the driver."""
    dialect, cursor = connection.dialect, connection.connection.cursor()
    statement = f"COPY {_target(dialect, table, tuple(columns))} FROM STDIN"
    try:
        with closing(cursor), cursor.copy(statement) as copy:
            for row in zip(*columns.values(), strict=True):
                copy.write_row(row)
    except dialect.loaded_dbapi.Error as error:
        raise DBAPIError.instance(statement, None, error, dialect.loaded_dbapi.Error) from error


def _insert(connection: Connection, table: Table, columns: _Columns, ending: str) -> None:
    start = f"INSERT INTO {_target(connection.dialect, table, tuple(columns))} VALUES"
    if connection.dialect.name == "sqlite":
        rows = list(zip(*columns.values(), strict=True))
        connection.exec_driver_sql(f"{start} ({','.join('?' * len(columns))}) {ending}", rows)
        return
    for piece in _pieces(list(columns.values())):
        cells, bound = [], []
        for column in piece:
            if (literals := _literals(column)) is None:
                bound.append(column)
            cells.append(literals or ["%s"] * len(column))
        values = "),(".join(map(",".join, zip(*cells, strict=True)))
        parameters = tuple(chain.from_iterable(zip(*bound, strict=True)))
        connection.exec_driver_sql(f"{start} ({values}) {ending}", parameters)


def _pieces(columns: list[Sequence[Any]]) -> Iterator[list[Sequence[Any]]]:
    """Cut the columns across, into pieces that each fit a statement."""
    count = len(columns[0])
    step = CHUNK
    if 1 < count <= CHUNK:
        texts = (column for column in columns if isinstance(next(filter(None, column), 0), str | bytes))
        size = sum(sum(map(len, filter(None, column))) for column in texts)
        if size > _MOST_CHARACTERS:
            step = max(count * _MOST_CHARACTERS // size * 3 // 4, 1)
    if count <= step:
        yield columns
        return
    for start in range(0, count, step):
        yield from _pieces([column[start : start + step] for column in columns])


def _literals(column: Sequence[Any]) -> list[str] | None:
    """Write a column's values as SQL. Returns None if any needs escaping, which is left to the driver."""
    if len(column) > 1 and column[0] == column[-1] and column.count(column[0]) == len(column):
        return one * len(column) if (one := _literals(column[:1])) else None
    kinds = set(map(type, column)) - {type(None)}
    if kinds <= {int, bool}:
        return ["NULL" if value is None else str(value) for value in column]
    if kinds == {str} and _is_plain("".join(filter(None, column))):
        return ["NULL" if value is None else f"'{value}'" for value in column]
    return None


def _is_plain(text: str) -> bool:
    """Whether text can stand between single quotes. Only these characters mean anything there, in any mode."""
    return not ("'" in text or "\\" in text or "%" in text or "\0" in text)


@cache
def _target(dialect: Dialect, table: Table, names: tuple[str, ...]) -> str:
    return f"{table.name} ({', '.join(_stored_names(dialect, table, names))})"


def _stored_names(dialect: Dialect, table: Table, names: Iterable[str]) -> list[str]:
    return [dialect.identifier_preparer.quote_identifier(table.c[name].name) for name in names]


@cache
def _on_conflict(dialect: Dialect, table: Table, updated: tuple[str, ...]) -> str:
    names = _stored_names(dialect, table, updated)
    if dialect.name in ("mysql", "mariadb"):
        changes = ", ".join(f"{name} = VALUES({name})" for name in names)
        return f"ON DUPLICATE KEY UPDATE {changes or 'namespace = namespace'} {RESULT_UNUSED}"
    if not names:
        return f"ON CONFLICT DO NOTHING {RESULT_UNUSED}"
    key = ", ".join(_stored_names(dialect, table, table.primary_key.columns.keys()))
    changes = ", ".join(f"{name} = excluded.{name}" for name in names)
    return f"ON CONFLICT ({key}) DO UPDATE SET {changes} {RESULT_UNUSED}"

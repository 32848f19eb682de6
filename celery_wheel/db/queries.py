"""Small helpers for building queries: chunks of keys, index hints and unions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

from sqlalchemy import Table, union_all

T = TypeVar("T")
# A select of any columns. Its type's parameters differ between releases of SQLAlchemy.
Query = Any

# The most rows or keys that one statement names.
CHUNK = 2000


def chunks(items: Sequence[T], size: int = CHUNK) -> Iterator[Sequence[T]]:
    """Cut `items` into pieces of at most `size`, in order."""
    return (items[start : start + size] for start in range(0, len(items), size))


def using(statement: Query, table: Table, index: str = "PRIMARY") -> Query:
    """Make a statement read `table` through the index of this name.

    MySQL's statistics lag behind a table that has just grown, and a scan locks every row. SQLite keeps none.
    """
    in_mysql = in_sqlite = f"{table.name}_{index}"
    if index == "PRIMARY":
        in_mysql, in_sqlite = index, f"sqlite_autoindex_{table.name}_1"
    for kind, hint in (("mysql", f"FORCE INDEX ({in_mysql})"), ("sqlite", f"INDEXED BY {in_sqlite}")):
        statement = statement.with_hint(text=hint, selectable=table, dialect_name=kind)
    return statement


def together(queries: Iterable[Query]) -> Query:
    """Join queries into one that takes a single round trip. Each keeps its own order and limit."""
    return union_all(*(query.subquery().select() for query in queries))

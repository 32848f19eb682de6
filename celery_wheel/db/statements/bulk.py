"""The former home of `db.bulk` and `db.queries`, until the last caller has moved."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Table

from celery_wheel.db.bulk import insert_rows, update_rows
from celery_wheel.db.queries import CHUNK, Query, chunks, together, using

__all__ = ["CHUNK", "Query", "chunks", "insert_many", "together", "update_many", "using"]
Rows = Sequence[tuple[Any, ...]]


def insert_many(
    connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows, strict: bool = False
) -> None:
    insert_rows(connection, table, [dict(zip(columns, row, strict=True)) for row in rows], strict=strict)


def update_many(connection: Connection, table: Table, columns: tuple[str, ...], rows: Rows) -> None:
    names = (*table.primary_key.columns.keys(), *columns)
    update_rows(connection, table, [dict(zip(names, row, strict=True)) for row in rows])

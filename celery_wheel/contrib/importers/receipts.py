"""The receipts that `celery wheel import` keeps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from celery_wheel.base.ids import partition_of
from celery_wheel.contrib.importers.adoption import Receipt
from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.store.schema import imports


class _Row(NamedTuple):
    name: str
    partition: int
    digest: str
    paused: bool


def receipts(connection: Connection, database: Database, source: str) -> dict[str, Receipt]:
    query = select(imports.c.name, imports.c.digest, imports.c.paused)
    rows = connection.execute(query.where(database.rows_of(imports), imports.c.source == source))
    return {name: Receipt(digest, paused) for name, digest, paused in rows}


def save(connection: Connection, database: Database, source: str, by_name: Mapping[str, Receipt]) -> None:
    remove(connection, database, list(by_name))
    rows = [_Row(name, partition_of(name), *one) for name, one in by_name.items()]
    insert_rows(connection, imports, rows, namespace=database.namespace, source=source)


def remove(connection: Connection, database: Database, names: Sequence[str]) -> None:
    for some in chunks(names, 500):
        connection.execute(delete(imports).where(database.rows_of(imports), imports.c.name.in_(some)))

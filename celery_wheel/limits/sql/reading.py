"""Reads how limits are used, for people and for metrics. It takes no lock."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from celery_wheel.db.database import Database
from celery_wheel.db.queries import using
from celery_wheel.limits.rules.ledger import Place, Usage
from celery_wheel.limits.sql import tables
from celery_wheel.store.schema import limit_keys, limit_places


class Totals(NamedTuple):
    """The sums over the keys of one limit."""

    keys: int = 0
    running: int = 0
    reserved: int = 0
    waiting: int = 0


def totals(connection: Connection, database: Database) -> dict[str, Totals]:
    """Return the totals of each limit that is in use."""
    sums = map(func.sum, limit_keys.c["running", "reserved", "waiting"])
    query = select(limit_keys.c.limit_name, func.count(), *sums).where(database.rows_of(limit_keys))
    found = connection.execute(query.group_by(limit_keys.c.limit_name))
    return {name: Totals(*map(int, numbers)) for name, *numbers in found}


def longest_waiting(connection: Connection, database: Database, limit: str, count: int) -> list[Place]:
    query = using(tables.SELECT_PLACES, limit_places, "oldest").order_by(limit_places.c.since_us)
    query = query.where(limit_places.c.limit_name == limit, database.rows_of(limit_places))
    return list(map(tables.place_of, connection.execute(query.limit(count))))


def busiest_keys(connection: Connection, database: Database, limit: str, count: int) -> list[Usage]:
    query = select(*limit_keys.c["limit_name", "key", "running", "reserved", "waiting"])
    query = query.where(limit_keys.c.limit_name == limit, database.rows_of(limit_keys))
    query = query.order_by(limit_keys.c.waiting.desc(), limit_keys.c.running.desc(), limit_keys.c.key)
    return [Usage(*row) for row in connection.execute(query.limit(count))]

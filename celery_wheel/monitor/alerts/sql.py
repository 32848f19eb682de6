"""The pending alert, which is a row in each database, and the incidents that have yet to go into it."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select, update

from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.queries import CHUNK, Query, using
from celery_wheel.runs.rules.incidents import Incident
from celery_wheel.store.schema import alerts, incidents


class PendingAlert(NamedTuple):
    """The row of the alerts table, whose columns `store.schema` describes."""

    partition: int
    next_us: int = 0
    message: str | None = None
    begun_us: int | None = None
    digest: str | None = None
    tries: int = 0
    error: str | None = None


def has_work(connection: Connection, database: Database, now_us: int) -> bool:
    """Ask in one statement whether it is time to post, and there is something to."""
    own = select(alerts.c.next_us).where(database.rows_of(alerts))
    is_time = func.coalesce(_first(own).scalar_subquery(), 0) <= now_us
    has_news = own.where(alerts.c.message.is_not(None)).exists() | _ungathered(database, now_us).exists()
    return bool(connection.scalar(select(is_time & has_news)))


def lock(connection: Connection, database: Database) -> PendingAlert:
    """Lock and read the pending alert, which is made at the first call."""
    insert_rows(connection, alerts, [PendingAlert(database.position)], namespace=database.namespace)
    query = select(*alerts.c[PendingAlert._fields]).where(database.rows_of(alerts))
    return PendingAlert._make(connection.execute(_first(query).with_for_update()).one())


def replace(connection: Connection, database: Database, old: PendingAlert, new: PendingAlert) -> None:
    """Write the pending alert, unless another node has taken its message over since it was read."""
    is_same = alerts.c.message.is_not_distinct_from(old.message) & (alerts.c.tries == old.tries)
    is_same &= alerts.c.partition == old.partition
    connection.execute(update(alerts).where(database.rows_of(alerts), is_same).values(new._asdict()))


def gather(connection: Connection, database: Database, until_us: int) -> list[Incident]:
    """Take one batch of the incidents that no message has, oldest first. The caller has locked the pending alert."""
    query = _ungathered(database, until_us).order_by(incidents.c.at_us).limit(CHUNK)
    if found := [Incident._make(row) for row in connection.execute(query)]:
        taken = using(update(incidents), incidents).where(incidents.c.id.in_([one.id for one in found]))
        connection.execute(taken.values(is_gathered=True))
    return found


def last_error(connection: Connection, database: Database) -> list[str]:
    """Return why the last try to post failed, if it did."""
    query = select(alerts.c.error).where(database.rows_of(alerts), alerts.c.error.is_not(None))
    return list(connection.scalars(query))


def _first(outboxes: Query) -> Query:
    """Narrow a query to the pending alert whose turn it is: one with a message, or else the database's own."""
    return outboxes.order_by(alerts.c.message.is_(None), alerts.c.partition).limit(1)


def _ungathered(database: Database, until_us: int) -> Query:
    query = using(select(*incidents.c[Incident._fields]), incidents, "gathered")
    is_new = incidents.c.is_gathered == False  # noqa: E712
    return query.where(database.rows_of(incidents), is_new, incidents.c.at_us <= until_us)

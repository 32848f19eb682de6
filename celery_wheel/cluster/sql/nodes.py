"""The heartbeats of nodes, and the row of their namespace."""

from dataclasses import asdict
from functools import cache, lru_cache
from typing import NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import Connection, and_, bindparam, delete, func, insert, select, update

from celery_wheel.base.errors import ConfigError
from celery_wheel.base.instants import SECOND_US
from celery_wheel.cluster.rules.nodes import NodeStatus, Sample, StoredNode
from celery_wheel.cluster.sql.overdue import OVERDUE_AFTER_US, any_unsent
from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.functions import DatabaseNow
from celery_wheel.store.schema import namespaces, nodes, partitions, samples

_OWNED = (
    select(partitions.c.owner, func.count().label("partitions"))
    .where(partitions.c.namespace == bindparam("namespace"))
    .group_by(partitions.c.owner)
    .subquery()
)
# A heartbeat from the future was written before the clock was set back, perhaps by a node that is long dead.
_LIVE = and_(nodes.c.expires_us > bindparam("now_us"), nodes.c.seen_us < bindparam("future_us"))
_FUTURE_US = 5_000_000
# A restart or a deploy of the scheduler takes less than this.
LATELY_US = 60 * SECOND_US
_CENSUS = (
    select(
        DatabaseNow().label("clock_us"),
        any_unsent(bindparam("namespace"), bindparam("overdue_us")).label("has_overdue_work"),
        namespaces.c.authority,
        _OWNED.c.partitions,
        nodes,
    )
    .select_from(namespaces)
    .outerjoin(nodes, and_(nodes.c.namespace == namespaces.c.namespace, _LIVE))
    .outerjoin(_OWNED, _OWNED.c.owner == nodes.c.id)
    .where(namespaces.c.namespace == bindparam("namespace"))
    .order_by(nodes.c.started_us)
)
_HEARTBEAT = update(nodes).where(nodes.c.namespace == bindparam("space"), nodes.c.id == bindparam("node"))


class Census(NamedTuple):
    """The nodes whose heartbeats have not expired, and whose entries from code are the stored ones."""

    live: list[StoredNode]
    authority: str | None
    has_overdue_work: bool = False


@cache
def _status_codec() -> TypeAdapter[NodeStatus]:
    return TypeAdapter(NodeStatus)


@lru_cache(maxsize=256)
def _read_status(report: str) -> NodeStatus:
    """Parse a node's report. During an alert the same ones are read several times a second."""
    return _status_codec().validate_json(report)


def heartbeat(connection: Connection, database: Database, node: StoredNode) -> None:
    values = {name: getattr(node, name) for name in ("started_us", "defined_us", "seen_us", "expires_us")}
    values["report"] = _status_codec().dump_json(node.status, exclude_defaults=True).decode()
    if not connection.execute(_HEARTBEAT, {"space": database.namespace, "node": node.id, **values}).rowcount:
        connection.execute(insert(nodes), {"namespace": database.namespace, "id": node.id, **values})


def census(connection: Connection, database: Database, now_us: int) -> Census:
    """Read the census in one statement. It also sets the clock of a node that has no partitions to probe."""
    times = {"now_us": now_us, "future_us": now_us + _FUTURE_US, "overdue_us": now_us - OVERDUE_AFTER_US}
    asked_us = database.clock.local_us()
    rows = connection.execute(_CENSUS, {"namespace": database.namespace, **times}).all()
    if not rows:
        return Census([], None)
    database.observe_clock(rows[0].clock_us, asked_us)
    live = [
        StoredNode(
            id=row.id,
            started_us=row.started_us,
            defined_us=row.defined_us,
            seen_us=row.seen_us,
            expires_us=row.expires_us,
            partitions=row.partitions or 0,
            status=_read_status(row.report),
        )
        for row in rows
        if row.id is not None
    ]
    return Census(live, rows[0].authority, bool(rows[0].has_overdue_work))


def last_seen_us(connection: Connection, database: Database) -> int | None:
    """Return when any node was last alive."""
    seen_us: int | None = connection.scalar(select(func.max(nodes.c.seen_us)).where(database.rows_of(nodes)))
    return seen_us


def any_alive_lately(connection: Connection, database: Database) -> bool:
    """Whether a node can be relied on to send what is stored now."""
    seen_us = last_seen_us(connection, database)
    return seen_us is not None and database.clock.now_us() - seen_us < LATELY_US


def leave(connection: Connection, database: Database, node_id: str, now_us: int) -> None:
    """End a node's heartbeat. Its row stays for a while, so that producers can tell a restart from an absence."""
    connection.execute(_HEARTBEAT, {"space": database.namespace, "node": node_id, "expires_us": now_us})


def forget(connection: Connection, database: Database, before_us: int) -> None:
    connection.execute(delete(nodes).where(database.rows_of(nodes), nodes.c.expires_us < before_us))
    connection.execute(delete(samples).where(database.rows_of(samples), samples.c.at_us < before_us))


def forget_future(connection: Connection, database: Database, now_us: int) -> None:
    connection.execute(delete(nodes).where(database.rows_of(nodes), nodes.c.seen_us > now_us + _FUTURE_US))


def add_sample(connection: Connection, database: Database, node_id: str, sample: Sample) -> None:
    insert_rows(connection, samples, [asdict(sample)], namespace=database.namespace, node=node_id)


def has_namespace(connection: Connection, database: Database) -> bool:
    return (
        connection.execute(select(namespaces.c.app).where(database.rows_of(namespaces))).first() is not None
    )


def check_app(connection: Connection, database: Database, name: str | None) -> str | None:
    """Return the name of the app that the namespace belongs to, and refuse an app of another name."""
    owner: str | None = connection.scalar(select(namespaces.c.app).where(database.rows_of(namespaces)))
    if owner is not None and name not in (None, "__main__", owner):
        raise ConfigError(
            f"The namespace {database.namespace!r} in {database.label} belongs to the app {owner!r}, and "
            f"this app is {name!r}. Give each app its own wheel_namespace. If the app was only renamed, "
            "run `celery wheel migrate --adopt`."
        )
    return owner


def lock_namespace(connection: Connection, database: Database) -> None:
    """Lock the namespace's row until the transaction ends."""
    connection.scalar(select(namespaces.c.app).where(database.rows_of(namespaces)).with_for_update())


def update_namespace(connection: Connection, database: Database, **values: str | None) -> None:
    connection.execute(update(namespaces).where(database.rows_of(namespaces)).values(values))

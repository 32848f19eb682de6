"""The heartbeats of nodes, and the row of their namespace."""

from dataclasses import asdict
from functools import cache
from typing import NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import Connection, and_, bindparam, delete, func, insert, select, update

from celery_wheel.base.errors import ConfigError
from celery_wheel.cluster.rules.nodes import NodeStatus, Sample, StoredNode
from celery_wheel.db.database import Database
from celery_wheel.db.engine import DatabaseNow
from celery_wheel.db.statements.bulk import insert_many
from celery_wheel.store.schema import namespaces, nodes, partitions, samples

_OWNED = select(func.count()).where(
    partitions.c.namespace == nodes.c.namespace, partitions.c.owner == nodes.c.id
)
# A heartbeat from the future was written before the clock was set back, perhaps by a node that is long dead.
_LIVE = and_(nodes.c.expires_us > bindparam("now_us"), nodes.c.seen_us < bindparam("future_us"))
_FUTURE_US = 5_000_000
_CENSUS = (
    select(DatabaseNow().label("clock_us"), namespaces.c.authority, _OWNED.label("partitions"), nodes)
    .select_from(namespaces.outerjoin(nodes, and_(nodes.c.namespace == namespaces.c.namespace, _LIVE)))
    .where(namespaces.c.namespace == bindparam("namespace"))
    .order_by(nodes.c.started_us)
)
_HEARTBEAT = update(nodes).where(nodes.c.namespace == bindparam("space"), nodes.c.id == bindparam("node"))


class Census(NamedTuple):
    live: list[StoredNode]
    authority: str | None


@cache
def _status_codec() -> TypeAdapter[NodeStatus]:
    return TypeAdapter(NodeStatus)


def heartbeat(connection: Connection, database: Database, node: StoredNode) -> None:
    values = {name: getattr(node, name) for name in ("started_us", "defined_us", "seen_us", "expires_us")}
    values["report"] = _status_codec().dump_json(node.status, exclude_defaults=True).decode()
    if not connection.execute(_HEARTBEAT, {"space": database.namespace, "node": node.id, **values}).rowcount:
        connection.execute(insert(nodes), {"namespace": database.namespace, "id": node.id, **values})


def census(connection: Connection, database: Database, now_us: int) -> Census:
    """It also keeps true the clock of a node that has no partitions to probe."""
    values = {"namespace": database.namespace, "now_us": now_us, "future_us": now_us + _FUTURE_US}
    asked_us = database.clock.local_us()
    if rows := connection.execute(_CENSUS, values).all():
        database.observe_clock(rows[0].clock_us, asked_us)
    live = [
        StoredNode(
            *(row.id, row.started_us, row.defined_us, row.seen_us, row.expires_us, row.partitions),
            _status_codec().validate_json(row.report),
        )
        for row in rows
        if row.id is not None
    ]
    return Census(live, rows[0].authority if rows else None)


def last_seen_us(connection: Connection, database: Database) -> int | None:
    """When any node was last alive."""
    seen_us: int | None = connection.scalar(select(func.max(nodes.c.seen_us)).where(database.holds(nodes)))
    return seen_us


def leave(connection: Connection, database: Database, node_id: str, now_us: int) -> None:
    """The row stays for a while, so that producers can tell a restart from an absence."""
    connection.execute(_HEARTBEAT, {"space": database.namespace, "node": node_id, "expires_us": now_us})


def forget(connection: Connection, database: Database, before_us: int) -> None:
    connection.execute(delete(nodes).where(database.holds(nodes), nodes.c.expires_us < before_us))
    connection.execute(delete(samples).where(database.holds(samples), samples.c.at_us < before_us))


def forget_future(connection: Connection, database: Database, now_us: int) -> None:
    connection.execute(delete(nodes).where(database.holds(nodes), nodes.c.seen_us > now_us + _FUTURE_US))


def add_sample(connection: Connection, database: Database, node_id: str, sample: Sample) -> None:
    values = {"namespace": database.namespace, "node": node_id, **asdict(sample)}
    insert_many(connection, samples, tuple(values), [tuple(values.values())])


def has_namespace(connection: Connection, database: Database) -> bool:
    return connection.execute(select(namespaces.c.app).where(database.holds(namespaces))).first() is not None


def check_app(connection: Connection, database: Database, name: str | None) -> str | None:
    """Returns the name of the app that the namespace belongs to, and refuses an app of another name."""
    owner: str | None = connection.scalar(select(namespaces.c.app).where(database.holds(namespaces)))
    if owner is not None and name not in (None, "__main__", owner):
        raise ConfigError(
            f"The namespace {database.namespace!r} in {database.label} belongs to the app {owner!r}, and "
            f"this app is {name!r}. Give each app its own wheel_namespace. If the app was only renamed, "
            "run `celery wheel migrate --adopt`."
        )
    return owner


def lock_namespace(connection: Connection, database: Database) -> str | None:
    """Returns the name of the app that it belongs to."""
    app: str | None = connection.scalar(
        select(namespaces.c.app).where(database.holds(namespaces)).with_for_update()
    )
    return app


def update_namespace(connection: Connection, database: Database, **values: str | None) -> None:
    connection.execute(update(namespaces).where(database.holds(namespaces)).values(values))

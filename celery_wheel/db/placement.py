"""Each database records its place in `wheel_url`, so that a changed list is refused and never misread."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal
from uuid import uuid4

from sqlalchemy import Connection, Row, bindparam, select, update

from celery_wheel.base.errors import ConfigError, StoreError
from celery_wheel.base.ids import PARTITIONS
from celery_wheel.db.bulk import insert_rows
from celery_wheel.db.database import Database
from celery_wheel.db.functions import DatabaseNow, IsReadOnly
from celery_wheel.store import migrations
from celery_wheel.store.schema import namespaces, partitions
from celery_wheel.store.transactions import transaction

# A new list goes from founding to ready. In a move, the old list is leaving and the rest of the new one is
# arriving, until all are copied. Each is then ready, or has moved. Only a ready database is used.
State = Literal["founding", "ready", "leaving", "arriving", "copied", "moved"]
# A row of `namespaces`. To save round trips, it also has the server's `now_us` and `is_read_only`.
Place = Row[Any]

_PLACE = select(namespaces, DatabaseNow().label("now_us"), IsReadOnly().label("is_read_only")).where(
    namespaces.c.namespace == bindparam("space")
)


def read(connection: Connection, database: Database, lock: bool = False) -> Place | None:
    """Read a database's place, which is None until a store has been started in it."""
    query = _PLACE.with_for_update() if lock else _PLACE
    return connection.execute(query, {"space": database.namespace}).first()


def add(connection: Connection, database: Database, count: int, store_id: str, state: State) -> None:
    """Give a database its place in a list of `count`, unless it has one."""
    place = {"store_id": store_id, "position": database.position, "databases": count, "state": state}
    insert_rows(connection, namespaces, [place], namespace=database.namespace)


def share_of(position: int, count: int) -> range:
    """Return the partitions of the database at this position in a list of `count`."""
    return range(position, PARTITIONS, count)


def check_list(databases: Sequence[Database], name: str) -> None:
    """Refuse a list that is too long or names a database twice. `name` is the setting or option that gave it."""
    if len(databases) > PARTITIONS:
        raise ConfigError(f"{name} lists more databases than there are partitions, which is {PARTITIONS}.")
    urls = [database.url for database in databases]
    for database in databases:
        if urls.count(database.url) > 1:
            raise ConfigError(f"{name} lists {database.label} twice. Name each database once.")


def check_position(place: Place, database: Database, count: int) -> None:
    """Refuse a database that was filled at another position, or in a list of another length."""
    if (place.position, place.databases) != (database.position, count):
        raise ConfigError(
            f"{database.label} is number {database.position + 1} of {count} in wheel_url, but was filled as "
            f"number {place.position + 1} of {place.databases}. Set wheel_url to the list that the data is in, "
            "and change that only with `celery wheel migrate --to`."
        )


def check(place: Place, database: Database, count: int, store_id: str) -> None:
    """Refuse a database unless it is open, belongs to this store, and stands at its own position."""
    if place.state == "moved":
        raise ConfigError(f"The data has moved out of {database.label}. Set wheel_url to the new list.")
    if place.state not in ("founding", "ready"):
        raise StoreError(
            f"{database.label} is closed while its data is being moved. If `celery wheel migrate --to` was "
            "interrupted, run it again, or run `celery wheel migrate --cancel`."
        )
    check_position(place, database, count)
    if place.store_id != store_id:
        raise ConfigError(
            f"{database.label} belongs to another store than the rest of wheel_url. Restore the list."
        )


def emptied(database: Database) -> ConfigError:
    """Make the error for an empty database in a list that is in use."""
    return ConfigError(
        f"{database.label} holds nothing of the namespace {database.namespace!r}, but the rest of wheel_url is "
        "in use. Restore the list or that database's backup. To add a database, run `celery wheel migrate --to`."
    )


def create(databases: Sequence[Database], own: Database, own_connection: Connection) -> Place:
    """Start a new store, or finish starting one. Any number of processes may do so at once.

    No database is ready before all have their place. So beside a ready one, an empty one has lost its data.
    """

    @contextmanager
    def connect(database: Database) -> Iterator[Connection]:
        if database is own:
            yield own_connection
        else:
            with database.connect_as_it_is() as connection:
                migrations.upgrade(connection, database.label)
                yield connection

    def on(database: Database, work: Callable[[Connection, Database], Any]) -> Any:
        with connect(database) as connection:
            return work(connection, database)

    def give_place(connection: Connection, database: Database) -> Place | None:
        with transaction(connection):
            if read(connection, database) is None:
                add(connection, database, len(databases), store_id, "founding")
                owned = [{"partition": one} for one in share_of(database.position, len(databases))]
                insert_rows(connection, partitions, owned, namespace=database.namespace)
        return read(connection, database)

    def mark_ready(connection: Connection, database: Database) -> None:
        unready = update(namespaces).where(database.rows_of(namespaces), namespaces.c.state == "founding")
        connection.execute(unready.values(state="ready"))

    known = {database: place for database in databases if (place := on(database, read))}
    store_id = next((place.store_id for place in known.values()), str(uuid4()))
    for database, place in known.items():
        check(place, database, len(databases), store_id)
    is_in_use = any(place.state == "ready" for place in known.values())
    for database in databases:
        # Read again, since another process may have done all this meanwhile.
        if (place := on(database, read if is_in_use else give_place)) is None:
            raise emptied(database)
        if database.position == 0:
            store_id = place.store_id
        check(place, database, len(databases), store_id)
    for database in databases:
        on(database, mark_ready)
    own_place: Place = on(own, read)
    return own_place

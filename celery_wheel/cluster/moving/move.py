"""Moves a namespace to another list of databases.

The old list is closed and copied, and loses nothing before the copy is verified. The first database to be marked
as copied is the point of no return. Every step can be repeated, so a move resumes by running again.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from uuid import uuid4

from sqlalchemy import Connection, Table, update

from celery_wheel.base.clock import Clock
from celery_wheel.base.errors import ConfigError, ConflictError, StoreError
from celery_wheel.base.ids import digest_of
from celery_wheel.cluster.moving import rows
from celery_wheel.cluster.moving.rows import PARTITIONED, TABLES
from celery_wheel.cluster.sql import nodes, workers
from celery_wheel.db import placement
from celery_wheel.db.database import Database
from celery_wheel.db.engine import parse_url
from celery_wheel.db.placement import Place, share_of
from celery_wheel.db.store import CLIENT_PATIENCE_S, Store
from celery_wheel.settings import Settings
from celery_wheel.store import migrations
from celery_wheel.store.schema import namespaces

# From a description and a total, it yields what to call with each further number of rows done.
Progress = Callable[[str, int | None], AbstractContextManager[Callable[[int], object]]]


class StoreMove:
    """One attempt to move a store to the list `new`. A later attempt takes over from an earlier one.

    `before_copy` is called with a `connection` to each old `database` once nobody writes there. It saves whatever
    state is in the tables that stay behind.
    """

    def __init__(
        self,
        store: Store,
        new: Sequence[str],
        settings: Settings,
        progress: Progress,
        before_copy: Callable[..., None],
        *,
        writers_wait_s: int = 20,
        # A row may hold some megabytes.
        chunk_rows: int = 250,
    ) -> None:
        self._progress, self._writers_wait_s, self._chunk_rows = progress, writers_wait_s, chunk_rows
        self._before_copy = before_copy
        self._lease_s, clock = store.databases[0].lease_s, Clock()
        old = [database.url.render_as_string(hide_password=False) for database in store.databases]
        kind = parse_url(old[0]).get_backend_name()
        self.old = [_open(url, settings, clock, position, kind) for position, url in enumerate(old)]
        try:
            self.new = [_open(url, settings, clock, position, kind) for position, url in enumerate(new)]
        except ConfigError as error:
            raise ConfigError(str(error).replace("wheel_url", "--to")) from None
        placement.check_list(self.new, "--to")
        labels = [[database.label for database in some] for some in (self.old, self.new)]
        if labels[0] == labels[1]:
            raise ConfigError(
                "--to is the same list as wheel_url. Run the move with wheel_url as it was before."
            )
        self._id = digest_of(repr(labels))
        self._token = uuid4().hex
        # For each database of the new list that is also in the old one, its entry there.
        self._same: dict[Database, Database] = {}

    def run(self) -> dict[str, int]:
        """Carry out or resume the move. Returns how many rows each table has in the new list."""
        places = {database: _place(database) for database in (*self.old, *self.new)}
        ours = {database for database, place in places.items() if place and place.move == self._id}
        if any(place and place.state in ("copied", "ready") and one in ours for one, place in places.items()):
            if unknown := [database.label for database in places if database not in ours]:
                raise ConfigError(f"{unknown[0]} is not the database that this move began with. Restore it.")
            self._claim()
        else:
            first = self._check_old()
            self._add_places(first)
            self._claim()
            self._close_old()
            for database in self.old:
                self._write(database, partial(self._before_copy, database=database))
            for table in TABLES:
                self._copy(table)
            if differing := [table.name for table in TABLES if self._uncopied(table)]:
                raise StoreError(
                    f"The copy of {differing[0]} has other counts than the original, which is still whole. "
                    "Run `celery wheel migrate --cancel`, and start the move again."
                )
        self._switch()
        return {
            table.name: sum(
                sum(rows.counts(database, table).values())
                for database in (self.new if table in PARTITIONED else self.new[:1])
            )
            for table in TABLES
        }

    def cancel(self) -> bool:
        """Open the old list again. Returns whether it was closed."""
        self._check_old(any_move=True)
        self._claim()
        # Only now can no other process pass the point of no return.
        self._check_old(any_move=True)
        closed = [database for database in self.old if _required_place(database).state == "leaving"]
        for database in closed:
            self._delete_foreign_rows(database, self.old)
        for database in closed:
            self._set(database, state="ready", move=None)
        return bool(closed)

    def close(self) -> None:
        """Close the connections to both lists."""
        for database in (*self.old, *self.new):
            database.close()

    def _check_old(self, any_move: bool = False) -> Place:
        """Refuse unless the old list is whole and this move may go on with it. Returns its first place."""
        first = _required_place(self.old[0])
        for database in self.old:
            place = _required_place(database)
            if place.state == "copied":
                raise ConflictError(
                    "A move has copied everything, and can only be finished. Run `celery wheel migrate --to` "
                    "again, with the same list and the same wheel_url."
                )
            if place.state != "leaving":
                placement.check(place, database, len(self.old), first.store_id)
            elif not any_move and place.move != self._id:
                raise ConflictError(
                    "A move to another list was interrupted. Run it again, or `celery wheel migrate --cancel`."
                )
            placement.check_position(place, database, len(self.old))
            if place.state == "ready" and not any_move:
                _refuse_if_in_use(database)
        return first

    def _add_places(self, first: Place) -> None:
        """Mark the new databases as arriving, unless one holds another store."""
        for database in self.new:
            if (place := _place(database)) and place.store_id != first.store_id:
                raise ConfigError(
                    f"{database.label} already holds another store in the namespace {database.namespace!r}. "
                    "Move to an empty database."
                )
        for database in self.new:
            with database.connect() as connection:
                placement.add(connection, database, len(self.new), first.store_id, "arriving")

    def _claim(self) -> None:
        """Mark each database. That stops an earlier process, and shows which URLs lead to one database."""
        by_mark = {f"{self._token}{index}": one for index, one in enumerate((*self.new, *self.old))}
        for mark, database in by_mark.items():
            with database.connect() as connection:
                nodes.update_namespace(connection, database, mover=mark)
        seen: dict[Database, Database] = {}
        for database in self.new:
            if (marked := by_mark.get(_required_place(database).mover)) is None:
                raise _taken_over()
            if seen.setdefault(marked, database) is not database:
                raise ConfigError(
                    f"{seen[marked].label} and {database.label} are one database. Name it once."
                )
            if marked in self.old:
                self._same[database] = marked

    def _close_old(self) -> None:
        """Close the old list to other processes, and wait until none can still write to it."""
        first = self._check_old()
        added = [database for database in self.new if database not in self._same]
        for database in added:
            if _required_place(database).state not in ("arriving", "moved"):
                raise ConfigError(
                    f"{database.label} holds a copy of this store that may be in use. Move to an empty database."
                )
        if any(_required_place(database).state == "ready" for database in self.old):
            # What an earlier move left there is out of date.
            for database in self.new:
                self._delete_foreign_rows(self._same.get(database, database), self.old)
        for database in added:
            self._set(database, state="arriving", move=self._id, app=first.app, authority=first.authority)
        for database in self.old:
            self._set(database, state="leaving", move=self._id)
        with self._progress("Waiting for writers", None):
            # The margin is for hosts whose clocks run at slightly different rates.
            time.sleep(self._lease_s * 1.1)
        for database in self.old:
            try:
                database.execute(partial(rows.wait_for_writers, timeout_s=self._writers_wait_s))
            except StoreError as error:
                raise StoreError(f"Open transactions must end before the move can go on. {error}") from None

    def _uncopied(self, table: Table) -> dict[tuple[Database, int], int]:
        """Return the old count of rows for each new database and partition whose own count differs."""
        old = [rows.counts(database, table) for database in self.old]
        uncopied = {}
        for target in self.new:
            if table in PARTITIONED or target not in self._same:
                new = rows.counts(target, table)
                for partition in _share(table, target, self.new):
                    if (count := old[partition % len(old)].get(partition, 0)) != new.get(partition, 0):
                        uncopied[target, partition] = count
        return uncopied

    def _copy(self, table: Table) -> None:
        uncopied = self._uncopied(table)
        with self._progress(f"Copying {table.name}", sum(uncopied.values())) as advance:
            for source, target in product(self.old, self.new):
                some = [one for one in share_of(source.position, len(self.old)) if (target, one) in uncopied]
                for chunk in rows.scan(source, table, some, self._chunk_rows):
                    self._write(target, partial(rows.add, table=table, rows=chunk))
                    advance(len(chunk))

    def _switch(self) -> None:
        """Pass the point of no return, close the old list for good, and open the new one."""
        for database in (*self.old, *self.new):
            if _required_place(database).state in ("leaving", "arriving"):
                self._set(database, state="copied")
        unopened = [database for database in self.new if _required_place(database).state == "copied"]
        for database in unopened:
            self._delete_foreign_rows(database, self.new)
        for database in self.old:
            if database not in self._same.values():
                self._set(database, state="moved")
        for database in unopened:
            # Messages may have been lost while no worker ran, and the old list's record of that stays behind.
            place = {
                "position": database.position,
                "databases": len(self.new),
                "possible_loss_us": database.now_us(),
            }
            self._set(database, state="ready", **place)

    def _delete_foreign_rows(self, database: Database, among: Sequence[Database]) -> None:
        """Delete the rows that a database does not hold as a member of the list `among`."""
        for table in TABLES:
            counts = rows.counts(database, table)
            some = counts.keys() - _share(table, database, among)
            with self._progress(f"Tidying {table.name}", sum(counts[one] for one in some)) as advance:
                for chunk in rows.scan(database, table, some, self._chunk_rows, keys_only=True):
                    remove = partial(rows.remove, database=database, table=table, some=some, rows=chunk)
                    self._write(database, remove)
                    advance(len(chunk))

    def _set(self, database: Database, **values: object) -> None:
        statement = update(namespaces).where(database.rows_of(namespaces)).values(values)
        self._write(database, lambda connection: connection.execute(statement))

    def _write(self, database: Database, work: Callable[[Connection], object]) -> None:
        """Run `work` in a transaction, unless another process has taken the move over."""

        def if_still_claimed(connection: Connection) -> None:
            place = placement.read(connection, database, lock=True)
            if place is None or not place.mover.startswith(self._token):
                raise _taken_over()
            work(connection)

        database.transact(if_still_claimed)


def _open(url: str, settings: Settings, clock: Clock, position: int, old_kind: str) -> Database:
    """Open a database whatever its place or state."""
    kind = parse_url(url).get_backend_name()
    # One driver's arguments mean nothing to another.
    arguments = settings.engine_options.get("connect_args", {}) if kind == old_kind else {}
    options = {**settings.engine_options, "connect_args": arguments}
    return Database(
        url,
        settings.model_copy(update={"engine_options": options}),
        clock,
        position,
        CLIENT_PATIENCE_S,
        prepare=lambda database, connection: migrations.upgrade(connection, database.label),
        confirm=lambda database, connection: True,
    )


def _share(table: Table, database: Database, among: Sequence[Database]) -> Sequence[int]:
    """Return the partitions of a table that a database holds as a member of the list `among`."""
    if database not in among:
        return ()
    return share_of(database.position, len(among)) if table in PARTITIONED else [0]


def _place(database: Database) -> Place | None:
    return database.call(placement.read)


def _required_place(database: Database) -> Place:
    if (place := _place(database)) is None:
        raise ConfigError(
            f"{database.label} holds nothing of the namespace {database.namespace!r}. "
            "Set wheel_url to the list that the data is in."
        )
    return place


def _refuse_if_in_use(database: Database) -> None:
    now_us = database.now_us()
    with database.connect() as connection:
        live = [f"node {node.id}" for node in nodes.census(connection, database, now_us).live]
        live += [f"worker {worker.status.hostname}" for worker in workers.live(connection, database, now_us)]
    if live:
        others = f" and {len(live) - 1} more" if live[1:] else ""
        raise ConflictError(f"The store is in use by {live[0]}{others}. Stop every node and worker first.")


def _taken_over() -> ConflictError:
    return ConflictError("Another `celery wheel migrate` has taken over. Let that one finish.")

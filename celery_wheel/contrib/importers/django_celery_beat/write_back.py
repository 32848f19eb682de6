"""Writes last runs and counts to django-celery-beat's rows, so that its admin shows them and it could take over."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from sqlalchemy import Connection, select, update

from celery_wheel.base.instants import to_datetime
from celery_wheel.contrib.importers.django_celery_beat.checksums import ChangeFinder
from celery_wheel.contrib.importers.django_celery_beat.following import FollowedRow
from celery_wheel.contrib.importers.django_celery_beat.tables import Tables
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.rules.definition import CODE_GROUP, FOLLOWED_GROUP
from celery_wheel.schedules.rules.stored import StoredSchedule
from celery_wheel.store import schema
from celery_wheel.store.transactions import transaction

_ROWS_AT_ONCE = 200


class WriteBack:
    """It writes by plain SQL, so no signal is sent and no row counts as changed."""

    def __init__(
        self, tables: Tables, database: Database, changes: ChangeFinder, ids: Mapping[str, int]
    ) -> None:
        self._tables, self._database, self._changes, self._ids = tables, database, changes, ids
        self._since_us = database.clock.now_us()
        # Schedules that may have fired for a time before `_since_us`, as one does that is overdue.
        self._watched: set[str] = set()
        self._one_offs: set[str] = set()

    def compare(self, row: FollowedRow, stored: StoredSchedule) -> None:
        """Take note of a row that was just read, which may lag behind its schedule."""
        name, progress = row.arrival.name, stored.progress
        (self._one_offs.add if row.is_one_off else self._one_offs.discard)(name)
        is_overdue = progress.due_us is not None and progress.due_us <= self._since_us
        if row.is_enabled and (
            is_overdue or row.is_one_off or progress.last_us != row.arrival.past.last_run_us
        ):
            self._watched.add(name)

    def write(self) -> None:
        database, now_us = self._database, self._database.clock.now_us()
        names, unwritten = self._watched.union(database.execute(partial(self._active, now_us=now_us))), set()
        for some in chunks(sorted(names & self._ids.keys()), _ROWS_AT_ONCE):
            found = database.call(schedules.load, names=some)
            unwritten |= {one.name for one in found if (one.progress.due_us or now_us + 1) <= now_us}
            fired = {self._ids[one.name]: one for one in found if one.progress.last_us and not one.is_paused}
            with self._tables.connect() as connection, transaction(connection):
                # A row that the app's transaction holds is left for the next time, so that following goes on.
                column = self._tables.tasks.c.id
                free = set(
                    connection.scalars(
                        select(column).where(column.in_(fired)).with_for_update(skip_locked=True)
                    )
                )
                self._write(connection, [fired[id] for id in free])
            unwritten |= {one.name for id, one in fired.items() if id not in free}
        self._since_us, self._watched = now_us, unwritten

    def _active(self, connection: Connection, now_us: int) -> list[str]:
        """Name the schedules that have fired since the last time, or are overdue."""
        column = schema.schedules.c
        query = select(column.name).where(
            self._database.rows_of(schema.schedules),
            column.group.in_((FOLLOWED_GROUP, CODE_GROUP)),
            (column.last_us > self._since_us) | (column.next_check_us <= now_us),
        )
        return list(connection.scalars(query))

    def _write(self, connection: Connection, fired: list[StoredSchedule]) -> None:
        tasks, alike = self._tables.tasks, defaultdict(list)
        for one in fired:
            id, progress = self._ids[one.name], one.progress
            if one.name not in self._one_offs:
                alike[progress.last_us or 0, progress.fired].append(id)
            elif progress.due_us is None and not one.error:
                # As its own scheduler leaves a one-off, unless the row has been given a new time meanwhile.
                spent = update(tasks).values(enabled=False, total_run_count=0, last_run_at=None)
                connection.execute(spent.where(self._changes.is_as_seen(connection, id)))
        for (last_us, count), ids in alike.items():
            last_run_at = self._tables.conventions.stored(to_datetime(last_us), tasks.c.last_run_at)
            statement = update(tasks).values(last_run_at=last_run_at, total_run_count=count)
            connection.execute(statement.where(tasks.c.id.in_(ids)))

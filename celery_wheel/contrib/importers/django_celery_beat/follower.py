"""`wheel_follow`: keeps the schedules of one of our databases in step with django-celery-beat's rows."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import islice

from sqlalchemy import Connection

from celery_wheel.base.errors import ConfigError, StoreError
from celery_wheel.base.process.service import Service
from celery_wheel.context import Context
from celery_wheel.contrib.importers.django_celery_beat.checksums import ChangeFinder
from celery_wheel.contrib.importers.django_celery_beat.following import FollowedRow, follow, is_name_taken
from celery_wheel.contrib.importers.django_celery_beat.rows import read_entry
from celery_wheel.contrib.importers.django_celery_beat.tables import Tables, TaskRow
from celery_wheel.contrib.importers.django_celery_beat.write_back import WriteBack
from celery_wheel.contrib.importers.importing import arrival_of
from celery_wheel.db.database import Database
from celery_wheel.db.queries import chunks
from celery_wheel.node.beat.entries import stored_name_of
from celery_wheel.schedules import outcomes
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.applying import PAUSED, ScheduleSync
from celery_wheel.schedules.drafting import Drafter
from celery_wheel.schedules.rules.definition import CODE_GROUP, DISABLED_NOTE, FOLLOWED_GROUP
from celery_wheel.schedules.rules.stored import StoredSchedule

logger = logging.getLogger(__name__)

_POLL_S = 0.3
# `update()` and raw SQL move no mark, and only a thorough look finds what they changed. For that the database reads
# every row, so it is as rare as the promise of ten seconds allows.
_THOROUGH_EVERY_S = 8.0
_WRITE_BACK_EVERY_S = 5.0
# Few rows at a time, so that the threads which fire never wait long for the interpreter.
_ROWS_AT_ONCE = 200


class Follower(Service):
    """Keeps schedules in step with the rows while the node `is_active`. It begins by comparing every row."""

    def __init__(self, context: Context, database: Database, is_active: Callable[[], bool]) -> None:
        super().__init__("following of django-celery-beat")
        self._context, self._database, self._is_active = context, database, is_active
        self._session: _Session | None = None

    def step(self) -> float:
        if not self._is_active():
            self.finish()
            return _POLL_S
        try:
            self._session = self._session or _Session(self._context, self._database, Tables.of_django())
            return self._session.step(self.runtime.monotonic())
        except ConfigError as error:
            # A missing table may be a migration under way, and is no reason to end the node.
            raise StoreError(str(error)) from None

    def finish(self) -> None:
        """Write back the last runs, since this node is no longer the one that follows."""
        if session := self._session:
            self._session = None
            try:
                session.write_back.write()
            finally:
                session.tables.close()


class _Session:
    """What a node knows of the rows during one spell of following them."""

    def __init__(self, context: Context, database: Database, tables: Tables) -> None:
        self.tables, self._context, self._database = tables, context, database
        self._mark: object = None
        self._thorough_s = self._written_s = -float("inf")
        # The rows that are to be read. The latest changes are at the end, and are taken first.
        self._pending: dict[int, None] = {}
        self._names: dict[int, str] = {}
        self._ids: dict[str, int] = {}
        # Names whose rows may be gone. They are deleted once every changed row has been read.
        self._unseen: set[str] | None = None

    @cached_property
    def write_back(self) -> WriteBack:
        return WriteBack(self.tables, self._database, self._task_changes, self._ids)

    @cached_property
    def _task_changes(self) -> ChangeFinder:
        # The admin's actions that enable and disable rows move the mark, but leave date_changed.
        quick, written_back = ("id", "date_changed", "enabled"), ("last_run_at", "total_run_count")
        return ChangeFinder(self.tables.tasks, quick, written_back)

    @cached_property
    def _rule_changes(self) -> dict[str, ChangeFinder]:
        return {kind: ChangeFinder(table) for kind, table in self.tables.rules.items()}

    def step(self, now_s: float) -> float:
        if self._unseen is None:
            self._unseen = self._database.execute(self._stored_names)
        mark, is_thorough = self.tables.last_change(), now_s - self._thorough_s >= _THOROUGH_EVERY_S
        if is_thorough or mark != self._mark:
            self._find_changes(is_thorough)
            self._mark, self._thorough_s = mark, now_s if is_thorough else self._thorough_s
        if ids := list(islice(reversed(self._pending), _ROWS_AT_ONCE)):
            self._unseen |= self._read(ids)
        if self._pending:
            return 0.002
        for some in chunks(sorted(self._unseen - self._ids.keys())):
            self._database.transact(partial(self._delete, names=some))
        self._unseen.clear()
        if now_s - self._written_s >= _WRITE_BACK_EVERY_S:
            self._written_s = now_s
            self.write_back.write()
        return _POLL_S

    def _stored_names(self, connection: Connection) -> set[str]:
        groups = (FOLLOWED_GROUP, CODE_GROUP)
        return {name for group in groups for name in schedules.names_in(connection, self._database, group)}

    def _find_changes(self, is_thorough: bool) -> None:
        with self.tables.connect() as connection:
            self._put_first(self._task_changes.changed_ids(connection, is_thorough))
            for kind, changes in self._rule_changes.items():
                try:
                    self._put_first(self.tables.users_of(kind, changes.changed_ids(connection, is_thorough)))
                except StoreError:
                    # Which schedules changed is forgotten, so all of this kind will count as changed.
                    self._rule_changes[kind] = ChangeFinder(self.tables.rules[kind])
                    raise

    def _put_first(self, ids: Sequence[int]) -> None:
        for id in ids:
            self._pending.pop(id, None)
            self._pending[id] = None

    def _read(self, ids: Sequence[int]) -> set[str]:
        """Store what these rows now say. Returns the names that they had before."""
        rows = self._database.transact(partial(self._store, ids=ids))
        former = {name for id in ids if (name := self._names.pop(id, None)) and self._ids.get(name) == id}
        for name in former:
            del self._ids[name]
        for row in rows:
            self._names[row.id], self._ids[row.arrival.name] = row.arrival.name, row.id
        for id in ids:
            del self._pending[id]
        return former

    def _store(self, connection: Connection, ids: Sequence[int]) -> list[FollowedRow]:
        database, store = self._database, self._context.store
        # The rows are read under this lock, so a node that was held up cannot store what is out of date.
        schedules.lock_group(connection, database, FOLLOWED_GROUP)
        found = {stored_name_of(row.task["name"]): row for row in self.tables.rows(ids)}
        found = {name: row for name, row in found.items() if store.of_name(name) is database}
        old = {one.name: one for one in schedules.lock(connection, database, list(found))}
        drafter, now_us = Drafter(self._context), database.clock.now_us()
        rows, created, changed = [], list[StoredSchedule](), list[StoredSchedule]()
        for name, task_row in found.items():
            row, stored = self._followed_row(drafter, task_row, old.get(name), now_us), old.get(name)
            if is_name_taken(row, stored):
                logger.error(
                    "The PeriodicTask %r is not followed, since another schedule has its name.", name
                )
            elif new := follow(row, stored, now_us):
                rows.append(row)
                self.write_back.compare(row, new)
                if new is not stored:
                    (changed if stored else created).append(new)
        edits = [(old[one.name], one) for one in changed]
        schedules.save_definitions(connection, database, edits, created, now_us)
        disabled = [one.name for one in changed if one.note == DISABLED_NOTE]
        outcomes.withdraw(connection, database, disabled, now_us, PAUSED)
        return rows

    def _followed_row(
        self, drafter: Drafter, row: TaskRow, stored: StoredSchedule | None, now_us: int
    ) -> FollowedRow:
        start_us = stored.timetable.start_us if stored and not stored.corruption() else None
        entry = read_entry(*row, self.tables.conventions, now_us, start_us)
        arrival = arrival_of(self._context.app, drafter, entry)
        is_one_off = bool(row.task["one_off"]) or row.kind == "clocked"
        return FollowedRow(row.task["id"], arrival, bool(row.task["enabled"]), is_one_off)

    def _delete(self, connection: Connection, names: Sequence[str]) -> None:
        database = self._database
        schedules.lock_group(connection, database, FOLLOWED_GROUP)
        present = self.tables.present(names)
        locked = schedules.lock(connection, database, [name for name in names if name not in present])
        ScheduleSync(connection, database).delete([one for one in locked if one.group == FOLLOWED_GROUP])
        # An entry from code outlives its row, and nothing else could lift the pause that the row made.
        now_us = database.clock.now_us()
        disabled = [one for one in locked if one.group == CODE_GROUP and one.note == DISABLED_NOTE]
        schedules.save(connection, database, [one.resume(now_us) for one in disabled], now_us)

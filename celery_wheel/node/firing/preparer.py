"""Builds the messages of a burst before it is committed. It writes nothing, so an edit has nothing to undo."""

from collections import deque
from contextlib import suppress

from celery_wheel.base.instants import SECOND_US
from celery_wheel.base.process.service import Service
from celery_wheel.db import due
from celery_wheel.db.database import Database
from celery_wheel.db.due import Scope
from celery_wheel.db.store import Store
from celery_wheel.node.firing.composer import Composer
from celery_wheel.node.membership.ownership import Ownership
from celery_wheel.runs.rules.states import Sendable
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.rules.occurrences import runs_of
from celery_wheel.schedules.rules.stored import StoredSchedule

LOOK_EVERY_US = 3 * SECOND_US
# Fewer than this are built in good time after their commit.
CROWD = 200
_HORIZON_US = 45 * SECOND_US
_BUILD_US = 350
_KEEP_US = 30 * SECOND_US
_MOST_BYTES, _BYTES_PER_MESSAGE = 400_000_000, 3000


class Preparer(Service):
    def __init__(self, store: Store, database: Database, ownership: Ownership, composer: Composer) -> None:
        super().__init__()
        self._store, self._database, self._ownership, self._composer = store, database, ownership, composer
        self._names: deque[tuple[int, str]] = deque()
        self._loaded: deque[tuple[int, StoredSchedule]] = deque()
        self._prepared: dict[int, list[Sendable]] = {}
        self._bytes = 0
        self._scope = Scope()

    def step(self) -> float | None:
        now_us = self._database.clock.now_us()
        if self._loaded:
            for _ in range(min(len(self._loaded), 16)):
                self._prepare(*self._loaded.popleft())
            # A pause, however short, lets the threads that fire have the interpreter at once.
            return 0.0002
        if self._names:
            self._load(now_us)
            return 0
        self._discard(now_us)
        if self._ownership.held.epochs:
            self._look(now_us)
        return 0 if self._names else LOOK_EVERY_US / SECOND_US

    def _look(self, now_us: int) -> None:
        database, scope = self._database, Scope(self._ownership.held.only)
        moved, self._scope = scope != self._scope, scope
        with database.connect() as connection:
            crowds = due.crowds(connection, database, scope, now_us + SECOND_US, now_us + _HORIZON_US, CROWD)
            for at_us, count in sorted(crowds.items()):
                is_time = at_us - now_us < LOOK_EVERY_US + 2 * SECOND_US + count * _BUILD_US
                if is_time and (moved or at_us not in self._prepared):
                    self._prepared.setdefault(at_us, [])
                    self._names.extend(
                        (at_us, name) for name in due.names_at(connection, database, scope, at_us)
                    )

    def _load(self, now_us: int) -> None:
        taken = (self._names.popleft() for _ in range(min(len(self._names), 100)))
        # Once its commit has begun, the builder does the rest.
        times = {
            name: at_us for at_us, name in taken if at_us - now_us > SECOND_US and self._bytes < _MOST_BYTES
        }
        if times:
            found = self._database.execute(
                lambda connection: schedules.load(connection, self._database, list(times))
            )
            self._loaded.extend((times[stored.definition.name], stored) for stored in found)

    def _prepare(self, at_us: int, stored: StoredSchedule) -> None:
        # Whatever is wrong with it comes to light, and is reported, when it is built again at its commit.
        with suppress(Exception):
            due_us = stored.progress.due_us or at_us
            # The calendar and its next occurrence are cached, which spares the commit the work.
            stored.timetable.calendar.next_after(due_us, due_us)
            for run in runs_of(stored.definition, due_us, self._store.id)[:CROWD]:
                if self._composer.prepare(run, stored, at_us):
                    self._prepared[at_us].append(run)
                    self._bytes += _size_of(run)

    def _discard(self, now_us: int) -> None:
        """What was edited, paused or handed over after it was built is never asked for."""
        for at_us in [at_us for at_us in self._prepared if at_us < now_us - _KEEP_US]:
            for run in self._prepared.pop(at_us):
                self._composer.discard(run)
                self._bytes -= _size_of(run)


def _size_of(run: Sendable) -> int:
    return _BYTES_PER_MESSAGE + 4 * len(run.call or "")

"""Asks custom schedules whether they are due. One that says yes is then committed like any other."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

from celery_wheel.base.errors import CORRUPT_ROW_ERRORS
from celery_wheel.base.ids import partition_of
from celery_wheel.base.instants import SECOND_US, to_datetime
from celery_wheel.base.process.runtime import REAL_RUNTIME, Runtime
from celery_wheel.base.process.service import Service
from celery_wheel.base.process.threads import ThreadPool
from celery_wheel.base.text import describe_error
from celery_wheel.calendars import Custom
from celery_wheel.db.database import Database
from celery_wheel.node.beat.entries import LACKING, Entries
from celery_wheel.node.firing.wheel import TimingWheel
from celery_wheel.node.membership.ownership import Ownership
from celery_wheel.schedules import sql as schedules
from celery_wheel.schedules.rules.definition import CODE_GROUP, read_calendar
from celery_wheel.schedules.rules.stored import StoredSchedule

logger = logging.getLogger(__name__)

_FAILED = "Its is_due failed. "
_SOONEST_S = 0.01
_UNCOMMITTED_RECHECK_S = 0.05
_PAUSED_RECHECK_S = 2.0
_ERROR_RECHECK_S = 5.0
# The clocks are compared only so exactly, and a last run that seemed too early would be run again.
_CLOCK_MARGIN_US = 2000


class CustomSchedulePoller(Service):
    """Calls `is_due` of each custom schedule in this node's partitions, as often as it asks to be called."""

    def __init__(
        self,
        scheduler: Any,
        database: Database,
        entries: Entries,
        ownership: Ownership,
        on_due: Callable[[], object],
    ) -> None:
        super().__init__()
        self._scheduler, self._database, self._entries = scheduler, database, entries
        self._ownership, self._on_due = ownership, on_due
        self._askers = ThreadPool("asking of custom schedules", self._answer, lambda one: one.name)
        self._wheel = TimingWheel[str](database.clock.local_us())
        self._answered: deque[tuple[str, float]] = deque()
        self._asking: set[str] = set()
        self._mine: set[str] = set()
        self._surveyed: object = None

    def start(self, runtime: Runtime = REAL_RUNTIME) -> None:
        self._askers.start(runtime)
        super().start(runtime)

    def stop(self, timeout_s: float = 5.0) -> None:
        super().stop(timeout_s)
        self._askers.stop(timeout_s)

    def step(self) -> float | None:
        clock, ownership = self._database.clock, self._ownership
        if (
            situation := (ownership.held, ownership.census.authority, self._entries.revision)
        ) != self._surveyed:
            self._survey()
            self._surveyed = situation
        while self._answered:
            name, wait_s = self._answered.popleft()
            self._asking.discard(name)
            self._wheel.add(name, clock.local_us() + round(max(wait_s, _SOONEST_S) * SECOND_US), name)
        if names := [name for name in self._wheel.advance(clock.local_us()) if name in self._mine]:
            try:
                found = self._database.call(schedules.load, names)
            except Exception:
                self._answered.extend((name, 0) for name in names)
                raise
            self._asking.update(stored.name for stored in found)
            self._askers.add(found)
        next_us = self._wheel.next_deadline_us()
        return None if next_us is None else max(next_us - clock.local_us(), 0) / SECOND_US

    def _survey(self) -> None:
        """Find the custom schedules in this node's partitions, and flag those that it does not have."""
        database, held = self._database, self._ownership.held.epochs
        found = []
        if held:
            with database.connect() as connection:
                names = schedules.names_in(connection, database, CODE_GROUP, needing_code=True)
                found = schedules.load(
                    connection, database, [name for name in names if partition_of(name) in held]
                )
        custom = {stored.name: stored for stored in found if _is_custom(stored)}
        self._mine = {name for name in custom if self._entries.local(name)}
        if lacking := [
            name for name, stored in custom.items() if name not in self._mine and stored.error != LACKING
        ]:
            self._flag(dict.fromkeys(lacking, LACKING))
        for name in self._mine - self._asking:
            if name not in self._wheel:
                self._wheel.add(name, 0, name)

    def _answer(self, stored: StoredSchedule) -> None:
        wait_s = _SOONEST_S
        try:
            wait_s = self.ask(stored)
        except Exception as error:
            wait_s = _ERROR_RECHECK_S / 5
            logger.error("The answer of %r could not be stored: %s", stored.name, error)
        finally:
            self._answered.append((stored.name, wait_s))
            self.wake()

    def ask(self, stored: StoredSchedule) -> float:
        """Ask one schedule and store its answer. Returns the seconds until it should be asked again."""
        name, clock, scheduler = stored.name, self._database.clock, self._scheduler
        local, now_us = self._entries.local(name), clock.now_us()
        if local is None or stored.state_and_next_check(now_us)[0] in ("paused", "retired", "finished"):
            return _PAUSED_RECHECK_S
        if stored.progress.due_us is not None:
            # It is committed in a moment, unless it is held.
            waited_s = (now_us - stored.progress.due_us) / SECOND_US
            return min(max(waited_s, _UNCOMMITTED_RECHECK_S), _PAUSED_RECHECK_S)
        if (start_us := stored.timetable.start_us) is not None and start_us > now_us:
            return (start_us - now_us) / SECOND_US
        # The schedule tells the time by this host's clock.
        last_us = (stored.progress.last_us or stored.created_us) + clock.host_us() - now_us + _CLOCK_MARGIN_US
        scheduler.app.set_current()
        try:
            with scheduler.user_code():
                is_due, hint_s = local.entry.schedule.is_due(
                    to_datetime(last_us).astimezone(scheduler.app.timezone)
                )
        except (Exception, SystemExit) as error:
            logger.exception("The schedule of %r failed, and will be asked again.", name)
            self._flag({name: f"{_FAILED}{describe_error(error)}"})
            return min(_ERROR_RECHECK_S, float(scheduler.max_interval))
        if is_due:
            self._mark_due(stored)
        elif stored.error and stored.error.startswith((_FAILED, LACKING)):
            self._flag({name: None})
        return float(hint_s if isinstance(hint_s, int | float) and hint_s < 10**9 else scheduler.max_interval)

    def _mark_due(self, asked: StoredSchedule) -> None:
        database, now_us = self._database, self._database.clock.now_us()

        def due_now(stored: StoredSchedule) -> StoredSchedule:
            # Another node may have asked at the same moment, during a handover.
            if stored.progress != asked.progress or stored.is_paused or not _is_custom(stored):
                return stored
            return stored._replace(progress=stored.progress._replace(due_us=now_us))

        names = [asked.name]
        database.call_in_transaction(schedules.change, names, due_now, now_us)
        self._on_due()

    def _flag(self, errors: dict[str, str | None]) -> None:
        database = self._database
        database.transact(
            lambda connection: schedules.flag(connection, database, errors, database.clock.now_us())
        )


def _is_custom(stored: StoredSchedule) -> bool:
    try:
        return stored.retired_us is None and isinstance(read_calendar(stored.definition.calendar), Custom)
    except CORRUPT_ROW_ERRORS:
        return False
